"""The `pen` section of a recipe."""

from typing import Annotated

from handwriting.utils.config import BaseConfig, Bounds, InputPath, Probability, limit_bounds


class PenConfig(BaseConfig):
    """The distribution of writer styles. Each pair is a range from which one value is sampled per writer."""

    fonts: tuple[InputPath, ...] = ()
    font_share: Probability = 0.15  # fraction of writers whose glyphs come mostly from a font
    joined_share: Probability = 0.7  # fraction of writers who join their letters
    slant: Annotated[Bounds, limit_bounds(-0.6, 0.8)] = (-0.25, 0.5)  # horizontal shift per unit of height
    letter_width: Annotated[Bounds, limit_bounds(0.6, 2)] = (0.7, 1.6)
    stroke_width: Annotated[Bounds, limit_bounds(0.05, 0.25)] = (0.07, 0.2)  # in x-heights
    unsteadiness: Annotated[Bounds, limit_bounds(0, 1.5)] = (0.5, 1.25)  # variation between instances of a letter
    haste: Annotated[Bounds, limit_bounds(0, 1)] = (0, 1)  # rounded corners, offset tone marks and commas
    looseness: Annotated[Bounds, limit_bounds(0, 1.5)] = (0.1, 1.05)  # simplified glyphs, stroke noise, size decay
    ascender: Annotated[Bounds, limit_bounds(1.5, 3.5)] = (1.7, 3)  # in x-heights, as are the next four
    descender: Annotated[Bounds, limit_bounds(0.6, 2.5)] = (0.6, 1.6)
    letter_gap: Annotated[Bounds, limit_bounds(0, 0.6)] = (0, 0.25)
    word_gap: Annotated[Bounds, limit_bounds(0.5, 4)] = (0.85, 2.4)  # added to the letter gap
    accent_lift: Annotated[Bounds, limit_bounds(0.1, 1)] = (0.1, 0.45)
    accent_size: Annotated[Bounds, limit_bounds(0.8, 2.2)] = (0.85, 1.6)
    rise: Annotated[Bounds, limit_bounds(-0.2, 0.5)] = (-0.1, 0.25)  # slope of horizontal strokes
    bend: Annotated[Bounds, limit_bounds(-0.15, 0.15)] = (-0.08, 0.08)  # curvature of vertical strokes
    angularity: Annotated[Bounds, limit_bounds(0, 1)] = (0, 0.8)
    flourish: Annotated[Bounds, limit_bounds(0.5, 2)] = (0.6, 1.6)  # width of ascender and descender loops
    accent_height: Annotated[Bounds, limit_bounds(0.6, 1.3)] = (0.7, 1.15)  # relative to the accent's width
    tail: Annotated[Bounds, limit_bounds(0, 0.8)] = (0, 0.5)  # length of the exit stroke of a word


# Neat handwriting with standard proportions.
CAREFUL_PEN = PenConfig(
    stroke_width=(0.08, 0.18),
    haste=(0, 0),
    looseness=(0, 0),
    ascender=(1.7, 2.4),
    descender=(0.75, 1.35),
    letter_gap=(0.02, 0.22),
    word_gap=(0.75, 1.7),
    accent_lift=(0.1, 0.35),
    accent_size=(0.9, 1.45),
    rise=(0, 0),
    bend=(0, 0),
    angularity=(0, 0),
    flourish=(1, 1),
    accent_height=(1, 1),
    tail=(0, 0),
)
