"""Streams the lines of a generated run as a dataset, one shard at a time."""

import hashlib
import math
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, takewhile
from typing import Self

import numpy as np

from handwriting.datasets.labeled_line import LabeledLine
from handwriting.datasets.manifest import (
    Manifest,
    raise_for_corrupt_files,
    read_complete_manifest,
    read_verified_manifest,
)
from handwriting.datasets.shards import read_samples
from handwriting.types import Sample
from handwriting.utils.errors import UserError
from handwriting.utils.storage import FileRange, StoragePath, compute_json_digest, list_names


@dataclass(frozen=True, slots=True)
class SyntheticSet:
    """A view of a run's shards, optionally limited to one generator, a prefix or a loader worker's partition."""

    name: str
    digest: str  # equal for equal shards
    shards: tuple[StoragePath, ...]
    real_images: frozenset[str] = frozenset()  # digests of the images used for styles, weights and adaptation
    generator: str | None = None  # None selects all generators
    last_index: float = math.inf
    offset: int = 0  # each shard is sliced with [offset::stride], so that workers can share it
    stride: int = 1
    checksums: Mapping[StoragePath, str] = field(default_factory=dict, compare=False)  # of shards to verify on reading

    def _read_samples(self, shard: StoragePath) -> Iterator[Sample]:
        content = None
        if checksum := self.checksums.get(shard):
            content = FileRange(shard).read()
            if hashlib.sha256(content).hexdigest() != checksum:
                raise_for_corrupt_files(shard.parent, [shard.name])
        samples = takewhile(lambda sample: sample.index <= self.last_index, read_samples(shard, content))
        selected = (sample for sample in samples if self.generator in (None, sample.generator))
        return islice(selected, self.offset, None, self.stride)

    def _read_lines(self, shard: StoragePath) -> Iterator[LabeledLine]:
        for sample in self._read_samples(shard):
            yield LabeledLine(f"{shard}, sample {sample.key}", sample.key, sample.text, sample.style, sample.jpeg)

    def __iter__(self) -> Iterator[LabeledLine]:
        return (line for shard in self.shards for line in self._read_lines(shard))

    def get_partition(self, worker_index: int, worker_count: int) -> Self:
        """Return one of `worker_count` disjoint subsets, such that as few workers as possible share a shard."""
        group_count = math.gcd(len(self.shards), worker_count)
        shards = self.shards[worker_index % group_count :: group_count]
        return replace(self, shards=shards, offset=worker_index // group_count, stride=worker_count // group_count)

    def take_first(self, count: int) -> Self:
        """Return the subset of the first `count` lines."""
        positions = (
            (shard_index, sample.index)
            for shard_index, shard in enumerate(self.shards)
            for sample in self._read_samples(shard)
        )
        [(last_shard_index, last_index)] = deque(islice(positions, count), maxlen=1)
        return replace(self, shards=self.shards[: last_shard_index + 1], last_index=last_index)

    def iterate_epochs(self, rng: np.random.Generator, excluded_names: Collection[str] = ()) -> Iterator[LabeledLine]:
        """Yield lines indefinitely, reshuffling the shards and the lines within each shard in every epoch."""
        while True:
            line_count = 0
            for shard_index in rng.permutation(len(self.shards)):
                lines = [line for line in self._read_lines(self.shards[shard_index]) if line.name not in excluded_names]
                line_count += len(lines)
                yield from (lines[index] for index in rng.permutation(len(lines)))
            if not line_count:
                directory = self.shards[0].parent
                raise UserError(f"{directory}: a loader worker has no lines; generate more, or use fewer workers")


def open_shards(directory: StoragePath, name: str) -> tuple[SyntheticSet, dict[str, int]]:
    """Verify a complete run, and return its lines and the line count of each generator."""
    manifest = read_verified_manifest(directory)
    line_counts = {generator: count for generator, count in manifest.generators.items() if count}
    shards = tuple(directory / shard.name for shard in manifest.shards)
    digest = compute_json_digest([shard.sha256 for shard in manifest.shards])
    return SyntheticSet(name, digest, shards, frozenset(manifest.real_images)), line_counts


def open_shards_lazily(directories: Sequence[StoragePath]) -> tuple[SyntheticSet, list[Manifest]]:
    """Open complete runs as one set. Each shard's checksum is verified when the shard is read."""
    manifests = list(map(read_complete_manifest, directories))
    checksums: dict[StoragePath, str] = {}
    for directory, manifest in zip(directories, manifests, strict=True):
        raise_for_corrupt_files(directory, sorted({shard.name for shard in manifest.shards} - list_names(directory)))
        checksums |= {directory / shard.name: shard.sha256 for shard in manifest.shards}
    real_images = frozenset(digest for manifest in manifests for digest in manifest.real_images)
    digest = compute_json_digest(list(checksums.values()))
    return SyntheticSet("", digest, tuple(checksums), real_images, checksums=checksums), manifests


def list_synthetic_sets(
    directory: StoragePath, name: str, limit: int, *, by_generator: bool = False
) -> list[SyntheticSet]:
    """Return a run's first `limit` lines and, if `by_generator`, one equally sized set per generator."""
    full_set, line_counts = open_shards(directory, name)
    synthetic_sets = [full_set.take_first(limit)]
    if by_generator and len(line_counts) > 1:
        count = min(limit, *line_counts.values())
        for generator in line_counts:
            synthetic_sets.append(replace(full_set, name=f"{name}: {generator}", generator=generator).take_first(count))
    return synthetic_sets
