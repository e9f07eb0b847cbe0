"""What a run leaves on disk, and the verdict that follows from it."""
