"""Sets of normalized lines and their disk cache. Worker processes import this module, so it does not import torch."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import batched
from pathlib import Path
from typing import Self

import cv2
import numpy as np
from tqdm import tqdm

from handwriting.datasets.labeled_line import LabeledLine
from handwriting.image.normalization import normalize_image
from handwriting.image.ops import HEIGHT, has_writing
from handwriting.types import InkMask
from handwriting.unicode import fold_variants
from handwriting.utils.cache import open_cache_entry
from handwriting.utils.cli import count_usable_cores
from handwriting.utils.storage import compute_json_digest, open_atomic_file

CHUNK_LINE_COUNT = 250
_CACHE_VERSION = 3  # increase it when the normalization or a renderer changes its output


@dataclass(frozen=True)
class LineSet:
    """Lines concatenated along their width. A writer's lines are adjacent, and `key` identifies the contents."""

    columns: np.ndarray  # (total width, 64) uint8
    widths: np.ndarray  # (lines,)
    texts: list[str]
    writers: list[str]
    key: str = ""

    @classmethod
    def from_lines(cls, lines: Sequence[tuple[InkMask, str, str]]) -> Self:
        """Pack `lines`, which are triples of normalized ink, text and writer."""
        columns = np.concatenate([np.zeros((0, HEIGHT), np.uint8), *(ink_mask.T for ink_mask, _, _ in lines)])
        widths = np.array([ink_mask.shape[1] for ink_mask, _, _ in lines], np.int64)
        return cls(np.ascontiguousarray(columns), widths, [line[1] for line in lines], [line[2] for line in lines])

    def __len__(self) -> int:
        return len(self.texts)

    @cached_property
    def offsets(self) -> np.ndarray:
        """The index in `columns` at which each line starts."""
        return np.asarray(self.widths.cumsum() - self.widths)

    def get_ink_mask(self, index: int) -> InkMask:
        """Return a view of the line at `index`."""
        return self.columns[self.offsets[index] : self.offsets[index] + self.widths[index]].T


def _write_chunk[Chunk](render: Callable[[Chunk], LineSet], chunk: Chunk, path: Path) -> None:
    cv2.setNumThreads(1)
    lines = render(chunk)
    with open_atomic_file(path) as stream:
        np.savez(stream, columns=lines.columns, widths=lines.widths, texts=lines.texts, writers=lines.writers)


def _read_chunks(paths: Iterable[Path], key: str) -> LineSet:
    arrays: dict[str, list[np.ndarray]] = {"columns": [], "widths": [], "texts": [], "writers": []}
    for path in paths:
        with np.load(path) as stored:
            for name, chunks in arrays.items():
                chunks.append(stored[name])
    texts, writers = ([text for chunk in arrays[name] for text in chunk.tolist()] for name in ("texts", "writers"))
    return LineSet(np.concatenate(arrays["columns"]), np.concatenate(arrays["widths"]), texts, writers, key)


def load_or_render[Chunk](
    description: str, inputs: object, render: Callable[[Chunk], LineSet], chunks: Sequence[Chunk]
) -> LineSet:
    """Return the lines of all `chunks`. Chunks that are not cached are rendered on all cores.

    `inputs` is a JSON value that determines the lines. `render` and `chunks` must be picklable.
    """
    key = compute_json_digest(["training lines", _CACHE_VERSION, inputs])
    with open_cache_entry(key) as directory:
        paths = [directory / f"{index}.npz" for index in range(len(chunks))]
        missing_indices = [index for index, path in enumerate(paths) if not path.exists()]
        arguments = [chunks[index] for index in missing_indices], [paths[index] for index in missing_indices]
        with ProcessPoolExecutor(count_usable_cores()) as pool:
            results = (pool.map if len(missing_indices) > 2 else map)(partial(_write_chunk, render), *arguments)
            for _ in tqdm(results, description, len(missing_indices), unit="chunk", mininterval=5, delay=5):
                pass
        return _read_chunks(paths, key)


def _normalize_chunk(lines: Sequence[LabeledLine]) -> LineSet:
    rows = [
        (normalize_image(line.load_image()).ink_mask, fold_variants(line.text), line.writer or line.digest)
        for line in lines
    ]
    return LineSet.from_lines([row for row in rows if has_writing(row[0])])


def load_real_lines(lines: Sequence[LabeledLine]) -> LineSet:
    """Return the non-blank `lines`, normalized and grouped by writer. A line without a writer id is its own group."""
    lines = sorted(lines, key=lambda line: line.writer)
    inputs = [(line.digest, line.text, line.writer) for line in lines]
    chunks = list(batched(lines, CHUNK_LINE_COUNT, strict=False))
    return load_or_render("Normalizing lines", inputs, _normalize_chunk, chunks)
