"""A watermark by unlearning, in which secret coins decide what is forgotten."""
