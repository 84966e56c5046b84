"""Assembles a model's training lines from synthetic and real data, with their weights and character positions."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from handwriting.datasets.labeled_line import LabeledLine
from handwriting.utils.cache import open_cache_entry
from handwriting.utils.errors import UserError
from handwriting.utils.storage import compute_file_digest, open_atomic_file
from models.batching import group_by_size
from models.checkpoint import WEIGHTS_FILE
from models.data.diacritics import count_marked_letters, load_marked_lines
from models.data.lines import LineSet, load_real_lines
from models.recognizer.alignment import MAX_ALIGNMENT_COST, align_lines
from models.recognizer.ctc import CtcRecognizer

logger = logging.getLogger(__name__)

_ALIGNMENT_BATCH_SIZES = {"cpu": 16, "cuda": 512}
_MARKED_FRACTION = 0.65  # of the weight of a real dataset that lacks the diacritics of the recipes' text
_MAX_MARKED_COPIES = 6
_SYNTHETIC_DROPPED_FRACTION = 0.02


@dataclass(frozen=True, slots=True)
class RealDataset:
    """A user's labeled lines, with their sampling weight relative to the other real datasets."""

    lines: Sequence[LabeledLine]
    weight: float = 1


@dataclass(frozen=True, slots=True)
class LineSource:
    """Lines with their total sampling weight.

    `centers` maps the index of each usable line to the center columns of its characters. If it is None, all lines are
    usable and none is aligned.
    """

    lines: LineSet
    weight: float
    is_real: bool
    centers: Mapping[int, np.ndarray] | None = None


class Aligner:
    """Locates the characters of line sets with the recognizer in `checkpoint`, and caches the results."""

    def __init__(self, checkpoint: Path, device: torch.device) -> None:
        self._checkpoint, self._device = checkpoint, device
        self.key = compute_file_digest(checkpoint / WEIGHTS_FILE)

    @cached_property
    def recognizer(self) -> CtcRecognizer:
        """The recognizer, loaded on first use."""
        with torch.random.fork_rng([]):  # a cache hit skips this, and must leave torch's RNG in the same state
            return CtcRecognizer.load(self._checkpoint).to(self._device)

    def _align_lines(self, lines: LineSet) -> tuple[np.ndarray, np.ndarray]:
        centers, costs = [np.zeros(0)] * len(lines), np.zeros(len(lines))
        for indices in group_by_size(lines.widths.tolist(), _ALIGNMENT_BATCH_SIZES[self._device.type]):
            ink_masks, texts = list(map(lines.get_ink_mask, indices)), [lines.texts[index] for index in indices]
            for index, alignment in zip(indices, align_lines(self.recognizer, ink_masks, texts), strict=True):
                centers[index], costs[index] = alignment
        return np.concatenate(centers), costs

    def locate_characters(self, lines: LineSet, dropped_fraction: float) -> dict[int, np.ndarray]:
        """Return the character centers of each line by index, except for the worst-aligned `dropped_fraction`."""
        with open_cache_entry(["alignment", lines.key, self.key]) as directory:
            if not (path := directory / "alignment.npz").exists():
                centers, costs = self._align_lines(lines)
                with open_atomic_file(path) as stream:
                    np.savez(stream, centers=centers, costs=costs)
            with np.load(path) as stored:
                centers, costs = stored["centers"], stored["costs"]
        centers_by_line = np.split(centers, np.cumsum(list(map(len, lines.texts)))[:-1])
        max_cost = min(MAX_ALIGNMENT_COST, np.quantile(costs, 1 - dropped_fraction, method="higher"))
        return {index: centers_by_line[index] for index in np.flatnonzero(costs <= max_cost).tolist()}


def build_sources(
    synthetic: LineSet,
    real_datasets: Sequence[RealDataset],
    real_fraction: float,
    aligner: Aligner,
    *,
    dropped_fraction: float,
    aligns_all: bool,
    seed: int,
) -> list[LineSource]:
    """Return the synthetic lines, each real dataset, and copies with drawn diacritics of the datasets that have few.

    The `dropped_fraction` of each real dataset with the highest alignment cost is skipped. With `aligns_all`, every
    source has character centers.
    """
    letters, mark_rate = count_marked_letters(synthetic.texts[:5000])
    synthetic_centers = aligner.locate_characters(synthetic, _SYNTHETIC_DROPPED_FRACTION) if aligns_all else None
    synthetic_weight = 1 - real_fraction if real_datasets else 1
    sources = [LineSource(synthetic, synthetic_weight, is_real=False, centers=synthetic_centers)]
    total_weight = sum(dataset.weight for dataset in real_datasets)
    real_count = sum(len(dataset.lines) for dataset in real_datasets)
    copy_count = int(np.clip(len(synthetic) // max(1, real_count), 1, _MAX_MARKED_COPIES))
    for dataset in real_datasets:
        lines, weight = load_real_lines(dataset.lines), real_fraction * dataset.weight / total_weight
        centers = aligner.locate_characters(lines, dropped_fraction) if len(lines) else {}
        if not centers:
            raise UserError(
                f"{dataset.lines[0].source}: this and every other line is blank or does not match its label; "
                "use images of single lines with matching labels"
            )
        counts = f"{len(centers):,} of {len(dataset.lines):,}"
        logger.info("Training on %s real lines; the others fit their labels worst.", counts)
        if count_marked_letters(lines.texts)[1] < mark_rate / 2:
            marked = load_marked_lines(lines, centers, aligner.key, letters, copy_count, seed)
            marked_centers = dict(enumerate([*centers.values()] * copy_count))
            sources.append(LineSource(marked, weight * _MARKED_FRACTION, is_real=True, centers=marked_centers))
            weight *= 1 - _MARKED_FRACTION
        sources.append(LineSource(lines, weight, is_real=True, centers=centers))
    return sources
