"""Composites generated lines onto a page, in the ink color of the style reference."""

from collections.abc import Sequence

import cv2
import numpy as np

from handwriting.image.normalization import extract_ink, extract_writing
from handwriting.image.ops import INK_THRESHOLD, limit_height, resize_to_height
from handwriting.types import ImageArray, InkMask

Box = tuple[int, int, int, int]  # left, top, right, bottom

_MAX_REFERENCE_HEIGHT = 128  # removing ruled lines from a larger image is slow


def stack_lines(lines: Sequence[InkMask], margin: int) -> InkMask:
    """Stack `lines` vertically, left-aligned, with `margin` blank pixels on all sides."""
    width = max(line.shape[1] for line in lines)
    return np.pad(np.concatenate([np.pad(line, ((1, 1), (0, width - line.shape[1]))) for line in lines]), margin)


def estimate_ink_color(reference: ImageArray) -> np.ndarray:
    """Return the (3,) RGB transmittance of the ink in `reference`, from 0 to 1."""
    reference = limit_height(reference, _MAX_REFERENCE_HEIGHT)
    ink_mask = extract_writing(reference)  # not extract_ink: a form's frame is often darker than the writing
    stroke_color = np.median(reference[ink_mask >= 0.9 * ink_mask.max()], axis=0)
    return np.asarray(stroke_color / np.median(reference, axis=(0, 1)).clip(1)).clip(0, 1)


def composite_ink(paper: ImageArray, ink_mask: InkMask, color: np.ndarray) -> ImageArray:
    """Multiply RGB `paper` by ink of transmittance `color`, which preserves the paper's texture and shadows."""
    return np.asarray((paper * (1 - ink_mask[..., None] / 255 * (1 - color))).round(), np.uint8)


def _erase_ink(paper: ImageArray) -> ImageArray:
    is_ink = cv2.dilate((extract_ink(paper) >= INK_THRESHOLD // 2).astype(np.uint8), np.ones((5, 5), np.uint8))
    return np.asarray(cv2.inpaint(paper, is_ink, 3, cv2.INPAINT_TELEA), np.uint8)


def composite_on_page(page: ImageArray, ink_mask: InkMask, color: np.ndarray, box: Box, *, erase: bool) -> ImageArray:
    """Return a copy of `page` with `ink_mask` fitted left-aligned into `box`. `erase` inpaints the box's ink first."""
    left, top, right, bottom = box
    result = page.copy()
    region = result[top:bottom, left:right]
    if erase:
        region[:] = _erase_ink(np.ascontiguousarray(region))
    height = int(min(bottom - top, (right - left - 1) * len(ink_mask) / ink_mask.shape[1]))
    ink_mask = resize_to_height(ink_mask, height or 1)
    start_row = (len(region) - len(ink_mask)) // 2
    target = region[start_row : start_row + len(ink_mask), : ink_mask.shape[1]]
    target[:] = composite_ink(target, ink_mask[:, : target.shape[1]], color)
    return result
