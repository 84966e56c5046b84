from collections import Counter

import pytest

from pipeline.sharding import plan_shards
from tests.utils import build_recipe

pytestmark = pytest.mark.parametrize("line_count", [1, 7, 100, 101, 149, 4000, 10_000, 40_000, 1_234_567])


def test_plan_shards_returns_even_sizes(line_count):
    sizes = [len(spec.sample_indices) for spec in plan_shards(build_recipe(f"count={line_count}"))]
    assert sum(sizes) == line_count
    assert 1 <= min(sizes) <= max(sizes) <= min(5000, min(sizes) + 1)
    assert len(sizes) >= min(line_count, 8)


def test_plan_shards_quotas_match_generator_fractions(line_count):
    specs = plan_shards(build_recipe(f"count={line_count}"))
    assert all(min(spec.quotas.values()) >= 0 for spec in specs)
    assert all(sum(spec.quotas.values()) == len(spec.sample_indices) for spec in specs)
    totals = sum((Counter(spec.quotas) for spec in specs), Counter())
    assert all(abs(totals[name] - 0.05 * line_count) <= 1 for name in ("emuru", "constant"))
