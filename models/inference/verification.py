"""Decides whether a generated image shows its label, by comparing the label with a recognizer's other hypotheses."""

import re
from collections import defaultdict
from collections.abc import Sequence
from heapq import nlargest
from typing import NamedTuple

import numpy as np
import torch

from handwriting.image.normalization import MARGIN
from handwriting.image.ops import INK_THRESHOLD
from handwriting.types import InkMask
from handwriting.unicode import compose, decompose, fold_variants, strip_marks
from models.recognizer.alignment import align_output
from models.recognizer.ctc import BLANK_ID, CtcRecognizer

_BEAM_WIDTH = 8
_MIN_SYMBOL_PROBABILITY = 2e-3
_MIN_LABEL_PROBABILITY = 0.2  # many weak alternatives also indicate an illegible image
_HOMOGLYPHS = str.maketrans("–0I", "-Ol")  # in handwriting, only context distinguishes these
_SPACES_AROUND_PUNCTUATION = re.compile(r" ?([^\w\s\u0300-\u036f]) ?")


class VerificationResult(NamedTuple):
    """The decision on one image."""

    rejection_reason: str | None  # stored in the manifest; None if the image is accepted
    space_columns: Sequence[int] = ()  # the position of each space of the label, in pixels


def search_transcriptions(probabilities: np.ndarray) -> dict[tuple[int, ...], float]:
    """Return the most likely symbol sequences of `probabilities` (frames, symbols), by CTC prefix beam search."""
    # Each prefix has the probabilities of its paths that end in a blank and of those that do not.
    beams: dict[tuple[int, ...], list[float]] = {(): [1.0, 0.0]}
    frames, symbols = np.nonzero(probabilities > _MIN_SYMBOL_PROBABILITY)
    candidates_by_frame = defaultdict(list)
    for frame, symbol, probability in zip(
        frames.tolist(), symbols.tolist(), probabilities[frames, symbols].tolist(), strict=True
    ):
        candidates_by_frame[frame].append((symbol, probability))
    for candidates in candidates_by_frame.values():
        extended: dict[tuple[int, ...], list[float]] = defaultdict(lambda: [0.0, 0.0])
        for prefix, (after_blank, after_symbol) in beams.items():
            for symbol, probability in candidates:
                if symbol == BLANK_ID:
                    extended[prefix][0] += (after_blank + after_symbol) * probability
                elif prefix and prefix[-1] == symbol:
                    extended[prefix][1] += after_symbol * probability
                    extended[(*prefix, symbol)][1] += after_blank * probability
                else:
                    extended[(*prefix, symbol)][1] += (after_blank + after_symbol) * probability
        beams = extended
        if len(beams) > _BEAM_WIDTH:
            beams = dict(nlargest(_BEAM_WIDTH, beams.items(), lambda beam: sum(beam[1])))
    return {prefix: sum(path_probabilities) for prefix, path_probabilities in beams.items()}


def _canonicalize_text(symbols: str) -> str:
    """Map transcriptions that look identical in handwriting to one string."""
    return _SPACES_AROUND_PUNCTUATION.sub(r"\1", " ".join(fold_variants(symbols).translate(_HOMOGLYPHS).split()))


def detect_defect(ink_mask: InkMask | None) -> str | None:
    """Return a rejection reason that needs no recognizer, or None."""
    if ink_mask is None:
        return "unfinished"
    if ink_mask.max() < 2 * INK_THRESHOLD:
        return "blank"
    return "clipped" if ink_mask[:, -1].max() >= 3 * INK_THRESHOLD else None


class Verifier:
    """Accepts a label if p(label) / (p(label) + p(most likely other transcription)) is at least `confidence`.

    With a `confidence` of None, the label is not checked. That is for measurements only.
    """

    def __init__(self, recognizer: CtcRecognizer, confidence: float | None) -> None:
        self.recognizer = recognizer
        self.confidence = confidence

    def find_mismatch(self, probabilities: np.ndarray, label: str, min_probability: float) -> str | None:
        """Return why `probabilities` (frames, symbols) do not support `label`, or None if they do."""
        if self.confidence is None:
            return None
        symbols, hypotheses = self.recognizer.config.symbols, defaultdict[str, float](float)
        for ids, probability in search_transcriptions(probabilities).items():
            hypotheses[_canonicalize_text("".join(symbols[index - 1] for index in ids))] += probability
        expected = _canonicalize_text(decompose(label))
        label_probability = hypotheses.pop(expected, 0)
        other, other_probability = max(hypotheses.items(), key=lambda item: item[1], default=("", 0))
        if label_probability >= max(min_probability, self.confidence * (label_probability + other_probability)):
            return None
        if label_probability > other_probability:
            return "doubtful"
        return "wrong accent" if strip_marks(compose(other)) == strip_marks(compose(expected)) else "wrong letter"

    @torch.inference_mode()
    def verify_segments(self, ink_masks: Sequence[InkMask | None], labels: Sequence[str]) -> list[VerificationResult]:
        """Verify `ink_masks`, which are on the canonical canvas, in one pass of the recognizer."""
        results = [VerificationResult(detect_defect(ink_mask)) for ink_mask in ink_masks]
        padded = {
            index: np.pad(ink_mask, ((0, 0), (MARGIN, MARGIN)))
            for index, ink_mask in enumerate(ink_masks)
            if ink_mask is not None and not results[index].rejection_reason
        }
        if not padded:
            return results
        inputs, texts = list(padded.values()), [labels[index] for index in padded]
        log_probabilities, frame_counts = output = self.recognizer.score_normalized(inputs)
        alignments = align_output(self.recognizer, output, inputs, texts)
        probabilities = log_probabilities.exp().transpose(0, 1).cpu().numpy()
        for row, (index, text) in enumerate(zip(padded, texts, strict=True)):
            centers = zip(alignments[row].centers, text, strict=True)
            space_columns = [int(center) - MARGIN for center, character in centers if character == " "]
            reason = self.find_mismatch(probabilities[row, : frame_counts[row]], text, _MIN_LABEL_PROBABILITY)
            results[index] = VerificationResult(reason, space_columns)
        return results
