"""Splits a line's text into the segments that a model generates, and merges their positions into word spans."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from handwriting.types import WordSpan

SPAN_MARGIN_PIXELS = 2


class TextSegment(NamedTuple):
    """A run of words, a word, or a fragment of a word."""

    text: str
    starts_word: bool

    @property
    def can_split(self) -> bool:
        """Whether splitting is safe. A letter generated alone is spaced so widely that it can look like a word."""
        return len(self.text) >= (4 if self.text.isalpha() else 2)

    def join(self, following: TextSegment) -> TextSegment:
        """Return this segment and `following` as one."""
        separator = " " if following.starts_word else ""
        return TextSegment(self.text + separator + following.text, self.starts_word)

    def split_in_half(self) -> list[TextSegment]:
        """Split nearest the middle: at a space if there is one, else next to punctuation, else between letters."""
        text = self.text

        def compute_cost(index: int) -> tuple[bool, bool, float]:
            return text[index] != " ", text[index - 1].isalnum() == text[index].isalnum(), abs(index - len(text) / 2)

        index = min(range(1, len(text)), key=compute_cost)
        return [TextSegment(text[:index], self.starts_word), TextSegment(text[index:].lstrip(), text[index] == " ")]


def split_line(text: str, max_run_length: int, max_word_length: int) -> list[TextSegment]:
    """Return runs of words of at most `max_run_length` characters. Words over `max_word_length` are split evenly."""
    segments: list[TextSegment] = []
    for word in text.split():
        if segments and len(segments[-1].text) + len(word) < max_run_length:
            segments[-1] = segments[-1].join(TextSegment(word, starts_word=True))
        else:
            size = math.ceil(len(word) / math.ceil(len(word) / max_word_length))
            segments += [TextSegment(word[start : start + size], start == 0) for start in range(0, len(word), size)]
    return segments


def join_adjacent_words(left: TextSegment, right: TextSegment) -> list[TextSegment]:
    """Return the same text with the last word of `left` and the first word of `right` in one segment."""
    (head, _, last_word), (first_word, _, tail) = left.text.rpartition(" "), right.text.partition(" ")
    joined = TextSegment(last_word, bool(head) or left.starts_word).join(TextSegment(first_word, right.starts_word))
    segments = TextSegment(head, left.starts_word), joined, TextSegment(tail, starts_word=True)
    return [segment for segment in segments if segment.text]


def merge_spans(segments: Sequence[TextSegment], extents: Sequence[tuple[float, float]]) -> tuple[WordSpan, ...]:
    """Return a span for each segment that starts a word, extended over the `extents` of those that continue it."""
    spans: list[WordSpan] = []
    for segment, (left, right) in zip(segments, extents, strict=True):
        span = WordSpan("", math.inf, -math.inf) if segment.starts_word else spans.pop()
        left, right = min(span.left, left - SPAN_MARGIN_PIXELS), max(span.right, right + SPAN_MARGIN_PIXELS)
        spans.append(WordSpan(span.text + segment.text, left, right))
    return tuple(spans)
