"""Where a job runs, and which devices are there."""
