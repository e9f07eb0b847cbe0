"""The command at which a script failed."""
