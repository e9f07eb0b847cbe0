"""A JSON Schema of matrixkit.yaml, for editors. It must accept all that the readers do."""
