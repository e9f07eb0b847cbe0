"""Jobs in containers, through docker-py."""
