"""From how a job ended to its status, cause and evidence.

What explains a failure is imported where one is found. Its many patterns are slow to compile,
which a green run is spared.
"""
