"""Limits that the machine of a job applies too. It may lack what the other modules import."""

# A larger JUnit file is cut soon after this.
MAX_JUNIT_BYTES = 256 << 20
