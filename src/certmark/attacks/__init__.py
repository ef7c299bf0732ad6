"""Attacks that an owner runs on their own models."""
