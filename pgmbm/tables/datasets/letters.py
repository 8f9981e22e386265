"""Noisy letters, generated as Farguell et al. (2006, section 5) describe. Not their images."""

from functools import cache
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array, positive, read_only, whole
from pgmbm.ir.errors import InvalidValueError, one_of

LETTERS = ascii_uppercase[:24]
SIDE = 50
CODE_BITS = 5
SPLITS = ("train", "valid", "test")


def noisy_letters(
    split: str, *, noise: float = 0.2, code: str = "bits", copies: int = 100, seed: int = 0
) -> Array:
    """`copies` of the alphabet as uint8 rows: the pixels, where 1 is ink, and then the code.

    In every image, the share `noise` of the pixels is negated. The code is the letter's number
    from 0: five "bits", the highest first, or one "category". Each split has noise of its own.
    """
    if positive("noise", noise, or_zero=True) > 1:
        raise InvalidValueError(f"noise is a share of the pixels, from 0 to 1, not {noise!r}")
    one_of("code", code, ("bits", "category"))
    numbers = np.tile(np.arange(len(LETTERS)), whole("copies", copies))
    rng = np.random.default_rng([whole("seed", seed, minimum=0), SPLITS.index(split)])
    is_negated = np.tile(np.arange(SIDE**2) < round(noise * SIDE**2), (len(numbers), 1))
    pixels = _clean_letters()[numbers] ^ rng.permuted(is_negated, axis=1)
    codes = numbers[:, None]
    if code == "bits":
        codes = codes >> np.arange(CODE_BITS)[::-1] & 1
    return np.hstack([pixels, codes.astype(np.uint8)])


@cache
def _clean_letters() -> Array:
    """(letters, pixels) in STIX, a Times face, at one em to the image."""
    import matplotlib
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import TextPath

    face = FontProperties(fname=Path(matplotlib.get_data_path(), "fonts/ttf/STIXGeneral.ttf"))
    images = np.array([_pixels(TextPath((0, 0), c, size=SIDE, prop=face)) for c in LETTERS])
    read_only(images)
    return images


def _pixels(outline: Any) -> Array:
    """Which pixel centres, from the top left, lie inside an odd number of the outline's loops."""
    from matplotlib.path import Path as Polygon

    down, across = np.indices((SIDE, SIDE)).reshape(2, -1) - (SIDE - 1) / 2
    middle = outline.get_extents().get_points().mean(axis=0)
    centres = np.column_stack([across, -down]) + middle
    inside = [Polygon(loop).contains_points(centres) for loop in outline.to_polygons()]
    return np.logical_xor.reduce(inside)
