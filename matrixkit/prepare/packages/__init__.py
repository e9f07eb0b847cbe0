"""The set-up steps that install `packages`, and that restore versions under uv and Poetry."""
