"""A PyTorch dataset that mixes the shards of runs with real lines, for use in your own training loop."""

import os
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset, get_worker_info

from handwriting.datasets.labeled_line import LabeledLine
from handwriting.datasets.mixing import cycle_shuffled, mix_lines, recommend_schedule
from handwriting.datasets.splits import check_no_overlap, load_split
from handwriting.datasets.synthetic import open_shards_lazily
from handwriting.image.ops import resize_to_height
from handwriting.utils.errors import UserError
from handwriting.utils.rng import create_rng
from handwriting.utils.storage import resolve_path


def _get_rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class MixedLines(IterableDataset[tuple[Any, str]]):
    """Synthetic and real lines as (RGB image, text). One iteration is a complete training run.

    Args:
        shards: The output directory or URL of a run, or a list of them. Images get the height of the first run.
        real: A dataset of real lines. Without `real_test`, about a fifth is held out, as in every command.
        total: The number of examples in the training run, divided evenly among the distributed ranks.
        real_test: A dataset of real test lines.
        shares: The synthetic fraction at the start and at the end. The default is the recommended schedule.
        transform: A function that is applied to each PIL image.
        seed: The seed for the order of the examples.
        skip_bad_rows: Whether to skip invalid rows of the real datasets instead of raising an error.

    Raises:
        UserError: If an argument or dataset is invalid.
    """

    def __init__(
        self,
        shards: str | Path | Sequence[str | Path],
        real: str | Path | None = None,
        *,
        total: int,
        real_test: str | Path | None = None,
        shares: tuple[float, float] | None = None,
        transform: Callable[[Image.Image], Any] | None = None,
        seed: int = 0,
        skip_bad_rows: bool = False,
    ) -> None:
        # Read here, because a spawned DataLoader worker is not in the process group.
        self._rank, self._world_size = _get_rank_and_world_size()
        if (total := int(total)) < self._world_size:
            raise UserError(f"total={total}: expected at least one example per rank (world size {self._world_size})")
        if shares is not None and (np.shape(shares) != (2,) or not 0 <= min(shares) <= max(shares) <= 1):
            raise UserError(f"shares={shares}: expected two fractions from 0 to 1, such as (0.9, 0.3)")
        paths = shards if isinstance(shards, Sequence) and not isinstance(shards, str) else [shards]
        if not (directories := list(map(resolve_path, paths))):
            raise UserError("shards=[]: expected the output directory of at least one run")
        self._synthetic, manifests = open_shards_lazily(directories)
        self._real: list[LabeledLine] = []
        self._test: list[LabeledLine] = []
        if real or real_test:
            train_path, test_path = (resolve_path(path) if path else None for path in (real, real_test))
            seen_digests = self._synthetic.real_images
            split = load_split(train_path, test_path, skip_bad_rows=skip_bad_rows, seen_digests=seen_digests)
            check_no_overlap(split.test, seen_digests, f"the real lines used to generate {shards}")
            self._real, self._test = split.train, split.test
        self._total, self._transform, self._seed = total, transform, seed
        self.height: int = manifests[0].recipe["height"]
        self.shares = (shares or recommend_schedule(len(self._real), total)) if self._real else (1.0, 1.0)
        real_texts = (line.text for line in (*self._real, *self._test))
        self.charset = "".join(sorted(set().union(*(manifest.characters for manifest in manifests), *real_texts)))

    def __len__(self) -> int:
        """Return the number of examples per rank. Unequal lengths would deadlock distributed training."""
        return self._total // self._world_size

    def _load_example(self, line: LabeledLine) -> tuple[Any, str]:
        image = line.load_color_image()
        if image.height != self.height:
            image = Image.fromarray(resize_to_height(np.asarray(image), self.height))
        return self._transform(image) if self._transform else image, line.text

    def __iter__(self) -> Iterator[tuple[Any, str]]:
        worker_index, worker_count = (info.id, info.num_workers) if (info := get_worker_info()) else (0, 1)
        global_worker_index = self._rank * worker_count + worker_index
        example_count = len(range(worker_index, len(self), worker_count))
        rng = create_rng(self._seed, "loader", global_worker_index)
        partition = self._synthetic.get_partition(global_worker_index, self._world_size * worker_count)
        lines = mix_lines(
            cycle_shuffled(self._real, rng), partition.iterate_epochs(rng), self.shares, example_count, rng
        )
        return map(self._load_example, islice(lines, example_count))

    def held_out(self) -> Iterator[tuple[Any, str]]:
        """Return the real test lines, which are excluded from training."""
        return map(self._load_example, self._test)


def pad_batch(examples: Sequence[tuple[Image.Image, str]]) -> tuple[torch.Tensor, torch.Tensor, list[str]]:
    """Collate `examples`, padding the images with white on the right.

    Returns:
        The images (batch, 3, height, width) in [0, 1], their unpadded widths (batch,), and their texts.
    """
    images, texts = zip(*examples, strict=True)
    widths = [image.width for image in images]
    batch = np.full((len(images), images[0].height, max(widths), 3), 255, np.uint8)
    for padded, image in zip(batch, images, strict=True):
        padded[:, : image.width] = image
    return torch.from_numpy(batch).permute(0, 3, 1, 2) / 255, torch.tensor(widths), list(texts)
