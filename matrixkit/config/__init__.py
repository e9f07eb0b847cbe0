"""matrixkit.yaml to typed settings, with lines. Only `include` can run a command."""
