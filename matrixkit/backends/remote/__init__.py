"""What the SSH and Slurm back ends share: a sandbox on another machine, and its types."""
