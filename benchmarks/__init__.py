"""matrixkit beside its baselines, on a real engine. Run it with `nox -s bench`."""
