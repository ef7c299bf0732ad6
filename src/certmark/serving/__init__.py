"""A smoothed classifier as an HTTP service."""
