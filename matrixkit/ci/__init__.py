"""Pipelines for GitHub, GitLab and Buildkite, and what jobs need besides `run` and `report`."""
