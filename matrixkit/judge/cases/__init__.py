"""The tests that ran in an attempt: reading their results, and what they say of its outcome."""
