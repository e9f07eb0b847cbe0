"""A Slurm cluster. Each attempt and set-up step is a batch job, steered through shared files."""
