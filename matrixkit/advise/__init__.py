"""Answers about a project and this machine that need no cell to run."""
