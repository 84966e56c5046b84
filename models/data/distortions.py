"""Random distortions of ink: for tensors (batch, 1, 64, width) in [0, 1] on the device, and for single ink masks."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from handwriting.image.normalization import MIDDLE_ROW
from handwriting.image.ops import HEIGHT
from handwriting.types import InkMask
from models.device import compile_in_training

STROKE_DISTORTION_RANGES = [(-0.8, 0.3), (-0.25, 0.4), (-0.05, 0.6)]  # blur, log_gamma and log_gain of adjust_strokes
WARP_CELL_PIXELS = 14  # the distance between the knots of an elastic warp


def sample_parameters(count: int, ranges: Sequence[tuple[float, float]], device: torch.device) -> Tensor:
    """Return (count, len(ranges)) values, with each column uniform in its range."""
    low, high = torch.tensor(ranges, dtype=torch.float32).to(device, non_blocking=True).T
    return torch.lerp(low, high, torch.rand(count, len(ranges), device=device))


def sample_smooth_noise(shape: tuple[int, int, int, int], cell_size: int, device: torch.device) -> Tensor:
    """Return Gaussian noise of `shape` that is interpolated between knots `cell_size` pixels apart."""
    count, channels, height, width = shape
    knots = torch.randn(count, channels, height // cell_size + 2, width // cell_size + 2, device=device)
    return functional.interpolate(knots, (height, width), mode="bilinear", align_corners=True)


def get_row_offsets(device: torch.device) -> Tensor:
    """Return each row's distance below the middle row, (64, 1)."""
    return torch.arange(HEIGHT, device=device)[:, None].float() - MIDDLE_ROW


def resample_ink(ink_mask: Tensor, x: Tensor, row_offsets: Tensor) -> Tensor:
    """Sample `ink_mask` at columns `x` (pixel centers are at .5) and `row_offsets`, both (batch, 64, new width)."""
    grid = torch.stack([x * (2 / ink_mask.shape[-1]) - 1, (row_offsets + MIDDLE_ROW + 0.5) * (2 / HEIGHT) - 1], dim=-1)
    return functional.grid_sample(ink_mask, grid, align_corners=False)


@compile_in_training
def adjust_strokes(ink_mask: Tensor, blur: Tensor, log_gamma: Tensor, log_gain: Tensor) -> Tensor:
    """Change the sharpness, width and darkness of strokes. A negative `blur` sharpens. Arguments broadcast."""
    blurred = torch.lerp(ink_mask, functional.avg_pool2d(ink_mask, 3, 1, 1), blur).clamp(min=1e-4)
    return (blurred ** log_gamma.exp() * log_gain.exp() - 0.02).clamp(0, 1)


def sample_warp_field(height: int, width: int, strength: float, rng: np.random.Generator) -> list[np.ndarray]:
    """Return smooth horizontal and vertical displacements, each (height, width), of about `strength` pixels."""
    shape = 2, 2 + height // WARP_CELL_PIXELS, 2 + width // WARP_CELL_PIXELS
    knots = rng.standard_normal(shape, np.float32) * strength
    return [cv2.resize(field, (width, height), interpolation=cv2.INTER_CUBIC) for field in knots]


def _jitter_intensity(ink_mask: np.ndarray, min_gain: float, rng: np.random.Generator) -> InkMask:
    intensities = 255 * rng.uniform(min_gain, 1.15) * np.linspace(0, 1, 256) ** np.exp(rng.uniform(-0.35, 0.45))
    return np.asarray(cv2.LUT(ink_mask, np.clip(intensities, 0, 255).astype(np.uint8)), np.uint8)


def jitter_ink(ink_mask: InkMask, rng: np.random.Generator, max_shear: float = 0.25) -> InkMask:
    """Randomly scale, shear and warp `ink_mask`, and vary its baseline, stroke width and intensity."""
    height, source_width = ink_mask.shape
    stretch, shear, zoom = rng.uniform(0.82, 1.15), rng.uniform(-max_shear, max_shear), rng.uniform(0.82, 1.06)
    width = round(source_width * stretch) + 12
    x, y = np.arange(width, dtype=np.float32), np.arange(height, dtype=np.float32)[:, None] - height / 2
    warp_x, warp_y = sample_warp_field(height, width, rng.uniform(0.2, 1.3), rng)
    drift = np.interp(x, np.linspace(0, width, 4), rng.uniform(-1, 1, 4) * (1.1 - zoom) * height / 4).astype(np.float32)
    source_x, source_y = (x - 6) / stretch + shear * y + warp_x, y / zoom + height / 2 + drift + 0.8 * warp_y
    warped = cv2.remap(ink_mask, source_x, source_y, cv2.INTER_LINEAR)
    if rng.random() < 0.15:
        warped = cv2.addWeighted(warped, 0.4, cv2.dilate(warped, np.ones((2, 2), np.uint8)), 0.6, 0)
    return _jitter_intensity(warped, 0.7, rng)


def distort_line(ink_mask: InkMask, strength: float, rng: np.random.Generator) -> InkMask:
    """Augment a line for the evaluation's recognizers.

    A `strength` above 1 also erases small patches. That teaches a model to use context, so it does not suit a verifier.
    """
    height, source_width = ink_mask.shape
    stretch, zoom = np.exp(strength * rng.uniform(-1, 1, 2) * (0.15, 0.1)).tolist()
    shear, shift = (strength * rng.uniform(-1, 1, 2) * (0.2, 1.5)).tolist()
    width = round(source_width * stretch) + 4
    x, y = np.arange(width, dtype=np.float32), np.arange(height, dtype=np.float32)[:, None] - height / 2
    warp_x, warp_y = sample_warp_field(height, width, strength * rng.uniform(0, 0.9), rng)
    source_x, source_y = (x - 2) / stretch + shear * y + warp_x, y / zoom + height / 2 + shift + warp_y
    ink_mask = _jitter_intensity(cv2.remap(ink_mask, source_x, source_y, cv2.INTER_LINEAR), 0.8, rng)
    for _ in range(rng.integers(1 + width // 30) if strength > 1 else 0):
        left, top = rng.integers(width), rng.integers(-10, height - 8)
        ink_mask[max(0, top) : top + rng.integers(10, 28), left : left + rng.integers(4, 12)] = 0
    return ink_mask
