"""Copying a black box by querying it."""
