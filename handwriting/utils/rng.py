"""Random number generators derived from a seed, a purpose and indices, so that work can be split or retried."""

import hashlib
import zlib
from collections.abc import Sequence

import numpy as np

_FEISTEL_ROUNDS = 6


def create_rng(seed: int, purpose: str, *indices: int) -> np.random.Generator:
    """Return an independent generator. `purpose` is hashed into its seed, so renaming one changes the output."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *indices])


def sample_seed(rng: np.random.Generator) -> int:
    """Return a random 31-bit seed."""
    return int(rng.integers(2**31))


def sample_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Return `rng.uniform(low, high)`, four times as fast."""
    return low + (high - low) * rng.random()


def select_by_quantile[Option](quantile: float, options: Sequence[Option]) -> Option:
    """Return the option at `quantile`, which is in [0, 1)."""
    return options[int(quantile * len(options))]


def choose_random[Option](rng: np.random.Generator, options: Sequence[Option]) -> Option:
    """Return one of `options` with uniform probability."""
    return select_by_quantile(rng.random(), options)


def choose_weighted_index(rng: np.random.Generator, cumulative_weights: np.ndarray) -> int:
    """Return an index with probability proportional to its weight."""
    return int(np.searchsorted(cumulative_weights, rng.random() * cumulative_weights[-1], side="right"))


def permute_index(index: int, count: int, *key: int) -> int:
    """Map `index` through the permutation of `range(count)` that `key` selects, in constant memory."""
    half_bits = (count.bit_length() + 1) // 2
    while True:  # a Feistel network with cycle walking
        high, low = divmod(index, 1 << half_bits)
        for round_index in range(_FEISTEL_ROUNDS):
            round_hash = int.from_bytes(hashlib.blake2b(repr((key, round_index, low)).encode(), digest_size=8).digest())
            high, low = low, high ^ round_hash % (1 << half_bits)
        if (index := high << half_bits | low) < count:
            return index
