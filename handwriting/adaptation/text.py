"""Fit the source weights and the line length of a recipe's `text` section to real labels."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from handwriting.text.config import TemplateSourceConfig, TextConfig, WordsSourceConfig
from handwriting.text.sampler import TextSampler

_LINES_PER_SOURCE = 300
_PRIOR_WEIGHT = 0.2  # of the recipe's own weights, so that every source and every letter still occurs


def fit_text_config(labels: Sequence[str], config: TextConfig, sampler: TextSampler) -> dict[str, Any]:
    """Return overrides for `config`. Each source is weighted by the fraction of `labels` that match it best."""
    samples = sampler.sample_each_source(_LINES_PER_SOURCE)
    votes = Counter(np.argmax([_score_labels(labels, lines) for lines in samples.values()], axis=0).tolist())
    fractions = {source_index: votes[row] / len(labels) for row, source_index in enumerate(samples)}
    total_weight = sum(source.weight for source in config.sources)
    word_count_range = np.percentile([len(label.split()) for label in labels], (5, 95)).round().clip(1, 60)
    sources = []
    for index, source in enumerate(config.sources):
        values, fraction = source.model_dump(mode="json"), fractions.get(index, 0)
        values["weight"] = _PRIOR_WEIGHT * source.weight / total_weight + (1 - _PRIOR_WEIGHT) * fraction
        if isinstance(source, WordsSourceConfig) and fraction > 0.1 and config.spaces:
            values["words"] = word_count_range.astype(int).tolist()
        sources.append(values)
    max_length = 1.1 * np.percentile(list(map(len, labels)), 98)
    if all(isinstance(config.sources[index], TemplateSourceConfig) for index in samples):  # one must fit untruncated
        max_length = max(max_length, min(np.median(list(map(len, lines))) for lines in samples.values()))
    return {"sources": sources, "max_length": int(np.clip(max_length, 12, 256))}


def _list_trigrams(text: str) -> list[str]:
    text = re.sub(r"\d", "0", f" {text} ")
    return [text[start : start + 3] for start in range(len(text) - 2)]


def _score_labels(labels: Sequence[str], source_lines: Sequence[str]) -> list[float]:
    """Return, for each label, the mean log frequency of its character trigrams in `source_lines`."""
    counts = Counter(trigram for line in source_lines for trigram in _list_trigrams(line))
    total = counts.total() or 1
    return [
        float(np.mean([math.log(counts[trigram] / total + 2e-5) for trigram in _list_trigrams(label)]))
        for label in labels
    ]
