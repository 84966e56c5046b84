"""Divides a run into shards, and each shard among the generators, independently of the worker count."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from handwriting.datasets.shards import format_shard_name
from pipeline import GeneratorName
from pipeline.recipe import Recipe

_SHARD_COUNT_MULTIPLE = 8  # gives 2, 4 or 8 workers equal work
# A short run gets small shards, so that it shows progress and loses little work if it is killed.
_SMALL_SHARD_LINES = 500
_MAX_SMALL_SHARDS = 16


@dataclass(frozen=True, slots=True, kw_only=True)
class ShardSpec:
    """The unit of work, retry and resume: a range of sample indices, and the line count for each generator."""

    index: int
    sample_indices: range
    quotas: dict[GeneratorName, int]
    seed: int  # the seed of the run, which is equal for all shards

    @property
    def file_name(self) -> str:
        """The name of the shard's tar file."""
        return format_shard_name(self.index)


def _choose_shard_count(recipe: Recipe) -> int:
    if recipe.shards.count:
        return recipe.shards.count
    minimum = max(recipe.count / recipe.shards.max_lines, min(recipe.count / _SMALL_SHARD_LINES, _MAX_SMALL_SHARDS))
    return min(recipe.count, _SHARD_COUNT_MULTIPLE * math.ceil(minimum / _SHARD_COUNT_MULTIPLE))


def _apportion_lines(line_count: int, fractions: Mapping[GeneratorName, float]) -> dict[GeneratorName, int]:
    """Give each generator its fraction of the remainder, so that no result decreases as `line_count` grows."""
    line_counts, weights = {}, list(fractions.values())
    for position, name in enumerate(fractions):
        line_counts[name] = math.floor(line_count * weights[position] / sum(weights[position:]) + 0.5)
        line_count -= line_counts[name]
    return line_counts


def plan_shard(recipe: Recipe, index: int, start: int, stop: int) -> ShardSpec:
    """Return the spec of the shard that contains the sample indices from `start` to `stop`."""
    start_counts, stop_counts = (_apportion_lines(boundary, recipe.generator_fractions) for boundary in (start, stop))
    quotas = {name: stop_counts[name] - start_counts[name] for name in stop_counts}
    return ShardSpec(index=index, sample_indices=range(start, stop), quotas=quotas, seed=recipe.seed)


def plan_shards(recipe: Recipe) -> list[ShardSpec]:
    """Return the specs of all shards of a run. Their sizes differ by at most one line."""
    shard_count = _choose_shard_count(recipe)
    boundaries = (recipe.count * index // shard_count for index in range(shard_count + 1))
    return [plan_shard(recipe, index, start, stop) for index, (start, stop) in enumerate(pairwise(boundaries))]
