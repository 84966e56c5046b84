"""Word-level training examples: written by the pen, or cut from labeled lines by forced alignment."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence

import cv2
import numpy as np
from rapidfuzz.distance import LCSseq
from tqdm import tqdm

from handwriting.datasets.labeled_line import LabeledLine
from handwriting.image.normalization import extract_line_ink
from handwriting.image.ops import (
    BASELINE,
    REFERENCE_WIDTH,
    X_HEIGHT,
    find_ink_span,
    has_writing,
    pad_to_multiple,
    repeat_to_width,
    sample_window,
)
from handwriting.pen.generator import Pen
from handwriting.style.parameters import get_style_parameters
from handwriting.style.transform import remove_style_transform
from handwriting.types import InkMask
from handwriting.unicode import split_letter, strip_marks
from handwriting.utils.errors import UserError
from handwriting.utils.rng import sample_seed
from models.checkpoint import get_bundled_checkpoint
from models.data.distortions import jitter_ink
from models.data.examples import TrainingExample, WordImage
from models.data.text import MAX_WORD_LENGTH, TrainingTextSampler
from models.recognizer.alignment import MAX_ALIGNMENT_COST, align_lines
from models.recognizer.ctc import CtcRecognizer
from models.style_estimator.model import StyleEstimator
from models.vae.model import COLUMN_PIXELS

logger = logging.getLogger(__name__)

_CORRUPTION_RATE = 0.3
_MIN_CHECKED_LABEL_LENGTH = 10
_MIN_MATCHED_FRACTION = 0.5  # of a label's letters, which the prediction must contain in order
_CUT_INK_TOLERANCE = 30  # summed coverage by which a column may exceed the emptiest one and still be a cut
_MARGIN_PIXELS = 4
_ACCENT_OFFSET_PIXELS = 4  # accents tend to lie this far to the right of their letter
_MAX_OVERHANG_PIXELS = 80  # the area of a stroke that may extend into a neighboring word
_LETTER_WIDTH_RANGE = (3, 36)  # pixels; a mean letter width outside it indicates a wrong cut


def sample_pen_example(
    pen: Pen, text_sampler: TrainingTextSampler, word_count: int, rng: np.random.Generator
) -> TrainingExample:
    """Return `word_count` words by a new pen writer, with a line of five more words as the reference."""
    writer = pen.sample_style(sample_seed(rng))
    word_images = []
    for word in text_sampler.sample_words(rng, word_count, _CORRUPTION_RATE):
        rendered = pen.render_on_canvas(word, writer, rng)
        ink_mask = pad_to_multiple(rendered.ink_mask, COLUMN_PIXELS)
        forms = [list(map(writer.get_variant_index, split_letter(letter))) for letter in word]
        word_images.append(WordImage(word, ink_mask, rendered.letter_spans, forms))
    reference = pen.render_on_canvas(" ".join(text_sampler.sample_words(rng, 5, corruption_rate=0)), writer, rng)
    return TrainingExample(word_images, reference.ink_mask, get_style_parameters(writer), writer.seed)


def sample_reference_window(example: TrainingExample, rng: np.random.Generator) -> InkMask:
    """Return a random window of the example's reference, usually distorted so that it resembles a real line."""
    assert example.reference is not None
    window = repeat_to_width(sample_window(example.reference, REFERENCE_WIDTH + 32, rng), REFERENCE_WIDTH + 32)
    if rng.random() < 0.6:
        window = jitter_ink(window, rng, max_shear=0.03)
    return sample_window(window, REFERENCE_WIDTH, rng)


def _keep_base_letters(text: str) -> str:
    return "".join(filter(str.isalnum, strip_marks(text).lower()))


def _matches_label(recognizer: CtcRecognizer, ink_mask: InkMask, text: str) -> bool:
    """Detect a label that belongs to another image. Letters that the recognizer lacks are ignored."""
    [prediction] = recognizer.predict_images([255 - ink_mask])
    label = _keep_base_letters("".join(filter(recognizer.supports_character, text)))
    matched_count = LCSseq.similarity(_keep_base_letters(prediction), label)
    return len(label) < _MIN_CHECKED_LABEL_LENGTH or matched_count >= _MIN_MATCHED_FRACTION * len(label)


def _find_cut(ink_mask: InkMask, left: int, right: int, *, follows_punctuation: bool) -> int:
    """Return the emptiest column from `left` to `right`, the centers of the characters around a space."""
    bottom = BASELINE - 3 if follows_punctuation else BASELINE
    column_ink = ink_mask[BASELINE - X_HEIGHT : bottom].sum(axis=0, dtype=np.float32)
    density = cv2.GaussianBlur(column_ink[None], (0, 0), 2)[0, left : right + 1]
    # The last of equally empty columns is best, because marks and commas trail their word.
    return left + int(np.flatnonzero(density <= density.min() + _CUT_INK_TOLERANCE)[-1])


def _assign_pixels_to_words(ink_mask: InkMask, cuts: list[int]) -> np.ndarray:
    """Return each pixel's word index. A stroke is split at a cut only if much of it lies on both sides."""
    word_by_column = np.searchsorted(cuts, np.arange(ink_mask.shape[1]), side="right")
    _, labels, boxes, centroids = cv2.connectedComponentsWithStats((ink_mask > 0).astype(np.uint8))
    strokes = np.asarray(labels, np.intp)
    is_accent = boxes[:, cv2.CC_STAT_TOP] + boxes[:, cv2.CC_STAT_HEIGHT] <= BASELINE - X_HEIGHT
    word_by_stroke = np.searchsorted(cuts, centroids[:, 0] - np.where(is_accent, _ACCENT_OFFSET_PIXELS, 0), "right")
    overhangs = np.bincount(strokes[word_by_stroke[strokes] != word_by_column], minlength=len(boxes))
    return np.where((is_accent | (overhangs < _MAX_OVERHANG_PIXELS))[strokes], word_by_stroke[strokes], word_by_column)


def _crop_word(text: str, ink_mask: InkMask, centers: np.ndarray) -> WordImage | None:
    """Crop the only word in `ink_mask`. Return None if it is too long or its width is implausible."""
    left, right = find_ink_span(ink_mask, axis=1)
    pitch = (right - left) / len(text)
    if len(text) > 2 * MAX_WORD_LENGTH or not _LETTER_WIDTH_RANGE[0] <= pitch <= _LETTER_WIDTH_RANGE[1]:
        return None
    centers = np.clip(centers, left, right) - left + _MARGIN_PIXELS
    edges = np.concatenate([[centers[0] - pitch / 2], (centers[1:] + centers[:-1]) / 2, [centers[-1] + pitch / 2]])
    cropped = np.pad(ink_mask[:, left:right], ((0, 0), (_MARGIN_PIXELS, _MARGIN_PIXELS)))
    return WordImage(text, pad_to_multiple(cropped, COLUMN_PIXELS), np.stack([edges[:-1], edges[1:]], axis=1))


def cut_into_words(recognizer: CtcRecognizer, ink_mask: InkMask, text: str) -> list[WordImage]:
    """Return the words of `text` that can be located in `ink_mask`, an upright line on the canonical canvas."""
    [(centers, cost)] = align_lines(recognizer, [ink_mask], [text])
    if cost > MAX_ALIGNMENT_COST or not _matches_label(recognizer, ink_mask, text):
        return []
    words = list(re.finditer(r"\S+", text))
    cuts = [
        _find_cut(ink_mask, int(centers[i - 2]), int(centers[i]), follows_punctuation=not text[i - 2].isalnum())
        for i in (word.start() for word in words[1:])
    ]
    word_indices = _assign_pixels_to_words(ink_mask, cuts)
    word_images = (
        _crop_word(word[0], np.where(word_indices == index, ink_mask, 0), centers[word.start() : word.end()])
        for index, word in enumerate(words)
    )
    return list(filter(None, word_images))


def load_real_examples(lines: Sequence[LabeledLine], *, upright: bool) -> list[TrainingExample]:
    """Return the words of each line. Its reference is the writer's next line or, without a writer id, the line itself.

    With `upright`, each line's style parameters are estimated and their transform is removed from the line.
    """
    if not lines:
        return []
    recognizer = CtcRecognizer.load(get_bundled_checkpoint("reader"))
    style_estimator = StyleEstimator.load(get_bundled_checkpoint("gauge")) if upright else None
    examples_by_writer: dict[str, list[TrainingExample]] = defaultdict(list)
    for line in tqdm(lines, "Cutting lines into words", unit="line", mininterval=2):
        if has_writing(ink_mask := extract_line_ink(line.load_image())):
            style_parameters = style_estimator.estimate(ink_mask) if style_estimator else None
            ink_mask = remove_style_transform(ink_mask, style_parameters)
            example = TrainingExample(cut_into_words(recognizer, ink_mask, line.text), ink_mask, style_parameters)
            examples_by_writer[line.writer or line.digest].append(example)
    examples = [
        TrainingExample(example.word_images, next_example.reference, example.style_parameters, writer_index)
        for writer_index, group in enumerate(examples_by_writer.values())
        for example, next_example in zip(group, group[1:] + group[:1], strict=True)
        if example.word_images
    ]
    if not examples:
        raise UserError(f"{lines[0].source}: no word was found in this or any other line; use images of single lines")
    logger.info(
        "Training on %d of %d words; the others are too long, or could not be aligned with their label.",
        sum(len(example.word_images) for example in examples),
        sum(len(line.text.split()) for line in lines),
    )
    return examples
