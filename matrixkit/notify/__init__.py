"""One short message about a run, to Lark or Slack."""
