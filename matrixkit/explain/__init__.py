"""Explaining a red cell: running it as it was, what differs from its last pass, and the culprit."""
