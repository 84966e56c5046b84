"""Load synthetic and real lines as examples, and crop them into words or segments where a trainer requires it."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np
from tqdm import tqdm

from handwriting.datasets.labeled_line import LabeledLine
from handwriting.datasets.manifest import Manifest
from handwriting.datasets.mixing import recommend_constant_fraction
from handwriting.datasets.shards import read_samples
from handwriting.image.ops import limit_height
from handwriting.types import WordBox
from handwriting.utils.errors import UserError
from handwriting.utils.storage import StoragePath
from pipeline.exporters.examples import Example, count_ctc_frames, encode_example

logger = logging.getLogger(__name__)

_MAX_REAL_HEIGHT_PIXELS = 128
_MAX_REPEAT_COUNT = 100
_CROP_MARGIN_FRACTION = 0.06  # of the line height
_MAX_OVERLAP_FRACTION = 0.3  # of the narrower word's width
# PP-OCR's default label length. With nearly 40 characters in 40 frames, CTC cannot align characters with their ink.
_MAX_SEGMENT_LENGTH = 25

type CroppedLine = tuple[str, list[Example]]  # the label of a line, and the examples made from it


@dataclass(frozen=True, slots=True, kw_only=True)
class LabelLimits:
    """The constraints of a trainer on the label of one example."""

    single_word: bool = False
    max_ctc_frames: float = math.inf

    @property
    def has_frame_limit(self) -> bool:
        """Whether the trainer has a fixed number of CTC frames."""
        return self.max_ctc_frames < math.inf

    @property
    def max_segment_length(self) -> float:
        """The maximum length of a segment that is cropped from a line, in CTC frames."""
        return min(_MAX_SEGMENT_LENGTH, self.max_ctc_frames) if self.has_frame_limit else math.inf

    def allows_label(self, text: str) -> bool:
        """Return whether `text` is within the limits."""
        return not (self.single_word and " " in text) and count_ctc_frames(text) <= self.max_ctc_frames

    def estimate_example_count(self, text: str) -> int:
        """Estimate how many examples a real line with the label `text` yields."""
        if self.single_word:
            return len(text.split())
        return 1 if self.allows_label(text) else math.ceil(len(text) / self.max_segment_length)


def _are_overlapping(first: WordBox, second: WordBox) -> bool:
    min_width = min(word.box[2] - word.box[0] for word in (first, second))
    return first.box[2] - second.box[0] > _MAX_OVERLAP_FRACTION * min_width


def _merge_boxes(words: Sequence[WordBox]) -> WordBox:
    lefts, tops, rights, bottoms = zip(*(word.box for word in words), strict=True)
    return WordBox(" ".join(word.text for word in words), (min(lefts), min(tops), max(rights), max(bottoms)))


def _merge_overlapping_words(words: Sequence[WordBox]) -> list[WordBox]:
    """Merge consecutive words that a vertical cut cannot separate."""
    starts = [index for index, pair in enumerate(pairwise(words), 1) if not _are_overlapping(*pair)]
    return [_merge_boxes(words[start:end]) for start, end in pairwise([0, *starts, len(words)])]


def _group_into_segments(words: Sequence[WordBox], max_length: int) -> list[WordBox]:
    """Merge consecutive words into segments of similar length. A single word may exceed `max_length`."""
    line_length = len(_merge_boxes(words).text)
    target_length = line_length / math.ceil(line_length / max_length)
    segments = [words[0]]
    for word in words[1:]:
        merged = _merge_boxes([segments[-1], word])
        if len(segments[-1].text) < target_length - 1 and count_ctc_frames(merged.text) <= max_length:
            segments[-1] = merged
        else:
            segments.append(word)
    return segments


def _crop_line(line: Example, words: Sequence[WordBox], limits: LabelLimits) -> Iterator[Example]:
    """Yield the words or segments of `line` that are within `limits`. `words` must cover its label, in order."""
    image, margin = line.load_image(), round(_CROP_MARGIN_FRACTION * line.height)
    segments = _merge_overlapping_words(words)
    if not limits.single_word:
        segments = _group_into_segments(segments, int(limits.max_segment_length))
    for index, (text, (left, top, right, bottom)) in enumerate(segments):
        if not limits.allows_label(text):
            continue
        previous_right = segments[index - 1].box[2] if index else 0
        next_left = segments[index + 1].box[0] if index + 1 < len(segments) else line.width
        start = min(left, max(left - margin, previous_right))
        end = max(right, min(right + margin, next_left))
        # A tight crop would lose the scale that distinguishes "o" from "O".
        padding = max(margin, (line.height // 2 - (bottom - top)) // 2) if limits.single_word else line.height
        crop = image[max(0, top - padding) : bottom + padding, start:end]
        yield encode_example(f"{line.key}_{index:03d}", text, crop, line.repeat_count)


def _crop_synthetic_lines(run_directory: StoragePath, manifest: Manifest, limits: LabelLimits) -> Iterator[CroppedLine]:
    samples = chain.from_iterable(read_samples(run_directory / shard.name) for shard in manifest.shards)
    for sample in tqdm(samples, "Exporting", manifest.count, unit="line", delay=2, mininterval=2):
        example = Example(sample.key, sample.text, sample.jpeg, sample.width, sample.height)
        if not limits.single_word and count_ctc_frames(sample.text) <= limits.max_segment_length:
            yield sample.text, [example]
        elif sample.words:
            yield sample.text, list(_crop_line(example, sample.words, limits))
        else:
            raise UserError(f"{run_directory} has no word boxes, because inkmill 0.1 generated it. Generate it again.")


def _crop_real_lines(
    lines: Sequence[LabeledLine], limits: LabelLimits, first_index: int, repeat_count: int
) -> Iterator[CroppedLine]:
    for index, line in enumerate(tqdm(lines, "Real lines", unit="line", delay=2, mininterval=2), first_index):
        image = limit_height(np.asarray(line.load_color_image())[..., ::-1], _MAX_REAL_HEIGHT_PIXELS)
        example = encode_example(f"real{index:07d}", line.text, image, repeat_count)  # file names can be private
        if limits.allows_label(line.text):
            yield line.text, [example]
        else:
            from pipeline.exporters.word_boxes import find_word_boxes  # deferred, because it imports torch

            words = find_word_boxes(image, line.text)
            yield line.text, list(_crop_line(example, words, limits)) if words else []


def _flatten_lines(lines: Iterable[CroppedLine], source_name: str, limits: LabelLimits, hint: str) -> Iterator[Example]:
    """Yield the examples of `lines`, then log how many words were dropped. Raise if all were."""
    word_count = exported_count = 0
    for text, examples in lines:
        word_count += len(text.split())
        exported_count += sum(len(example.text.split()) for example in examples)
        yield from examples
    unit = "single words" if limits.single_word else "segments"
    if limits.has_frame_limit:
        unit += f" of at most {limits.max_ctc_frames} CTC frames"
    if not exported_count:
        raise UserError(f"{source_name}: no line can be cropped into {unit}. {hint}")
    if dropped_count := word_count - exported_count:
        logger.info(f"{source_name}: dropped {dropped_count:,} of {word_count:,} words that do not crop into {unit}.")


def load_training_examples(
    run_directory: StoragePath, manifest: Manifest, real_lines: Sequence[LabeledLine], limits: LabelLimits
) -> Iterator[Example]:
    """Yield the synthetic examples, then the real ones, oversampled to their recommended fraction of the split."""
    synthetic_count = 0
    lines = _crop_synthetic_lines(run_directory, manifest, limits)
    for example in _flatten_lines(lines, str(run_directory), limits, "Use another --format."):
        synthetic_count += 1
        yield example
    if real_lines:
        synthetic_fraction = recommend_constant_fraction(len(real_lines))
        target_count = synthetic_count * (1 - synthetic_fraction) / synthetic_fraction
        real_count = sum(limits.estimate_example_count(line.text) for line in real_lines)
        repeat_count = min(_MAX_REPEAT_COUNT, max(1, round(target_count / real_count)))
        lines = _crop_real_lines(real_lines, limits, first_index=0, repeat_count=repeat_count)
        yield from _flatten_lines(lines, "Real training lines", limits, "Pass shorter lines or words as --real.")


def load_validation_examples(lines: Sequence[LabeledLine], limits: LabelLimits, first_index: int) -> Iterator[Example]:
    """Yield the examples of `lines`, with keys that count from `first_index`.

    Keys must be unique across splits, because PyLaia searches the training directory first.
    """
    cropped_lines = _crop_real_lines(lines, limits, first_index, repeat_count=1)
    return _flatten_lines(cropped_lines, "Real test lines", limits, "Pass word images as --real-test.")
