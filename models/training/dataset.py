"""Batches as a function of their index, so that a run resumes exactly and loader workers can prefetch them."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any, override

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from handwriting.utils.rng import sample_seed
from models.batching import group_by_size

_BATCHES_PER_BLOCK = 8  # the examples of a block are sorted by size before they are split into batches


def _separate_groups(order: Iterable[int], groups: Sequence[Hashable], batch_size: int) -> list[list[int]]:
    """Assign each index in `order` to the first incomplete batch that has the fewest members of its group."""
    batches: list[list[int]] = [[] for _ in range(0, len(groups), batch_size)]
    member_counts = Counter[tuple[int, Hashable]]()
    for index in order:
        candidates = (candidate for candidate, batch in enumerate(batches) if len(batch) < batch_size)
        batch_index = min(candidates, key=lambda candidate: member_counts[candidate, groups[index]])
        batches[batch_index].append(index)
        member_counts[batch_index, groups[index]] += 1
    return batches


@dataclass(frozen=True, kw_only=True)
class SeededBatchDataset[Example](Dataset[list[tuple[int, Any]]]):
    """An infinite dataset of blocks. A block is a list of collated batches, each with a seed for torch.

    Attributes:
        sample_examples: Returns an infinite stream of examples for a block's RNG.
        create_block_rng: Returns the RNG for a block index.
        batch_size: Examples per batch.
        get_size: Returns an example's size. Examples of similar size share a batch, which minimizes padding.
        get_group: Returns an example's group, such as its writer. Members of a group share a batch only if necessary.
        collate: Converts a list of examples to the model's batch, on the CPU.
    """

    sample_examples: Callable[[np.random.Generator], Iterator[Example]]
    create_block_rng: Callable[[int], np.random.Generator]
    batch_size: int
    get_size: Callable[[Example], int]
    get_group: Callable[[Example], Hashable] | None = None
    collate: Callable[[list[Example]], Any] = list

    @override
    def __getitem__(self, index: int) -> list[tuple[int, Any]]:
        rng = self.create_block_rng(index)
        examples = list(islice(self.sample_examples(rng), self.batch_size * _BATCHES_PER_BLOCK))
        batches = group_by_size(list(map(self.get_size, examples)), self.batch_size)
        if self.get_group:
            batches = _separate_groups(chain(*batches), list(map(self.get_group, examples)), self.batch_size)
        return [
            (sample_seed(rng), self.collate([examples[example_index] for example_index in batches[batch_index]]))
            for batch_index in rng.permutation(len(batches))
        ]

    def iterate(self, first_batch_index: int, *, worker_count: int = 0, pin_memory: bool = False) -> Iterator[Any]:
        """Yield the batches from `first_batch_index` on, each after seeding torch for the model's dropout and noise."""
        cv2.setNumThreads(1)
        first_block_index, skipped_count = divmod(first_batch_index, _BATCHES_PER_BLOCK)
        blocks = DataLoader(
            self,
            batch_size=None,
            sampler=count(first_block_index),
            num_workers=worker_count,
            collate_fn=list,
            pin_memory=pin_memory,
            multiprocessing_context="fork" if worker_count else None,  # fonts and closures cannot be pickled
        )
        for seed, batch in islice(chain.from_iterable(blocks), skipped_count, None):
            torch.manual_seed(seed)
            yield batch


def count_skipped_examples(first_batch_index: int, batch_size: int) -> int:
    """Return the number of examples in the blocks that `SeededBatchDataset.iterate(first_batch_index)` skips.

    A `sample_examples` that continues one sequential stream across blocks must advance it by this number.
    """
    return (first_batch_index - first_batch_index % _BATCHES_PER_BLOCK) * batch_size


def iterate_device_batches[Batch](
    sample_batch: Callable[[np.random.Generator], Batch],
    create_batch_rng: Callable[[int], np.random.Generator],
    first_batch_index: int,
) -> Iterator[Batch]:
    """Yield batches that are sampled on the device and need no loader. Torch is seeded before each."""
    for rng in map(create_batch_rng, count(first_batch_index)):
        torch.manual_seed(sample_seed(rng))
        yield sample_batch(rng)
