"""Line generation with the papers' models. Their images lack word gaps, so joining adds them."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, override

import cv2
import numpy as np
import torch
from scipy.ndimage import minimum_filter1d

from handwriting.image.ops import BASELINE, HEIGHT, INK_THRESHOLD, X_HEIGHT, find_ink_span, trim_sides
from handwriting.types import InkMask, StyleReference
from handwriting.unicode import BAR, CEDILLA, DOT_BELOW, HORN, decompose, fold_variants
from models.inference.line_generator import JoinedLine, LineGenerator, LineState, PreparedReference
from models.inference.segmentation import TextSegment, merge_spans
from models.inference.verification import VerificationResult, Verifier, detect_defect

# Removes the VAE's faint background noise, and darkens faint strokes.
WORD_CONTRAST_LUT = np.interp(np.arange(256), [24, 200], [0, 255]).astype(np.uint8)
_VIEW_STRETCHES_AND_SHEARS = ((1.0, 0.0), (1.15, 0.12), (0.93, -0.1))
_MIN_MARK_AREA_PIXELS = 4
_TWO_STROKE_MARKS = '"\u0308'
_MARKS_BELOW_BASELINE = DOT_BELOW + CEDILLA + "_,;.:!?"
_CLEARANCE_ROWS = 11
_MAX_OVERHANG_PIXELS = 8
_MAX_REFERENCE_LENGTH = 160  # characters
_MAX_REFERENCE_ASPECT_RATIO = 40
_MAX_CONTINUATION_LENGTH = 16  # characters; a longer run of words is too seldom entirely correct


def _has_stray_mark(ink_mask: InkMask, label: str) -> bool:
    """Return whether there are more detached strokes than `label` has marks. CTC reads a doubled accent as one."""
    boxes = cv2.connectedComponentsWithStats((ink_mask >= INK_THRESHOLD).astype(np.uint8))[2][1:]
    boxes = boxes[boxes[:, cv2.CC_STAT_AREA] >= _MIN_MARK_AREA_PIXELS]
    tops, bottoms = boxes[:, cv2.CC_STAT_TOP], boxes[:, cv2.CC_STAT_TOP] + boxes[:, cv2.CC_STAT_HEIGHT]
    above_count, below_count = (bottoms <= BASELINE - X_HEIGHT).sum(), (tops > BASELINE).sum()
    symbols = [symbol for symbol in decompose(fold_variants(label)) if symbol not in (HORN, BAR)]
    marks = [symbol for symbol in symbols if symbol in "ij" or not symbol.isalnum()]
    max_count = sum(2 if mark in _TWO_STROKE_MARKS else 1 for mark in marks)
    return bool(above_count + below_count > max_count or below_count > sum(map(_MARKS_BELOW_BASELINE.count, symbols)))


def _warp_view(ink_mask: InkMask, stretch: float, shear: float) -> InkMask:
    height, width = ink_mask.shape
    offset = abs(shear) * height
    matrix = np.array([[stretch, shear, offset if shear < 0 else 0], [0, 1, 0]])
    return np.asarray(cv2.warpAffine(ink_mask, matrix, (math.ceil(width * stretch + offset), height)), np.uint8)


@torch.inference_mode()
def verify_words(
    verifier: Verifier, ink_masks: Sequence[InkMask | None], labels: Sequence[str], *, is_normalized: bool
) -> list[VerificationResult]:
    """Verify `ink_masks`, which are on the canonical canvas if `is_normalized`.

    The label's own probability must reach the verifier's confidence in each of three views. A shape between two letters
    can be recognized confidently once, but seldom again when it is stretched or sheared.
    """
    reasons, recognizer = list(map(detect_defect, ink_masks)), verifier.recognizer
    if verifier.confidence is None:
        return list(map(VerificationResult, reasons))
    pending = {index: image for index, image in enumerate(ink_masks) if image is not None and not reasons[index]}
    for index, ink_mask in pending.items():
        if max(ink_mask[0].max(), ink_mask[-1].max(), ink_mask[:, -1].max()) >= 2 * INK_THRESHOLD:
            reasons[index] = "clipped"
        elif is_normalized and _has_stray_mark(ink_mask, labels[index]):
            reasons[index] = "stray mark"
    for view in _VIEW_STRETCHES_AND_SHEARS:
        if pending := {index: ink_mask for index, ink_mask in pending.items() if not reasons[index]}:
            inputs = [recognizer.preprocess(255 - _warp_view(ink_mask, *view)) for ink_mask in pending.values()]
            log_probabilities, frame_counts = recognizer.score(inputs)
            probabilities = log_probabilities.exp().transpose(0, 1).cpu().numpy()
            for index, frames, frame_count in zip(pending, probabilities, frame_counts, strict=True):
                reasons[index] = verifier.find_mismatch(frames[:frame_count], labels[index], verifier.confidence)
    return list(map(VerificationResult, reasons))


def _compute_overhang(left: InkMask, right: InkMask) -> int:
    """Return by how many pixels two fragments of a word can overlap, where an accent or loop would keep them apart."""
    is_ink = left[:, ::-1] >= INK_THRESHOLD, right >= INK_THRESHOLD
    margins = [
        np.where(side.any(axis=1), side.argmax(axis=1), side.shape[1]) for side in is_ink
    ]  # blank pixels per row
    clearance = minimum_filter1d(margins[0], _CLEARANCE_ROWS) + margins[1]
    body_gap = sum(int(margin[BASELINE - X_HEIGHT : BASELINE].min()) for margin in margins)
    return max(0, min(int(clearance.min()) - 3, body_gap - 3, _MAX_OVERHANG_PIXELS, left.shape[1], right.shape[1]))


def concatenate_words(
    line: LineState[Any], ink_masks: Sequence[InkMask], word_gap: float, letter_gap: float, *, is_normalized: bool
) -> tuple[InkMask, list[tuple[np.ndarray, np.ndarray]]]:
    """Return `ink_masks` side by side, with gaps given in x-heights, and the rows and columns of each one's ink."""
    x_height = X_HEIGHT if is_normalized else HEIGHT / 2  # the upper bound
    ink_masks = [trim_sides(ink_mask, margin=1) for ink_mask in ink_masks]
    image, starts = ink_masks[0], [0]
    for segment, ink_mask in zip(line.segments[1:], ink_masks[1:], strict=True):
        if segment.starts_word:
            gap = round(x_height * word_gap * line.rng.uniform(0.85, 1.25))
        else:
            overhang = _compute_overhang(image, ink_mask) if is_normalized else 0
            gap = round(x_height * letter_gap) + (1 if segment.text[0].isalnum() else 3) - overhang
        starts.append(start := image.shape[1] + gap)
        image = np.pad(image, ((0, 0), (0, max(0, gap + ink_mask.shape[1]))))
        image[:, start : start + ink_mask.shape[1]] = np.maximum(image[:, start : start + ink_mask.shape[1]], ink_mask)
    pixels = [np.nonzero(ink_mask >= min(INK_THRESHOLD, int(ink_mask.max()))) for ink_mask in ink_masks]
    return image, [(rows, columns + start) for (rows, columns), start in zip(pixels, starts, strict=True)]


def crop_line(image: InkMask, segments: Sequence[TextSegment], ink_columns: Sequence[np.ndarray]) -> JoinedLine:
    """Crop `image` vertically, and locate its words. Each segment's `ink_columns` may have a common offset."""
    top, bottom = find_ink_span(image, axis=0, threshold=1)
    # The crop always includes the ascender zone, so that "o" stays smaller than "O".
    image = image[min(top, BASELINE - 2 * X_HEIGHT) : max(bottom, BASELINE + 4)]
    extents = [(float(columns.min()), float(columns.max()) + 1) for columns in ink_columns]
    offset = find_ink_span(image, axis=1)[0] - min(left for left, _ in extents)
    return image, merge_spans(segments, [(left + offset, right + offset) for left, right in extents])


class PaperLineGenerator[Encoding](LineGenerator[StyleReference, Encoding]):
    """Generates lines word by word, with the paper's CONSTANT."""

    contrast_lut = WORD_CONTRAST_LUT
    is_normalized: ClassVar[bool] = True  # whether the model's images are on the canonical canvas

    def _get_max_lengths(self) -> tuple[int, int]:
        """Return the `max_run_length` and `max_word_length` of `split_line`."""
        return 0, self.model.config.longest_part

    @override
    def _prepare_references(self, styles: Sequence[StyleReference]) -> list[PreparedReference[Encoding]]:
        encodings = self.model.encode_references(styles)
        return [PreparedReference(encoding, *self._get_max_lengths(), self._join_line) for encoding in encodings]

    @override
    def _verify_images(self, ink_masks: Sequence[InkMask | None], texts: Sequence[str]) -> list[VerificationResult]:
        return verify_words(self.verifier, ink_masks, texts, is_normalized=self.is_normalized)

    def _join_line(self, line: LineState[Encoding], ink_masks: list[InkMask]) -> JoinedLine:
        word_gap = line.rng.uniform(0.7, 1.2)
        image, pixels = concatenate_words(line, ink_masks, word_gap, letter_gap=0, is_normalized=self.is_normalized)
        return crop_line(image, line.segments, [columns for _, columns in pixels])


class ContinuationLineGenerator[Encoding](PaperLineGenerator[Encoding]):
    """Generates lines with the paper's Emuru, which continues a labeled reference at that reference's scale."""

    model_batch_sizes: ClassVar = {"cpu": 16, "cuda": 48}  # every row includes a whole reference line
    is_normalized = False

    @override
    def supports_reference(self, style: StyleReference) -> bool:
        height, width = style.ink_mask.shape
        is_short = len(style.text) <= _MAX_REFERENCE_LENGTH and width <= _MAX_REFERENCE_ASPECT_RATIO * height
        return bool(style.text) and is_short and set(style.text) <= {" ", *self.model.config.alphabet}

    @override
    def _get_max_lengths(self) -> tuple[int, int]:
        return _MAX_CONTINUATION_LENGTH, _MAX_CONTINUATION_LENGTH

    @override
    def _get_sequence_length(self, line: LineState[Encoding], segment: TextSegment) -> int:
        return len(line.style.text) + len(segment.text)
