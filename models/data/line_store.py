"""Holds training lines on the device, and samples distorted batches from them for the recognizer and the VAE."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from handwriting.image.ops import HEIGHT
from models.data.distortions import (
    STROKE_DISTORTION_RANGES,
    WARP_CELL_PIXELS,
    adjust_strokes,
    get_row_offsets,
    resample_ink,
    sample_parameters,
    sample_smooth_noise,
)
from models.data.sources import LineSource
from models.device import compile_in_training
from models.recognizer.convolutional import GAP_WIDTH, PackedLines, round_up_to_frames

_STRIP_WIDTH_PER_LINE = 768  # pixels; the strip of a batch has a fixed width, so that compiled kernels are reused
_MAX_LINE_WIDTH = 1500  # wider lines are compressed
_MIN_WIDTH_PER_CHARACTER = 10
_WINDOW_WIDTH = 192
_WINDOW_DISTORTION_RANGES = [(-0.2, 0.3), (-0.15, 0.15), (-3, 3), *STROKE_DISTORTION_RANGES]
_LINE_DISTORTION_RANGES = {
    "shear": (-0.28, 0.28),
    "log_zoom": (-0.2, 0.25),
    "shift": (-3.0, 3.0),
    "elasticity": (0.0, 2.0),
    "drift": (0.0, 3.5),
    "blur": (-0.6, 1.0),
    "log_gamma": (-0.45, 0.5),
    "log_gain": (-0.3, 0.7),
    # A negative strength disables an effect, so the lower bounds below set the probabilities.
    "fading": (-0.3, 0.45),
    "rule": (-5.0, 0.8),
    "rule_row": (-30.0, 28.0),
    "neighbors": (-6.0, 1.0),
    "noise": (-0.08, 0.08),
}


def sample_weighted_indices(cumulative_weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample `count` indices with replacement."""
    return np.asarray(np.searchsorted(cumulative_weights, rng.random(count) * cumulative_weights[-1], "right"))


class LineStore:
    """The lines of several sources in one tensor. Line indices are consecutive across the sources."""

    def __init__(self, sources: Sequence[LineSource], device: torch.device) -> None:
        self.device = device
        self.texts = [text for source in sources for text in source.lines.texts]
        self.widths = np.concatenate([source.lines.widths for source in sources])
        self.offsets = self.widths.cumsum() - self.widths
        self.columns = torch.empty(int(self.widths.sum()), HEIGHT, dtype=torch.uint8, device=device)
        weights = []
        column_counts = [len(source.lines.columns) for source in sources]
        for source, columns in zip(sources, torch.split(self.columns, column_counts), strict=True):
            columns.copy_(torch.from_numpy(source.lines.columns))
            is_usable = np.isin(np.arange(len(source.lines)), list(source.centers or range(len(source.lines))))
            weights.append(np.where(is_usable, source.weight / is_usable.sum(), 0))
        self._cumulative_weights = np.concatenate(weights).cumsum()

    def upload_array(self, array: np.ndarray) -> Tensor:
        """Copy `array` to the device without waiting for the kernels that are queued there."""
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def gather_columns(self, indices: Tensor, is_inside: Tensor) -> Tensor:
        """Return the columns at `indices` (batch, width) as ink (batch, 1, 64, width), blank where not `is_inside`."""
        columns = torch.where(is_inside[..., None], self.columns[indices.clamp(0, len(self.columns) - 1)], 0)
        return columns.mT[:, None].contiguous() / 255

    def sample_windows(self, count: int, rng: np.random.Generator) -> Tensor:
        """Return `count` distorted windows (count, 1, 64, 192) from random positions in the lines."""
        device = self.device
        lines = sample_weighted_indices(self._cumulative_weights, count, rng)
        starts = self.offsets[lines] + (rng.random(count) * (self.widths[lines] - _WINDOW_WIDTH / 2)).astype(np.int64)
        indices = self.upload_array(starts)[:, None] + torch.arange(2 * _WINDOW_WIDTH, device=device)
        parameters = sample_parameters(count, _WINDOW_DISTORTION_RANGES, device).T[..., None, None]
        log_step, log_zoom, shift, *stroke_parameters = parameters
        x = (torch.arange(_WINDOW_WIDTH, device=device) + 0.5) * log_step.exp()
        y = get_row_offsets(device) * log_zoom.exp() + shift
        source = self.gather_columns(indices, indices >= 0)
        ink_mask = resample_ink(source, x.expand(-1, HEIGHT, -1), y.expand(-1, -1, _WINDOW_WIDTH))
        return adjust_strokes(ink_mask, *(values[:, None] for values in stroke_parameters))

    def _concatenate_lines(self, lines: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """Return the lines at these indices as one strip (1, 1, 64, width) with gaps, and their first columns in it."""
        widths = self.widths[lines]
        ends = (widths + 2 * GAP_WIDTH).cumsum()
        starts = ends - widths - GAP_WIDTH
        table = self.upload_array(np.stack([ends, starts, widths, self.offsets[lines]]))
        positions = torch.arange(int(ends[-1]), device=self.device)
        _, start, width, offset = table[:, torch.searchsorted(table[0], positions, right=True)]
        positions = positions - start
        is_inside = (positions >= 0) & (positions < width)
        return self.gather_columns((offset + positions)[None], is_inside[None]), starts

    def sample_strip(self, line_count: int, rng: np.random.Generator) -> PackedLines:
        """Return about `line_count` distorted lines, packed into a strip whose width depends only on `line_count`."""
        device = self.device
        strip_width = max(line_count * _STRIP_WIDTH_PER_LINE, 2 * _STRIP_WIDTH_PER_LINE + GAP_WIDTH)
        lines = sample_weighted_indices(self._cumulative_weights, 4 * line_count, rng)  # more than fit
        source_widths = self.widths[lines]
        min_widths = np.array([_MIN_WIDTH_PER_CHARACTER * len(self.texts[line]) for line in lines])
        ink_widths = np.maximum(source_widths * np.exp(rng.uniform(-0.35, 0.25, len(lines))), min_widths)
        ink_widths = ink_widths.clip(max=_MAX_LINE_WIDTH)
        margins = rng.uniform(0, 12, (2, len(lines)))
        widths = round_up_to_frames(ink_widths + margins.sum(axis=0))
        ends = (widths + GAP_WIDTH).cumsum()
        count = int(np.searchsorted(ends, strip_width, "right"))
        starts = ends - widths - GAP_WIDTH

        # The lines are gathered before resampling, because float32 coordinates cannot address the whole store.
        source, source_starts = self._concatenate_lines(lines[:count])
        x = torch.arange(strip_width, device=device)
        line_by_column = torch.searchsorted(self.upload_array(ends[:count]), x, right=True).clamp(max=count - 1)
        geometry = np.stack([(starts + margins[0])[:count], (source_widths / ink_widths)[:count], source_starts])
        left, step, source_left = self.upload_array(geometry.astype(np.float32))[:, line_by_column]
        values = sample_parameters(count, list(_LINE_DISTORTION_RANGES.values()), device)[line_by_column].T.contiguous()
        parameters = dict(zip(_LINE_DISTORTION_RANGES, values, strict=True))  # each (strip width,)
        y = get_row_offsets(device)
        field = sample_smooth_noise((1, 2, HEIGHT, strip_width), WARP_CELL_PIXELS, device) * parameters["elasticity"]
        drift = sample_smooth_noise((1, 1, 1, strip_width), 80, device)[0] * parameters["drift"]
        source_x = source_left + (x + 0.5 - left + field[:, 0] + y * parameters["shear"]) * step
        source_y = (y + field[:, 1] + drift + parameters["shift"]) * parameters["log_zoom"].exp()
        ink_mask = resample_ink(source, source_x, source_y)
        ink_mask = adjust_strokes(ink_mask, parameters["blur"], parameters["log_gamma"], parameters["log_gain"])
        fading = sample_smooth_noise((1, 1, HEIGHT, strip_width), 6, device)
        ink_mask = _add_scan_artifacts(ink_mask, y + drift, fading, torch.randn_like(ink_mask), parameters)
        return PackedLines(ink_mask, starts[:count], widths[:count], [self.texts[line] for line in lines[:count]])


@compile_in_training
def _add_scan_artifacts(
    ink_mask: Tensor, y: Tensor, fading: Tensor, noise: Tensor, parameters: dict[str, Tensor]
) -> Tensor:
    """Add the artifacts that survive normalization: faded strokes, parts of rules and adjacent lines, and noise."""
    strengths = {name: values.clamp(min=0) for name, values in parameters.items()}
    ink_mask = ink_mask * (1 - fading.abs() * strengths["fading"]).clamp(min=0.15)
    rules = (1.2 - (y - parameters["rule_row"]).abs()).clamp(0, 1) * strengths["rule"] * (1 + fading).clamp(0, 1)
    line_above = functional.pad(ink_mask[:, :, 48:], (0, 0, 0, 48)).roll(333, 3)
    line_below = functional.pad(ink_mask[:, :, :16], (0, 0, 48, 0)).roll(-777, 3)
    neighbors = torch.where(strengths["neighbors"] > 0, line_above + line_below, 0)
    return (torch.maximum(ink_mask, torch.maximum(rules, neighbors)) + noise * strengths["noise"]).clamp(0, 1)
