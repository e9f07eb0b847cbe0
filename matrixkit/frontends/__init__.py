"""The command line and Nox."""
