"""All that is done before a cell takes a device: runtimes, images and snapshots."""
