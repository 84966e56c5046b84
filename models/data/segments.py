"""Training examples for the generators: a segment of whole words, and a disjoint reference by the same writer."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from handwriting.image.ops import HEIGHT
from handwriting.utils.errors import UserError
from models.data.distortions import (
    STROKE_DISTORTION_RANGES,
    adjust_strokes,
    get_row_offsets,
    resample_ink,
    sample_parameters,
    sample_smooth_noise,
)
from models.data.line_store import LineStore, sample_weighted_indices
from models.data.sources import LineSource
from models.generator_model import MAX_SEGMENT_LENGTH, SEGMENT_WIDTH, SegmentBatch, encode_characters
from models.vae.model import COLUMN_PIXELS
from models.writer_encoder import FRAME_WIDTH

_REFERENCE_WIDTH = 768
_SOURCE_REFERENCE_WIDTH = 1024  # before the distortion
_MAX_SOURCE_WIDTH = 368  # of a segment; one wider than SEGMENT_WIDTH is compressed, with its reference
_MIN_REFERENCE_WIDTH = 96
_SHORT_REFERENCE_FRACTION = 0.15
_MAX_WORD_COUNT = 6
_MAX_CUT_INK = 200  # summed coverage of the column at which two words are separated
_WRITER_DISTORTION_RANGES = {
    "log_scale": (-0.3, 0.22),
    "shear": (-0.08, 0.08),
    "zoom": (-0.09, 0.09),
    "shift": (-1.5, 1.5),
    "ascent": (-0.15, 0.15),
    "bend": (-0.1, 0.1),
    "descent": (-0.12, 0.12),
}


class _SegmentTable(NamedTuple):
    """One row per segment. Columns and characters are indexed across all sources."""

    left: np.ndarray
    right: np.ndarray
    first_character: np.ndarray
    length: np.ndarray
    writer_left: np.ndarray  # the columns of all lines by its writer
    writer_right: np.ndarray
    is_real: np.ndarray


def _list_segments(
    source: LineSource, column_ink: np.ndarray, first_column: int, first_character: int
) -> _SegmentTable:
    """Return each run of words in `source` that fits a segment and is separated from its neighbors by blank columns."""
    lines, centers = source.lines, source.centers or {}
    is_new_writer = np.array([True, *(first != second for first, second in pairwise(lines.writers))])
    writer_edges, writers = np.append(lines.offsets[is_new_writer], len(lines.columns)), is_new_writer.cumsum() - 1
    text_offsets = np.cumsum([0, *map(len, lines.texts)])
    boundaries = []  # a row per word boundary: column, the index of the next character, and line
    for index, line_centers in centers.items():
        text, offset = lines.texts[index], int(lines.offsets[index])
        spaces = [position for position, character in enumerate(text) if character == " "]
        rows = np.empty((len(spaces) + 2, 3), np.int64)
        rows[:, 0] = [offset, *(offset + line_centers[spaces]).tolist(), offset + lines.widths[index] - 1]
        rows[:, 1] = text_offsets[index] + 1 + np.array([-1, *spaces, len(text)])
        rows[:, 2] = index
        boundaries.append(rows)
    table = np.concatenate(boundaries)
    table = table[column_ink[first_column + table[:, 0]] <= _MAX_CUT_INK]
    starts = np.concatenate([table[:-count] for count in range(1, _MAX_WORD_COUNT + 1)])
    ends = np.concatenate([table[count:] for count in range(1, _MAX_WORD_COUNT + 1)])
    (left, first, line), (right, next_character, last_line) = starts.T, ends.T
    length = next_character - 1 - first
    writer_left, writer_right = writer_edges[writers[line]], writer_edges[writers[line] + 1]
    is_valid = (line == last_line) & (length <= MAX_SEGMENT_LENGTH) & (right - left <= _MAX_SOURCE_WIDTH)
    is_valid &= (right - left >= 4 + 5 * length) & (writer_right - writer_left - (right - left) >= _MIN_REFERENCE_WIDTH)
    columns = first_column + np.stack([left, right, writer_left, writer_right])
    left, right, writer_left, writer_right = columns[:, is_valid]
    first, length = first_character + first[is_valid], length[is_valid]
    return _SegmentTable(left, right, first, length, writer_left, writer_right, np.full(len(left), source.is_real))


class SegmentSampler:
    """Samples `SegmentBatch`es from aligned `sources`, whose characters must all be in `alphabet`."""

    def __init__(self, sources: Sequence[LineSource], alphabet: str, device: torch.device) -> None:
        self._store = store = LineStore(sources, device)
        chunks = torch.split(store.columns, 2**20)  # limits the memory of the int32 conversion
        column_ink = torch.cat([chunk.sum(dim=1, dtype=torch.int32) for chunk in chunks]).cpu().numpy()
        characters = encode_characters("".join(store.texts), alphabet)
        centers, text_offsets = np.full(len(characters), -1), np.cumsum([0, *map(len, store.texts)])
        tables, weights, first_line = [], [], 0
        for source in sources:
            for index, line_centers in (source.centers or {}).items():
                line = first_line + index
                centers[text_offsets[line] : text_offsets[line + 1]] = store.offsets[line] + line_centers
            tables.append(_list_segments(source, column_ink, store.offsets[first_line], text_offsets[first_line]))
            widths = (tables[-1].right - tables[-1].left) ** 1.5  # wider segments waste less padding
            weights.append(widths * source.weight / max(1, widths.sum()))
            first_line += len(source.lines)
        if any(source.is_real for source in sources) and not any(table.is_real.any() for table in tables):
            raise UserError(
                "--data: no writer has a word and 96 px of other writing for a reference; "
                "use longer lines, or add a writer column"
            )
        self._segments = np.concatenate([np.stack(table, axis=1) for table in tables])
        self._cumulative_weights = np.concatenate(weights).cumsum()
        column_characters = np.zeros(len(store.columns), np.int16)  # each character's id, at its center
        column_characters[centers[centers >= 0]] = characters[centers >= 0]
        self._column_characters = store.upload_array(column_characters)
        self._characters = store.upload_array(characters)
        self._centers = store.upload_array(centers)

    def _select_reference_columns(
        self, left: Tensor, right: Tensor, writer_left: Tensor, writer_right: Tensor
    ) -> Tensor:
        """Return (batch, 1024) indices of the writer's columns around, and without, those from `left` to `right`."""
        available_width = writer_right - writer_left - (right - left)
        short_quantile, length, position = torch.rand(3, len(left), 1, device=left.device)
        period = torch.where(short_quantile < _SHORT_REFERENCE_FRACTION, 128 + 512 * length, _SOURCE_REFERENCE_WIDTH)
        period = period.long().minimum(available_width)  # a short reference is repeated
        start = (left - writer_left - (position * period).long()).clamp(min=0).minimum(available_width - period)
        indices = writer_left + start + torch.arange(_SOURCE_REFERENCE_WIDTH, device=left.device) % period
        return torch.where(indices >= left, indices + right - left, indices)

    @torch.no_grad()
    def sample_batch(self, count: int, rng: np.random.Generator) -> SegmentBatch:
        """Return `count` examples. A segment and its reference share one distortion, which simulates a new writer."""
        device = self._store.device
        rows = sample_weighted_indices(self._cumulative_weights, count, rng)
        table = self._store.upload_array(self._segments[rows])
        left, right, first_character, length, writer_left, writer_right, is_real = table.T[..., None]  # each (count, 1)
        ranges = list(_WRITER_DISTORTION_RANGES.values())
        log_scale, *warp_parameters = sample_parameters(count, ranges, device).T[..., None]
        stroke_parameters, view_stroke_parameters = (
            sample_parameters(count, STROKE_DISTORTION_RANGES, device).T[..., None, None, None] for _ in range(2)
        )
        # Pen and font strokes are smoother than real ones.
        max_elasticity = 1.1 - torch.where(is_real[..., None, None] > 0, 0.4, 0)
        elasticity = torch.rand(count, 1, 1, 1, device=device) * max_elasticity

        def warp_ink(ink_mask: Tensor, width: int, scale: Tensor) -> Tensor:
            shear, zoom, shift, ascent, bend, descent = (values[..., None] for values in warp_parameters)
            y = get_row_offsets(device)
            field = sample_smooth_noise((count, 2, HEIGHT, width), 16, device) * elasticity
            x = torch.arange(width, device=device) + 0.5 + y * (shear + bend * (y / 32).abs())
            y = (y + shift) * (1 + zoom + torch.where(y < 0, ascent, descent) * (y / 32).abs())
            return resample_ink(ink_mask, (x + field[:, 0]) / scale[..., None], y + field[:, 1])

        # A segment is stretched to a whole number of latent columns, so that segments can be joined.
        scale = log_scale.exp().minimum(SEGMENT_WIDTH / (right - left))
        column_counts = ((right - left) * scale / COLUMN_PIXELS).round().clamp(min=2).long()
        target_scale = column_counts * COLUMN_PIXELS / (right - left)
        indices = left + torch.arange(_MAX_SOURCE_WIDTH, device=device)
        targets = warp_ink(self._store.gather_columns(indices, indices < right), SEGMENT_WIDTH, target_scale)
        tiled_columns = torch.arange(SEGMENT_WIDTH, device=device) % (column_counts * COLUMN_PIXELS)

        indices = self._select_reference_columns(left, right, writer_left, writer_right)
        references = warp_ink(self._store.gather_columns(indices, indices >= 0), _REFERENCE_WIDTH, scale)
        frame_count = _REFERENCE_WIDTH // FRAME_WIDTH
        frames = (torch.arange(_SOURCE_REFERENCE_WIDTH, device=device) * scale / FRAME_WIDTH).long()
        frames = frames.clamp(max=frame_count)
        frame_characters = frames.new_zeros(count, frame_count + 1)
        frame_characters.scatter_reduce_(1, frames, self._column_characters[indices].long(), "amax")

        positions = torch.arange(MAX_SEGMENT_LENGTH, device=device)
        indices = first_character + positions.minimum(length - 1)
        return SegmentBatch(
            targets=adjust_strokes(targets, *stroke_parameters),
            target_views=adjust_strokes(
                targets.take_along_dim(tiled_columns[:, None, None], dim=3), *view_stroke_parameters
            ),
            column_counts=column_counts[:, 0],
            characters=torch.where(positions < length, self._characters[indices].long(), 0),
            centers=(self._centers[indices] + 0.5 - left) * target_scale / COLUMN_PIXELS,
            references=adjust_strokes(references, *stroke_parameters),
            reference_characters=frame_characters[:, :-1],
            writers=writer_left[:, 0],
        )
