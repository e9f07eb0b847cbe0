"""Which files make up a project, and frozen copies of them."""
