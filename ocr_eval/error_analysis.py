"""Find a recognizer's worst lines and character confusions, and the test labels that it may have memorized."""

from collections import Counter
from collections.abc import Iterable, Sequence

import regex
from rapidfuzz.distance import Levenshtein

from handwriting.utils.config import BaseRecord
from ocr_eval.metrics import compute_cer, normalize_for_scoring

NGRAM_WORD_COUNT = 6

_MAX_LISTED = 15
_WORD = regex.compile(r"\w+")


class LineError(BaseRecord):
    """A test line that was recognized incorrectly. The field names are keys of lift.json."""

    line: int  # index into the test lines
    reading: str  # the prediction
    cer: float


class Confusion(BaseRecord):
    """A character edit and its frequency. The field names are keys of lift.json."""

    written: str  # the label's character; empty for an insertion
    read: str  # the predicted character; empty for a deletion
    count: int


def find_worst_lines(labels: Sequence[str], predictions: Sequence[str]) -> list[LineError]:
    """Return the incorrect predictions with the highest CER, in descending order."""
    errors = [
        LineError(line=index, reading=prediction, cer=cer)
        for index, (label, prediction) in enumerate(zip(labels, predictions, strict=True))
        if (cer := compute_cer([label], [prediction]))
    ]
    return sorted(errors, key=lambda error: -error.cer)[:_MAX_LISTED]


def find_top_confusions(labels: Sequence[str], predictions: Sequence[str]) -> list[Confusion]:
    """Return the most frequent character edits, in descending order."""
    pairs = zip(map(normalize_for_scoring, labels), map(normalize_for_scoring, predictions), strict=True)
    counts = Counter(
        ("" if edit.tag == "insert" else label[edit.src_pos], "" if edit.tag == "delete" else prediction[edit.dest_pos])
        for label, prediction in pairs
        for edit in Levenshtein.editops(label, prediction)
    )
    return [
        Confusion(written=expected, read=predicted, count=count)
        for (expected, predicted), count in counts.most_common(_MAX_LISTED)
    ]


def _extract_ngrams(text: str) -> set[tuple[str, ...]]:
    """Return the word n-grams, ignoring case and punctuation. A text of fewer than n words is a single n-gram."""
    words = _WORD.findall(text.lower())
    if len(words) < NGRAM_WORD_COUNT:
        return {tuple(words) or (text,)}
    return {tuple(words[start : start + NGRAM_WORD_COUNT]) for start in range(len(words) - NGRAM_WORD_COUNT + 1)}


def find_ngram_overlap(test_texts: Sequence[str], training_texts: Iterable[str]) -> set[int]:
    """Return the indices of the `test_texts` that equal a training text or share a word n-gram with one."""
    ngrams_by_text = list(map(_extract_ngrams, test_texts))
    test_ngrams = set().union(*ngrams_by_text)
    shared_ngrams = {ngram for text in training_texts for ngram in _extract_ngrams(text) & test_ngrams}
    return {index for index, ngrams in enumerate(ngrams_by_text) if not ngrams.isdisjoint(shared_ngrams)}
