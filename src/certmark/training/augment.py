"""Random shifts and mirror images."""

import torch

_PIXELS_PER_SHIFT = 14  # two pixels at 28 or 32, and none on images too small to bear one


def shift_and_mirror(images: torch.Tensor, *, mirror: bool, unshifted: float = 0.0) -> torch.Tensor:
    """Edges are repeated. A share `unshifted` of the images stay where they are."""
    count, _, height, width = images.shape
    moves = torch.rand(count, 1, device=images.device) >= unshifted

    def sources(length: int) -> torch.Tensor:
        reach = length // _PIXELS_PER_SHIFT
        shift = torch.randint(-reach, reach + 1, (count, 1), device=images.device) * moves
        return (torch.arange(length, device=images.device) + shift).clamp(0, length - 1)

    rows, columns = sources(height), sources(width)
    if mirror:
        mirrored = torch.rand(count, 1, device=images.device) < 0.5
        columns = torch.where(mirrored, columns.flip(1), columns)
    places = (rows[:, :, None] * width + columns[:, None, :]).view(count, 1, -1)
    flat = images.flatten(2)
    return flat.gather(2, places.expand_as(flat)).view_as(images)


def shifted(images: torch.Tensor, shares: tuple[float, float]) -> torch.Tensor:
    """All moved alike, down and across, by these shares of `shift_and_mirror`'s reach."""
    for axis, share in zip((2, 3), shares, strict=True):
        length = images.shape[axis]
        if move := round(share * (length // _PIXELS_PER_SHIFT)):
            sources = (torch.arange(length, device=images.device) - move).clamp(0, length - 1)
            images = images.index_select(axis, sources)
    return images
