"""A handwriting style as named scalars: the parameters of the most similar pen style. Lengths are in x-heights."""

from collections.abc import Mapping, Sequence

import numpy as np

from handwriting.pen.config import PenConfig
from handwriting.pen.style import WriterStyle

StyleParameters = Mapping[str, float]

# Ranges that cover the proportions of real handwriting.
VARIED_PEN = PenConfig(
    font_share=0.1,
    joined_share=0.7,
    slant=(-0.35, 0.7),
    letter_width=(0.65, 1.7),
    stroke_width=(0.09, 0.22),
    unsteadiness=(0.4, 1.5),
    looseness=(0, 0),
    ascender=(1.6, 3.2),
    descender=(0.7, 2.3),
    letter_gap=(0, 0.4),
    word_gap=(0.6, 3.4),
    accent_lift=(0.1, 0.7),
    accent_size=(0.9, 2),
    rise=(-0.15, 0.35),
    bend=(-0.12, 0.12),
    angularity=(0, 1),
    flourish=(0.6, 1.8),
    accent_height=(0.6, 1.2),
    tail=(0, 0.7),
)

# VARIED_PEN without the variation that StyleTransform adds, and regular enough for a small model to learn.
UPRIGHT_PEN = VARIED_PEN.model_copy(
    update={
        "font_share": 0.03,
        "slant": (-0.02, 0.18),
        "letter_width": (1.0, 1.25),
        "descender": (0.95, 1.15),
        "bend": (0, 0),
        "stroke_width": (0.11, 0.19),
        "unsteadiness": (0.3, 1.0),
        "ascender": (1.6, 3.0),
        "accent_size": (1.0, 1.9),
    }
)

# Checkpoints store these names, and each is an attribute of WriterStyle. The order follows the fields of PenConfig.
PARAMETER_RANGES: dict[str, tuple[float, float]] = {
    name: bounds for name, bounds in VARIED_PEN if name not in ("fonts", "looseness") and isinstance(bounds, tuple)
} | dict.fromkeys(("join_rate", "script_use", "flatness", "tone_lag"), (0, 1))


def get_style_parameters(style: WriterStyle) -> StyleParameters:
    """Return the parameters of `style` in the units of PenConfig."""
    parameters = {name: getattr(style, name) for name in PARAMETER_RANGES}
    # WriterStyle adds the stroke width to its distances, and scales the letter gap by the letter width.
    parameters["word_gap"] -= style.letter_gap
    parameters["letter_gap"] = (style.letter_gap - style.stroke_width) / style.letter_width
    parameters["accent_lift"] -= style.stroke_width
    return parameters


def clip_style_parameters(parameters: StyleParameters) -> StyleParameters:
    """Clip `parameters` to the ranges of UPRIGHT_PEN, on which the models are trained."""
    return {name: float(np.clip(value, *getattr(UPRIGHT_PEN, name, (0, 1)))) for name, value in parameters.items()}


def encode_style_parameters(parameters: StyleParameters, names: Sequence[str]) -> np.ndarray:
    """Return a (len(names),) vector in which the range of each parameter is mapped to [-1, 1]."""
    low, high = np.array([PARAMETER_RANGES[name] for name in names]).reshape(-1, 2).T
    return np.asarray(2 * (np.array([parameters[name] for name in names]) - low) / (high - low) - 1, np.float32)


def decode_style_parameters(vector: np.ndarray, names: Sequence[str]) -> StyleParameters:
    """Invert `encode_style_parameters`, clipping `vector` to [-1, 1]."""
    pairs = zip(names, vector, strict=True)
    return {name: float(np.interp(value, (-1, 1), PARAMETER_RANGES[name])) for name, value in pairs}
