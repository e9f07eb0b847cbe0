"""Finding cells that cannot fail, and settings that have gone stale, without running anything."""
