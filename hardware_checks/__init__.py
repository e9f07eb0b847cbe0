"""Checks of matrixkit on real GPUs and TPUs. Run them with `python -m hardware_checks`."""
