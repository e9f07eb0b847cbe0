"""Finding a machine's GPUs, TPUs and declared devices, and keeping a job to its own."""
