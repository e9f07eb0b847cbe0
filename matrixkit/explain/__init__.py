"""Explaining a red cell: running it as it was, what differs from its last pass, and the culprit.

`logs` and `accept` are here too, as they also start from a recorded cell.
"""
