"""matrixkit.yaml to typed settings, with lines. No daemon, network or clock."""
