"""A first config and noxfile for a repository, from what it already holds."""
