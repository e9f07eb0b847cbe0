"""What runs inside a job, on a compute node."""
