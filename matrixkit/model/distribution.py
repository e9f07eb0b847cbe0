"""The name under which matrixkit is packaged."""

# On the Python package index, `matrixkit` is an unrelated project.
DISTRIBUTION = "nox-matrixkit"
