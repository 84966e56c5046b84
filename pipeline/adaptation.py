"""Fits a recipe to real lines, leaves the user's keys alone, and logs what changed."""

import json
import logging
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np

from handwriting.adaptation.appearance import fit_appearance, measure_appearance
from handwriting.adaptation.backgrounds import describe_templates, fit_backgrounds
from handwriting.adaptation.conventions import fit_case, fit_mark_frequencies, fit_mark_spacing, fit_spelling
from handwriting.adaptation.text import fit_text_config
from handwriting.augment.background_measurement import measure_background
from handwriting.datasets.labeled_line import LabeledLine
from handwriting.datasets.splits import shuffle_lines
from handwriting.recipe_file import ConfigDict, merge_configs
from handwriting.text.config import CaseConfig, TextConfig
from handwriting.text.sampler import TextSampler
from handwriting.utils.config import BaseConfig, parse_config
from pipeline.job import build_character_filter, build_validated_text_sampler
from pipeline.recipe import Recipe

_MAX_ADAPTATION_LINES = 200  # of the labeled lines, and of the unlabeled ones
_RENDERED_LINE_COUNT_RANGE = (40, 200)  # for comparison with the real lines
_CONVENTION_SAMPLE_SIZE = 500
_SECTIONS = frozenset(("pen", "augment", "text", "punctuation"))  # any other mapping is set or fitted as a whole
_COLOR_KEYS = frozenset(("papers", "inks", "coloured_ink"))  # fitted together, so that ink contrasts with paper
# A background template would override the effect of these keys.
_TEMPLATE_KEYS = frozenset(("backgrounds", "papers", "tinted_paper", "rules", "borders", "margins"))

logger = logging.getLogger(__name__)


def _exclude_user_keys(changes: ConfigDict, user_config: ConfigDict) -> ConfigDict:
    return {
        key: _exclude_user_keys(value, user_config.get(key, {})) if key in _SECTIONS else value
        for key, value in changes.items()
        if key in _SECTIONS or key not in user_config
    }


def _apply_changes(recipe: Recipe, changes: ConfigDict, user_config: ConfigDict) -> Recipe:
    raw_config = merge_configs(recipe.model_dump(mode="json"), _exclude_user_keys(changes, user_config))
    return parse_config(Recipe, raw_config, "the adapted recipe")


def _sample_lines(config: TextConfig, line_count: int) -> list[str]:
    """Return lines of `config`. The seed is fixed, so that adaptation does not depend on --seed."""
    return list(map(TextSampler(config, 0, lambda _: True).sample_line, range(line_count)))


def _adapt_conventions(recipe: Recipe, user_config: ConfigDict, labels: Sequence[str]) -> Recipe:
    filters = [build_character_filter(recipe, name) for name in recipe.generator_fractions]
    shared_characters = sorted(recipe.text.characters.intersection("".join(labels)))
    alphabet = "".join(character for character in shared_characters if any(accepts(character) for accepts in filters))
    sampled_config, generated = None, []
    # Each step measures the text that the previous steps give: an abbreviated title adds a period, for example.
    for fit in (fit_spelling, fit_case, fit_mark_frequencies, fit_mark_spacing):
        if (config := recipe.text.model_copy(update={"case": CaseConfig()})) != sampled_config:
            sampled_config, generated = config, _sample_lines(config, _CONVENTION_SAMPLE_SIZE)
        # The reduced alphabet limits new marks to those that a generator supports.
        changes = fit(labels, generated, config.model_copy(update={"alphabet": alphabet, "extra_characters": ""}))
        recipe = _apply_changes(recipe, {"text": changes}, user_config)
    return recipe


def _adapt_text(recipe: Recipe, user_config: ConfigDict, labels: Sequence[str]) -> Recipe:
    changes = fit_text_config(labels, recipe.text, build_validated_text_sampler(recipe))
    recipe = _apply_changes(recipe, {"text": changes}, user_config)
    return _adapt_conventions(recipe, user_config, labels) if recipe.adapt.conventions else recipe


def _adapt_appearance(recipe: Recipe, user_config: ConfigDict, lines: Sequence[LabeledLine]) -> Recipe:
    features, heights, templates = [], [], []
    for line in lines:
        image = np.asarray(line.load_color_image())
        templates.append(template := measure_background(image))
        features.append(measure_appearance(image, line.text, has_rules=bool(template.rules or template.has_frame)))
        heights.append(len(image))
    labels = [line.text for line in lines if line.text]
    text_count = int(np.clip(3 * len(lines), *_RENDERED_LINE_COUNT_RANGE))
    if not labels:
        text_sampler = build_validated_text_sampler(recipe.model_copy(update={"seed": 0}))
        labels = list(map(text_sampler.sample_line, range(text_count)))
    texts = list(islice(cycle(labels), text_count))
    if not (changes := fit_appearance(list(filter(None, features)), heights, texts, recipe.pen, recipe.augment)):
        return recipe
    user_keys = user_config.get("augment", {})
    if recipe.adapt.backgrounds:
        changes["augment"] |= fit_backgrounds(templates, use_templates=_TEMPLATE_KEYS.isdisjoint(user_keys))
    if not _COLOR_KEYS.isdisjoint(user_keys):
        changes["augment"] = {key: value for key, value in changes["augment"].items() if key not in _COLOR_KEYS}
    return _apply_changes(recipe, changes, user_config)


def _format_value(key: str, value: Any) -> str:
    if key == "background_templates":
        return describe_templates(value)
    if key in ("papers", "inks"):
        return f"{len(value)} colors around {np.mean(value, axis=0).round().astype(int).tolist()}"
    if key == "sources":
        return f"weights {[round(source.weight, 2) for source in value]}"
    return json.dumps(value, ensure_ascii=False, default=BaseConfig.model_dump)


def describe_changes(old: BaseConfig, new: BaseConfig, prefix: str = "") -> Iterator[str]:
    """Yield a line "KEY: OLD -> NEW" for each key in which two recipes differ."""
    for key, old_value in old:
        if (new_value := getattr(new, key)) == old_value:
            continue
        if isinstance(old_value, BaseConfig):
            yield from describe_changes(old_value, new_value, f"{prefix}{key}.")
        elif key == "address_titles":
            for level, titles in new_value.items():
                old_titles, new_titles = _format_value(level, old_value.get(level)), _format_value(level, titles)
                yield f"{prefix}{key}.{level}: {old_titles} -> {new_titles}"
        else:
            yield f"{prefix}{key}: {_format_value(key, old_value)} -> {_format_value(key, new_value)}"
        if key == "sources":
            for index, sources in enumerate(zip(old_value, new_value, strict=True)):
                changes = describe_changes(*sources, f"{prefix}{key}.{index}.")
                yield from (change for change in changes if ".weight: " not in change)


def adapt_recipe(
    recipe: Recipe, user_config: ConfigDict, real_lines: Sequence[LabeledLine]
) -> tuple[Recipe, list[LabeledLine]]:
    """Fit `recipe` to `real_lines`, except for the keys in `user_config`. Return it with the lines that were used.

    Appearance and backgrounds come from all lines; text and the width per character from those with a label.
    """
    labeled = shuffle_lines([line for line in real_lines if line.text])[:_MAX_ADAPTATION_LINES]
    unlabeled = shuffle_lines([line for line in real_lines if not line.text])[:_MAX_ADAPTATION_LINES]
    adapted, used_lines = recipe, []
    if labeled and recipe.adapt.text and not recipe.text.files:
        adapted, used_lines = _adapt_text(adapted, user_config, [line.text for line in labeled]), labeled
    if real_lines and recipe.adapt.appearance:
        used_lines = shuffle_lines([*labeled, *unlabeled])
        adapted = _adapt_appearance(adapted, user_config, used_lines)
    if used_lines:
        changes = "".join(f"\n  {change}" for change in describe_changes(recipe, adapted))
        logger.info(
            f"The recipe is adapted to {len(used_lines):,} real lines; the manifest records the result.{changes}"
        )
    return adapted, used_lines
