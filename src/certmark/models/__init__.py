"""The one query interface, its adapters, and certmark's own architectures and model file."""
