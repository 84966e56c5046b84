"""Generates whole lines with a model of short texts: split the line, generate, verify, retry, and join."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar, override

import numpy as np
import torch

from handwriting.types import (
    GenerationResult,
    GenerationStats,
    Generator,
    InkMask,
    LineRequest,
    RenderedLine,
    StyleReference,
    WordSpan,
)
from handwriting.unicode import fold_variants
from handwriting.utils.rng import choose_random, create_rng
from models.batching import AdaptiveBatcher
from models.device import get_device
from models.generator_model import GeneratorModel, TextRequest
from models.inference.segmentation import TextSegment, join_adjacent_words, split_line
from models.inference.verification import VerificationResult, Verifier

type JoinedLine = tuple[InkMask, tuple[WordSpan, ...]]

_LINE_BATCH_SIZES = {"cpu": 128, "cuda": 512}  # large enough that the retries also fill batches
# Failures after which a run of words, or a single word, is segmented differently.
_MAX_RUN_FAILURES = 2
_MAX_WORD_FAILURES = 3
_SHORT_WORD_SPLIT_FAILURES = 12  # after this many in total, even a short word may be split
_UNSUPPORTED_REFERENCE = "reference unlabelled, too long or outside the alphabet"  # stored in the manifest


@dataclass(frozen=True, slots=True)
class PreparedReference[Encoding]:
    """Everything that is derived from one style reference."""

    encoding: Encoding
    max_run_length: int  # see `split_line`
    max_word_length: int
    join_line: Callable[[LineState[Encoding], list[InkMask]], JoinedLine]  # takes the accepted image of each segment


@dataclass(slots=True)
class SegmentState:
    """A segment's progress. `ink_mask` is None until an image is accepted."""

    segment: TextSegment
    inherited_failure_count: int = 0  # of the segments that this one replaces
    failure_count: int = 0
    ink_mask: InkMask | None = None
    space_columns: Sequence[int] = ()

    @property
    def total_failure_count(self) -> int:
        """The failures of this segment and of those that it replaces."""
        return self.inherited_failure_count + self.failure_count


@dataclass(slots=True)
class LineState[Encoding]:
    """A line's progress."""

    text: str
    style: StyleReference
    reference: PreparedReference[Encoding]
    states: list[SegmentState]
    rng: np.random.Generator

    @property
    def segments(self) -> list[TextSegment]:
        """The current segmentation."""
        return [state.segment for state in self.states]

    @property
    def pending_states(self) -> list[SegmentState]:
        """The segments without an accepted image."""
        return [state for state in self.states if state.ink_mask is None]

    def _list_resegmentations(self, index: int) -> list[tuple[int, int, list[TextSegment]]]:
        """Return alternatives for segment `index`: the start and end of a slice of segments, and its replacement."""
        state, segments, options = self.states[index], self.segments, []
        segment, is_run = state.segment, " " in state.segment.text
        if state.ink_mask is not None or state.failure_count < (_MAX_RUN_FAILURES if is_run else _MAX_WORD_FAILURES):
            return []
        is_split_forced = len(segment.text) > 1 and state.total_failure_count >= _SHORT_WORD_SPLIT_FAILURES
        if is_run or segment.can_split or is_split_forced:
            options.append((index, index + 1, segment.split_in_half()))
        for start in () if is_run else range(max(0, index - 1), min(index + 1, len(segments) - 1)):
            joined = join_adjacent_words(segments[start], segments[start + 1])
            fits = all(len(new.text) <= self.reference.max_word_length for new in joined)
            if fits and (self.reference.max_run_length or not segments[start + 1].starts_word):
                options.append((start, start + 2, joined))
        return options

    def resegment_failures(self) -> None:
        """Split each segment that keeps failing, or join it to a neighbor. It then often succeeds."""
        index = 0
        while index < len(self.states):
            if options := self._list_resegmentations(index):
                failure_count = self.states[index].total_failure_count
                index, end, segments = choose_random(self.rng, options)
                self.states[index:end] = [SegmentState(segment, failure_count) for segment in segments]
            index += 1


class LineGenerator[Style, Encoding](Generator):
    """The retry loop. A subclass prepares references, verifies and joins for one model variant.

    `attempts` is the number of generation rounds, and `steps` is passed to `GeneratorModel.generate`.
    """

    needs_style = True
    model_batch_sizes: ClassVar = {"cpu": 64, "cuda": 512}
    # Maps the model's output intensities, to remove the faint background noise of the VAE's decoder.
    contrast_lut: ClassVar[InkMask]

    def __init__(
        self, model: GeneratorModel[Any, Style, Encoding], verifier: Verifier, attempts: int, steps: int | None
    ) -> None:
        self.name = model.model_type
        self.model, self.verifier = model, verifier
        self._attempts, self._steps = attempts, steps
        self._device = get_device(model)
        self.batch_size = _LINE_BATCH_SIZES[self._device.type]
        self._reference_batcher = AdaptiveBatcher(self.batch_size)
        self._model_batcher = AdaptiveBatcher(self.model_batch_sizes[self._device.type])

    @override
    def supports_character(self, character: str) -> bool:
        return character == " " or (self.can_generate(character) and self.can_verify(character))

    def can_generate(self, character: str) -> bool:
        """Return whether `character` is in the model's alphabet."""
        return set(fold_variants(character)) <= set(self.model.config.alphabet)

    def can_verify(self, character: str) -> bool:
        """Return whether `character` is in the recognizer's alphabet."""
        return self.verifier.recognizer.supports_character(character)

    def supports_reference(self, style: StyleReference) -> bool:
        """Return whether the model can be conditioned on `style`."""
        return True

    @abstractmethod
    def _prepare_references(self, styles: Sequence[StyleReference]) -> list[PreparedReference[Encoding]]: ...

    @abstractmethod
    def _verify_images(self, ink_masks: Sequence[InkMask | None], texts: Sequence[str]) -> list[VerificationResult]: ...

    def _get_sequence_length(self, line: LineState[Encoding], segment: TextSegment) -> int:
        return len(segment.text)

    @override
    def generate(self, requests: Sequence[LineRequest]) -> GenerationResult:
        # CUDA graphs are captured on the calling thread's device, and Beam runners call from any thread.
        with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
            lines, stats = self._start_lines(requests), GenerationStats()
            if unsupported_count := len(requests) - len(lines):
                stats.attempted = stats.rejected[_UNSUPPORTED_REFERENCE] = unsupported_count
            for _ in range(self._attempts):
                stats += self._run_round(list(lines.values()))
        stats.failed_texts += [state.segment.text for line in lines.values() for state in line.pending_states]
        results = [self._finish_line(lines[index]) if index in lines else None for index in range(len(requests))]
        return GenerationResult(results, stats)

    def _start_lines(self, requests: Sequence[LineRequest]) -> dict[int, LineState[Encoding]]:
        """Return the initial state of each request that has a supported reference, by its index."""
        styles = {
            index: request.style
            for index, request in enumerate(requests)
            if request.style and self.supports_reference(request.style)
        }
        references = self._reference_batcher.map(self._prepare_references, list(styles.values()))
        lines = {}
        for (index, style), reference in zip(styles.items(), references, strict=True):
            text, rng = requests[index].text, create_rng(requests[index].seed, "line")
            segments = split_line(fold_variants(text), reference.max_run_length, reference.max_word_length)
            lines[index] = LineState(text, style, reference, list(map(SegmentState, segments)), rng)
        return lines

    def _run_round(self, lines: Sequence[LineState[Encoding]]) -> GenerationStats:
        """Make one attempt at every pending segment of `lines`."""
        for line in lines:
            line.resegment_failures()
        pending = [(line, state) for line in lines for state in line.pending_states]
        pending.sort(key=lambda pair: self._get_sequence_length(pair[0], pair[1].segment))  # minimizes padding
        stats, results = GenerationStats(attempted=len(pending)), self._model_batcher.map(self._generate_batch, pending)
        for (_, state), (ink_mask, result) in zip(pending, results, strict=True):
            if result.rejection_reason:
                stats.rejected[result.rejection_reason] += 1
                state.failure_count += 1
            else:
                state.ink_mask, state.space_columns = ink_mask, result.space_columns
        return stats

    def _generate_batch(
        self, batch: Sequence[tuple[LineState[Encoding], SegmentState]]
    ) -> list[tuple[InkMask | None, VerificationResult]]:
        requests = [
            TextRequest(state.segment.text, line.reference.encoding, line.rng, state.total_failure_count)
            for line, state in batch
        ]
        outputs = self.model.generate(requests, self._steps)
        ink_masks = [None if output is None else self.contrast_lut[output] for output in outputs]
        return list(zip(ink_masks, self._verify_images(ink_masks, [request.text for request in requests]), strict=True))

    def _finish_line(self, line: LineState[Encoding]) -> RenderedLine | None:
        ink_masks = [state.ink_mask for state in line.states if state.ink_mask is not None]
        if len(ink_masks) < len(line.states):
            return None
        ink_mask, spans = line.reference.join_line(line, ink_masks)
        labels = iter(line.text.split())  # the segments have folded variants, such as straight for curly quotes
        words = tuple(span._replace(text=" ".join(islice(labels, len(span.text.split())))) for span in spans)
        return RenderedLine(line.text, ink_mask, self.name, line.style.name, words)
