"""Mix real and synthetic training lines, with a synthetic fraction that changes linearly during training."""

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np

# The recommended schedule, interpolated in the logarithm of the training examples per real line.
_EXAMPLES_PER_REAL_LINE = (4, 18, 90, 320)
_START_FRACTIONS = (0.25, 0.45, 0.9, 0.95)
_END_FRACTIONS = (0, 0, 0.25, 0.6)
# The upper bound on the end fraction, interpolated in the logarithm of the number of real lines.
_REAL_LINE_COUNTS = (100, 2000)
_MAX_END_FRACTIONS = (0.6, 0.05)


def recommend_schedule(real_count: int, example_count: int) -> tuple[float, float]:
    """Return the synthetic fraction at the start and at the end of training on `example_count` examples.

    The more often the `real_count` real lines repeat, the sooner a model overfits them, so the higher the fractions.
    With many real lines, training ends almost entirely on real data.
    """
    log_ratio, log_grid = np.log(example_count / real_count), np.log(_EXAMPLES_PER_REAL_LINE)
    start, end = (np.interp(log_ratio, log_grid, fractions) for fractions in (_START_FRACTIONS, _END_FRACTIONS))
    end = min(end, np.interp(np.log(real_count), np.log(_REAL_LINE_COUNTS), _MAX_END_FRACTIONS))
    return round(float(start), 2), round(float(end), 2)


def recommend_constant_fraction(real_count: int) -> float:
    """Return the mean synthetic fraction of a long run, for trainers that do not support a schedule."""
    return sum(recommend_schedule(real_count, _EXAMPLES_PER_REAL_LINE[-1] * real_count)) / 2


def cycle_shuffled[Line](lines: Sequence[Line], rng: np.random.Generator) -> Iterator[Line]:
    """Yield `lines` indefinitely, reshuffled for each epoch."""
    while True:
        yield from (lines[index] for index in rng.permutation(len(lines)))


def mix_lines[Line](
    real: Iterator[Line],
    synthetic: Iterator[Line],
    schedule: tuple[float, float],
    example_count: int,
    rng: np.random.Generator,
) -> Iterator[Line]:
    """Sample from two infinite iterators. `schedule` is the synthetic fraction at index 0 and at `example_count`."""
    for index in count():
        yield next(synthetic if rng.random() < np.interp(index, (0, example_count), schedule) else real)
