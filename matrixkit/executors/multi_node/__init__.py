"""One job on several nodes at once, each with an executor of its own. They are its workers."""
