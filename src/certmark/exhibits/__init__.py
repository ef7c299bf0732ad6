"""One signed file for a verdict, and its check. docs/exhibits.md says what that proves."""
