"""What runs on the devices. It is copied into a project, and run there as `python -m cell`."""
