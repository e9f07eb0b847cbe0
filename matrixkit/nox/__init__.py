"""Cells as Nox sessions."""
