"""Fitting a picture to a grid of patches."""

import math

_MOST_ASPECT = 200


def fitted(width: int, height: int, unit: int, least_pixels: int, most_pixels: int) -> tuple[int, int]:
    """Return about the same shape with sides that are multiples of `unit`, and an area within the bounds."""
    if max(width, height) > _MOST_ASPECT * min(width, height):
        raise ValueError(f"it is {width} x {height}, and one side may be at most {_MOST_ASPECT} times the other")
    sides = width, height
    units = [round(side / unit) for side in sides]
    if (area := math.prod(units) * unit**2) > most_pixels:
        excess = math.sqrt(width * height / most_pixels)
        units = [max(math.floor(side / excess / unit), 1) for side in sides]
    elif area < max(least_pixels, 1):
        lack = math.sqrt(max(least_pixels, 1) / (width * height))
        units = [math.ceil(side * lack / unit) for side in sides]
    return units[0] * unit, units[1] * unit
