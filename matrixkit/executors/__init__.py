"""How a job runs: in a container or as a host process."""
