"""Cells as Jobs on Kubernetes. Their snapshots are built here, and pulled from the registry."""
