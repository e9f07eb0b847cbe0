"""Leases, supervision and masking. Standard library only, so that it runs on any machine."""
