"""Training text: the recipes' text, partly corrupted so that models see every character and cannot rely on spelling."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from handwriting.text.config import TextConfig
from handwriting.text.sampler import TextSampler
from handwriting.unicode import fold_variants, split_letter, strip_marks
from handwriting.utils.rng import choose_random, choose_weighted_index, sample_seed

MAX_WORD_LENGTH = 10  # characters

_MAX_CORRUPTED_WORD_LENGTH = 7
_LINE_LENGTH_RANGE = (50, 72)  # characters: enough for a target and a reference
_SHORT_LINE_FRACTION = 0.1  # one or two words are normalized less reliably, and the recognizer must read them too
_CORRUPTED_LINE_FRACTION = 0.4
_FOREIGN_LINE_FRACTION = 0.3  # of the corrupted lines, which then take characters from the whole alphabet


def _group_by_base(characters: Iterable[str]) -> dict[str, list[str]]:
    """Return the sorted `characters`, except the space, by their letter without marks."""
    groups: dict[str, list[str]] = {}
    for character in sorted(set(characters) - {" "}):
        groups.setdefault(strip_marks(character), []).append(character)
    return groups


class LineTextSampler:
    """Samples the labels of cached synthetic lines from `text_configs`, restricted to `alphabet`."""

    def __init__(self, text_configs: Sequence[TextConfig], alphabet: str) -> None:
        self._sources = [
            (
                TextSampler(config, 0, alphabet.__contains__, restrict_alphabet=True),
                _group_by_base(fold_variants("".join(config.characters & {*alphabet}))),
            )
            for config in text_configs
        ]
        self._alphabet_groups = _group_by_base(fold_variants(alphabet))

    def sample_line(self, rng: np.random.Generator) -> str:
        """Return a line of whole words."""
        sampler, groups = choose_random(rng, self._sources)
        length = rng.integers(1, 12) if rng.random() < _SHORT_LINE_FRACTION else rng.integers(*_LINE_LENGTH_RANGE)
        line = ""
        while len(line) <= length:
            line += f"{fold_variants(sampler.sample_line(sample_seed(rng)))} "
        line = line[: line.index(" ", length)]
        if rng.random() >= _CORRUPTED_LINE_FRACTION:
            return line
        return self._corrupt_line(line, self._alphabet_groups if rng.random() < _FOREIGN_LINE_FRACTION else groups, rng)

    @staticmethod
    def _corrupt_line(line: str, groups: dict[str, list[str]], rng: np.random.Generator) -> str:
        """Change the marks of a third of the letters, and replace a tenth of the characters."""
        bases, characters = list(groups), list(line)
        for index, quantile in enumerate(rng.random(len(line)).tolist()):
            if line[index] == " " or 0.33 < quantile < 0.9:
                continue
            base = strip_marks(line[index])
            if quantile >= 0.9:
                base = choose_random(rng, bases)
                base = base.lower() if quantile < 0.94 and base.lower() in groups else base
            candidates = groups.get(base, [line[index]])
            characters[index] = choose_random(rng, candidates) if quantile < 0.96 else candidates[0]
        return "".join(characters)


class TrainingTextSampler:
    """Samples lines and words from `samplers` for examples that are rendered during training."""

    def __init__(self, samplers: Sequence[TextSampler], characters: frozenset[str]) -> None:
        self._samplers = samplers
        self._characters = sorted(characters - {" "})
        self._groups = _group_by_base(characters)
        mark_counts = Counter(mark for character in self._characters for mark in split_letter(character)[1:])

        def compute_weight(character: str) -> float:
            # A mark's weight is divided among its letters, so that rare marks are sampled as often as common ones.
            min_count = min((mark_counts[mark] for mark in split_letter(character)[1:]), default=1)
            return min(6, 30 / min_count) * (1 if character.islower() else 0.5) if character.isalnum() else 0.7

        self._cumulative_weights = np.cumsum(list(map(compute_weight, self._characters)))

    def sample_line(self, rng: np.random.Generator) -> str:
        """Return an uncorrupted line."""
        return choose_random(rng, self._samplers).sample_line(int(rng.integers(2**40)))

    def sample_words(self, rng: np.random.Generator, count: int, corruption_rate: float) -> list[str]:
        """Return `count` words of at most MAX_WORD_LENGTH characters, each misspelled with `corruption_rate`."""
        words: list[str] = []
        while len(words) < count:
            candidates = self.sample_line(rng).split()
            words += [choose_random(rng, candidates) for _ in range(3)]
        return [
            self._corrupt_word(word, rng) if rng.random() < corruption_rate else word[-MAX_WORD_LENGTH:]
            for word in words[:count]
        ]

    def _corrupt_word(self, word: str, rng: np.random.Generator) -> str:
        """Change the marks of `word`, or replace one of its letters, or replace about half of them."""
        letters, quantile = list(word[:_MAX_CORRUPTED_WORD_LENGTH]), rng.random()
        if quantile < 0.4:
            return "".join(
                choose_random(rng, self._groups.get(strip_marks(letter), [letter])) if rng.random() < 0.7 else letter
                for letter in letters
            )
        for index in rng.permutation(len(letters))[: 1 if quantile < 0.65 else (len(letters) + 1) // 2]:
            letters[index] = self._characters[choose_weighted_index(rng, self._cumulative_weights)]
        return "".join(letters)
