"""Line generation with a segment model: normalize the reference, join upright segments, and restore the style."""

import hashlib
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, override

import numpy as np
import torch

from handwriting.image.normalization import map_restored_columns, normalize_line, restore_line
from handwriting.image.ops import HEIGHT, INK_THRESHOLD, find_ink_span, resize
from handwriting.style.transform import fit_stretch_and_shear
from handwriting.types import InkMask, StyleReference
from handwriting.unicode import fold_variants
from models.generator_model import MAX_SEGMENT_LENGTH, SEGMENT_WIDTH, GeneratorModel, ReferenceLine
from models.inference.line_generator import JoinedLine, LineGenerator, LineState, PreparedReference
from models.inference.segmentation import SPAN_MARGIN_PIXELS, TextSegment, merge_spans
from models.inference.verification import VerificationResult, Verifier
from models.recognizer.alignment import align_output

_MAX_REFERENCE_WIDTH_PIXELS = 3072  # on the canonical canvas
_PITCH_RANGE = (11, 22)  # pixels per character; a reference outside it is scaled into it, and the line is scaled back
_REFERENCE_CACHE_SIZE = 512
_MIN_WORD_GAP_PIXELS = 10
_LETTER_GAP_PIXELS = 2
_FAINT_INK_THRESHOLD = INK_THRESHOLD // 2


class UprightLine(NamedTuple):
    """A line on the canonical canvas. `words[index]` lies between the columns `edges[index]` and `edges[index + 1]`."""

    ink_mask: InkMask
    words: list[TextSegment]
    edges: list[int]

    def restore_style(self, slant: float, stretch: float) -> JoinedLine:
        """Return the line with `slant` and `stretch` applied, cropped to its ink, and its word spans."""
        line = restore_line(self.ink_mask, slant, stretch)
        top, bottom = find_ink_span(line, axis=0, threshold=_FAINT_INK_THRESHOLD)
        left, right = find_ink_span(line, axis=1, threshold=_FAINT_INK_THRESHOLD)
        left = max(0, left - SPAN_MARGIN_PIXELS)
        extents = []
        for start, end in pairwise(self.edges):
            word = self.ink_mask[:, start : max(end, start + 1)]
            rows, columns = np.nonzero(word >= min(_FAINT_INK_THRESHOLD, int(word.max())))
            restored = map_restored_columns(rows, columns + start, slant, stretch) - left
            extents.append((float(restored.min()), float(restored.max()) + 1))
        # The crop always includes the ascender zone, so that "o" stays smaller than "O".
        top, bottom = max(0, min(top - 1, len(line) // 3)), max(bottom + 1, 2 * len(line) // 3)
        return line[top:bottom, left : right + SPAN_MARGIN_PIXELS], merge_spans(self.words, extents)


def concatenate_segments(
    segments: Sequence[TextSegment], ink_masks: Sequence[InkMask], space_columns: Sequence[Sequence[int]]
) -> UprightLine:
    """Concatenate `ink_masks`, whose spaces are at `space_columns`.

    A segment ends in the middle of a gap, so the model determines the gaps. Those too narrow for a space are widened.
    """
    images: list[InkMask] = []
    words: list[TextSegment] = []
    edges: list[int] = []
    width = trailing_margin = 0
    for segment, ink_mask, columns in zip(segments, ink_masks, space_columns, strict=True):
        left, right = find_ink_span(ink_mask, axis=1, threshold=_FAINT_INK_THRESHOLD)
        gap = max(trailing_margin + left, _MIN_WORD_GAP_PIXELS) if segment.starts_word else _LETTER_GAP_PIXELS
        images.append(np.pad(ink_mask[:, left:right], ((0, 0), (gap, 0))))
        words += [
            TextSegment(word, segment.starts_word or index > 0) for index, word in enumerate(segment.text.split())
        ]
        edges += [width, *(width + gap + min(max(column, left), right - 1) - left for column in columns)]
        width, trailing_margin = width + images[-1].shape[1], ink_mask.shape[1] - right
    return UprightLine(np.concatenate(images, axis=1), words, [*edges, width])


def _join_line(slant: float, stretch: float, line: LineState[Any], ink_masks: list[InkMask]) -> JoinedLine:
    """Restore the reference's `slant` and `stretch`, and then correct both to match its stroke directions."""
    upright = concatenate_segments(line.segments, ink_masks, [state.space_columns for state in line.states])
    extra_stretch, shear = fit_stretch_and_shear(upright.restore_style(slant, stretch)[0], line.style.ink_mask)
    return upright.restore_style(extra_stretch * slant + shear, extra_stretch * stretch)


class SegmentLineGenerator[Encoding](LineGenerator[ReferenceLine, Encoding]):
    """Generates lines with a segment model. The recognizer also transcribes and aligns each reference."""

    contrast_lut = np.interp(np.arange(256), [14, 245], [0, 255]).astype(np.uint8)

    def __init__(
        self, model: GeneratorModel[Any, ReferenceLine, Encoding], verifier: Verifier, attempts: int, steps: int | None
    ) -> None:
        super().__init__(model, verifier, attempts, steps)
        self._cache: dict[bytes, PreparedReference[Encoding]] = {}  # ordered from least to most recently used

    @torch.inference_mode()
    def _prepare_reference(self, style: StyleReference) -> PreparedReference[Encoding]:
        ink_mask, slant = normalize_line(style.ink_mask)
        ink_mask, recognizer = ink_mask[:, :_MAX_REFERENCE_WIDTH_PIXELS], self.verifier.recognizer
        output = recognizer.score_normalized([ink_mask])
        [text] = recognizer.decode_greedily(output)
        centers = align_output(recognizer, output, [ink_mask], [text])[0].centers if text else np.zeros(0)
        pitch = float(np.ptp(centers)) / (len(text) - 1) if len(text) > 3 else float(np.mean(_PITCH_RANGE))
        stretch = float(np.clip(pitch / np.clip(pitch, *_PITCH_RANGE), 0.6, 3))
        ink_mask = resize(ink_mask, ink_mask.shape[1] / stretch, HEIGHT)
        line = ReferenceLine(ink_mask, fold_variants(text)[: len(centers)], centers / stretch)
        [encoding] = self.model.encode_references([line])
        max_word_length = int(np.clip(0.9 * SEGMENT_WIDTH * stretch / pitch, 8, MAX_SEGMENT_LENGTH))
        max_run_length = min(self.model.config.longest_part, max_word_length - 2)
        return PreparedReference(encoding, max_run_length, max_word_length, partial(_join_line, slant, stretch))

    @override
    def _prepare_references(self, styles: Sequence[StyleReference]) -> list[PreparedReference[Encoding]]:
        references = []
        for style in styles:  # one at a time, so that the result does not depend on the contents of the cache
            key = hashlib.sha256(repr(style.ink_mask.shape).encode() + style.ink_mask.tobytes()).digest()
            self._cache[key] = self._cache.pop(key) if key in self._cache else self._prepare_reference(style)
            references.append(self._cache[key])
            if len(self._cache) > _REFERENCE_CACHE_SIZE:
                del self._cache[next(iter(self._cache))]
        return references

    @override
    def _verify_images(self, ink_masks: Sequence[InkMask | None], texts: Sequence[str]) -> list[VerificationResult]:
        return self.verifier.verify_segments(ink_masks, texts)
