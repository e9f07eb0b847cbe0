"""One scheduler that owns a run's state; workers send it messages."""
