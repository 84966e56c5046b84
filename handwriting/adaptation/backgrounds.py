"""Fit the background keys of a recipe's `augment` section to the backgrounds of real lines."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from handwriting.augment.config import BackgroundTemplate

_MAX_TEMPLATE_COUNT = 64
_MAX_BACKGROUND_SHARE = 0.8  # the other lines keep random paper, for scans unlike the measured ones
_FULL_SHARE_TEMPLATE_COUNT = 10  # fewer templates are used proportionally less
_MIN_EFFECT_PROBABILITY = 0.02
_MIN_TAIL_LENGTH = 2  # in image heights


def _classify_templates(templates: Sequence[BackgroundTemplate]) -> np.ndarray:
    """Return a (templates, 3) boolean array: has a frame, has other rules, has a blank tail."""
    return np.array([
        (template.has_frame, bool(template.rules) and not template.has_frame, _get_tail(template) >= _MIN_TAIL_LENGTH)
        for template in templates
    ])  # fmt: skip


def _get_tail(template: BackgroundTemplate) -> float:
    return template.margins[1] if template.margins else 0


def describe_templates(templates: Sequence[BackgroundTemplate]) -> str:
    """Return the number of `templates`, and their fractions of frames, rules and blank tails."""
    if not templates:
        return "none"
    frames, rules, tails = _classify_templates(templates).mean(axis=0)
    return f"{len(templates)} ({frames:.0%} framed, {rules:.0%} ruled, {tails:.0%} with a blank tail)"


def fit_backgrounds(templates: Sequence[BackgroundTemplate], *, use_templates: bool) -> dict[str, Any]:
    """Return overrides for `borders` and `rules` and, with `use_templates`, for the background templates."""
    classes = _classify_templates(templates)
    borders, rules, _ = np.maximum(classes.mean(axis=0), _MIN_EFFECT_PROBABILITY).round(2).tolist()
    overrides: dict[str, Any] = {"borders": borders, "rules": rules}
    if use_templates:
        # A stratified subset keeps the fraction of each class.
        order, count = np.lexsort(classes.T[::-1]), min(len(templates), _MAX_TEMPLATE_COUNT)
        indices = order[((np.arange(count) + 0.5) * len(order) / count).astype(int)]
        overrides["background_templates"] = [templates[index] for index in indices]
        overrides["background_share"] = round(_MAX_BACKGROUND_SHARE * min(1, count / _FULL_SHARE_TEMPLATE_COUNT), 2)
    return overrides
