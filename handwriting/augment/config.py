"""The `augment` section of a recipe."""

from operator import not_
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from handwriting.utils.config import BaseConfig, Bounds, InputPath, Probability, limit_bounds

Margin = Annotated[float, Field(ge=0, le=8)]
Intensity = Annotated[int, Field(ge=0, le=255)]
Color = tuple[Intensity, Intensity, Intensity]

# Limits of a background template. Stronger grain would have spots that resemble dots.
MAX_GRAIN = 5
MAX_SHADING = 0.25
MAX_TEMPLATE_MARGIN = 16
MAX_RULE_THICKNESS = 0.06
MAX_RULE_RISE = 0.08
MAX_SIDE_OFFSET = 2

Grain = Annotated[float, Field(ge=0, le=MAX_GRAIN)]
Shading = Annotated[float, Field(ge=-MAX_SHADING, le=MAX_SHADING)]
TemplateMargin = Annotated[float, Field(ge=0, le=MAX_TEMPLATE_MARGIN)]


_PAPER_COLORS = (
    (244, 244, 244),
    (226, 226, 236),
    (246, 240, 222),
    (232, 222, 196),
    (222, 232, 240),
    (214, 214, 212),
    (240, 228, 230),
)
_INK_COLORS = (
    (24, 40, 150),
    (50, 60, 175),
    (20, 28, 96),
    (70, 80, 180),
    (76, 40, 140),
    (30, 70, 160),
    (170, 36, 44),
)
BLACK_INK_COLORS = ((10, 10, 10), (34, 32, 38), (60, 58, 62), (88, 88, 92))
MIN_CONTRAST = 60  # gray levels between any ink color and any paper color


def compute_luma(color: Color) -> float:
    """Return the BT.601 luma of an RGB color."""
    return 0.299 * color[0] + 0.587 * color[1] + 0.114 * color[2]


class RuleConfig(BaseConfig):
    """A printed line. Lengths are in image heights."""

    position: float = Field(ge=0, le=MAX_SIDE_OFFSET)  # the distance from the top, or a side's from its image border
    thickness: float = Field(0.02, gt=0, le=MAX_RULE_THICKNESS)
    color: Color = (60, 60, 60)  # on white paper
    rise: float = Field(0, ge=-MAX_RULE_RISE, le=MAX_RULE_RISE)  # of a horizontal rule, from left to right
    dash: tuple[Annotated[float, Field(ge=0.04, le=0.5)], Probability] | None = None  # period, and filled fraction


class BackgroundTemplate(BaseConfig):
    """The parameters from which the background of a line is drawn. It holds no pixels, so it cannot hold writing."""

    paper: Color = (255, 255, 255)
    # The relative change in brightness from left to right, and from top to bottom.
    shading: tuple[Shading, Shading] = (0, 0)
    grain: tuple[Grain, Grain] = (0, 0)  # standard deviations in gray levels: fine and coarse
    margins: tuple[TemplateMargin, TemplateMargin] | None = None  # left and right; default: as without a template
    rules: tuple[RuleConfig, ...] = ()  # horizontal
    left_side: RuleConfig | None = None
    right_side: RuleConfig | None = None
    dividers: RuleConfig | None = None  # of comb boxes or squared paper; `position` is their spacing

    @property
    def has_frame(self) -> bool:
        """Whether the template has a side, or solid rules near both the top and the bottom."""
        positions = [rule.position for rule in self.rules if not rule.dash]
        is_enclosed = len(positions) == 2 and min(positions) < 0.25 and max(positions) > 0.75
        return bool(self.left_side or self.right_side or is_enclosed)


class AugmentConfig(BaseConfig):
    """Augmentation options. Each scalar is the probability that a line gets the effect."""

    fill: Annotated[Bounds, limit_bounds(0.5, 1)] = (0.85, 1)  # text height as a fraction of the image height
    tilt: Annotated[Bounds, limit_bounds(-5, 5)] = (-0.7, 0.7)  # degrees
    drift: Probability = 0.3  # a sloped or curved baseline
    margins: tuple[Margin, Margin] = (0.5, 0.5)  # maximum left and right margins, in image heights
    papers: Annotated[tuple[Color, ...], Field(min_length=1)] = _PAPER_COLORS
    inks: Annotated[tuple[Color, ...], Field(min_length=1)] = _INK_COLORS
    tinted_paper: Probability = 0.75  # a color from `papers`; otherwise white
    coloured_ink: Probability = 0.65  # a color from `inks`; otherwise black or gray
    fading: Probability = 0.5  # patches of faint ink
    rules: Probability = 0.25  # ruled, squared or dotted paper
    borders: Probability = 0.08  # the borders of a form field
    neighbours: Probability = 0.15  # fragments of the lines above and below
    lighting: Probability = 0.3
    blur: Probability = 0.2
    noise: Probability = 0.35
    jpeg_quality: Annotated[tuple[int, int], limit_bounds(40, 100)] = (60, 92)
    # These are not serialized at their defaults, so that recipes without them keep their run ids.
    backgrounds: tuple[InputPath, ...] = Field((), exclude_if=not_)  # images of blank forms or paper, or directories
    background_templates: tuple[BackgroundTemplate, ...] = Field((), exclude_if=not_)
    # A line with a template takes its paper, rules and borders from it.
    background_share: Probability = Field(1, exclude_if=lambda share: share == 1)

    @field_validator("backgrounds", mode="before")
    @classmethod
    def _wrap_single_path(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_contrast(self) -> Self:
        ink_colors = (*self.inks, *BLACK_INK_COLORS) if self.coloured_ink < 1 else self.inks
        if min(map(compute_luma, self.papers)) - max(map(compute_luma, ink_colors)) < MIN_CONTRAST:
            raise ValueError(f"every color in papers must be {MIN_CONTRAST} gray levels lighter than every ink color")
        return self
