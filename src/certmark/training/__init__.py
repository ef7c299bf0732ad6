"""The one training loop, and training on labelled images."""
