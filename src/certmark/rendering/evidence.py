"""The kinds of evidence of a watermark, in words."""

SOURCES = {
    "weights": "its weights",
    "memorised": "its answers to patterns",
    "learnt": "its answers to fresh images",
    "private": "its answers to private images",
    "answers": "its answers",
}

MEANINGS = {
    "weights": (
        "A match in the weights is about the file that was read. It does not show that any service "
        "or product runs that file, or that those weights take part in its answers. So the file "
        "must come from the accused, and not through the owner."
    ),
    "memorised": (
        "The patterns are artificial pictures whose answers only a marked model was taught. A "
        "match on them is expected of a model built on a marked model's layers, even for other "
        "classes, and of a service that passes queries on to one. It does not tell the two apart."
    ),
    "learnt": (
        "A match on fresh images shows that the suspect follows small offsets in a marked model's "
        "scores. A model that was only trained on its answers does so too, so this does not show "
        "that any weights were taken. It holds if the images were chosen without regard to the "
        "coins."
    ),
    "private": (
        "A match on private images shows that the suspect follows a marked model on the owner's "
        "training images. It does not show that the suspect was trained on those."
    ),
}
