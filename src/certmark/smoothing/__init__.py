"""Randomized smoothing: harden a model, then predict and certify with it."""
