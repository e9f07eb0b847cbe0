"""Jobs as processes of this machine, each in a private workspace and virtual environment."""
