"""Finding, in a failed job's output, the error that began the failure. `evidence` is the way in."""
