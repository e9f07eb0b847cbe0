"""From how a job ended to its status, cause and evidence."""
