"""Workflows for GitHub Actions, and what their jobs need besides `run` and `report`."""
