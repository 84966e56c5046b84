"""Sample the words of a language, weighted by frequency or by the rarity of their letters."""

from collections import Counter
from functools import cache

import numpy as np
import wordfreq

from handwriting.text.config import WordsSourceConfig
from handwriting.unicode import capitalize_word, to_upper
from handwriting.utils.errors import UserError
from handwriting.utils.rng import choose_random, choose_weighted_index

_VOCABULARY_SIZE = 30_000
_FREQUENCY_EXPONENT = 0.95  # below 1, so that a few function words do not dominate
_PUNCTUATION_FORMATS = ("{},",) * 8 + ("{}.", "{}.", "{};", "{}:", "({})", '"{}"', "{} -")
_LINE_ENDINGS = ("",) * 8 + (".",) * 5 + (",", "?", "!", "...")
_FULL_WIDTH_PUNCTUATION = str.maketrans(",.;:?!()", "，。；：？！（）", ' "')


def compute_rarity_weights(words: list[str], exponent: float = 1) -> np.ndarray:
    """Return the Emuru paper's weight for each word: the mean of its unigram and bigram inverse frequencies."""

    def compute_mean_rarity(word_ngrams: list[list[str]]) -> np.ndarray:
        counts = Counter(ngram for ngrams in word_ngrams for ngram in ngrams)
        total = counts.total()
        rarities = {ngram: total / count**exponent for ngram, count in counts.items()}
        return np.array([sum(rarities[ngram] for ngram in ngrams) / len(ngrams) for ngrams in word_ngrams])

    bigrams = [[f" {word} "[start : start + 2] for start in range(len(word) + 1)] for word in words]
    return np.asarray((compute_mean_rarity([list(word) for word in words]) + compute_mean_rarity(bigrams)) / 2)


class Vocabulary:
    """The most frequent words of `language` that consist of `characters`."""

    def __init__(self, language: str, characters: frozenset[str]) -> None:
        if language not in wordfreq.available_languages():
            raise UserError(f"text.language: wordfreq has no words for '{language}'; use a code such as vi or en")
        self.language = language
        frequencies = wordfreq.get_frequency_dict(language)
        self.words = [word for word in frequencies if word.isalpha() and characters.issuperset(word)][:_VOCABULARY_SIZE]
        if not self.words:
            raise UserError(f"text.alphabet: covers no word of language '{language}'; add that language's letters")
        self._cumulative_weights = {
            "frequency": np.cumsum(np.array([frequencies[word] for word in self.words]) ** _FREQUENCY_EXPONENT),
            "rarity": np.cumsum(compute_rarity_weights(self.words)),
        }

    def sample_word(self, rng: np.random.Generator, weighting: str = "frequency") -> str:
        """Sample a word. `weighting` is "frequency" or "rarity"."""
        return self.words[choose_weighted_index(rng, self._cumulative_weights[weighting])]

    def sample_line(self, config: WordsSourceConfig, rng: np.random.Generator, *, use_spaces: bool) -> str:
        """Sample a line of words, with capitalization and punctuation that resemble prose."""
        word_count = int(rng.integers(config.words[0], config.words[1] + 1))
        words: list[str] = []
        for index in range(word_count):
            word = self.sample_word(rng, config.weighting)
            starts_sentence = words[-1].endswith(".") if words else rng.random() < 0.6
            if starts_sentence or rng.random() < 0.06:
                word = capitalize_word(word, self.language)
            if index < word_count - 1 and rng.random() < 0.1:
                word = choose_random(rng, _PUNCTUATION_FORMATS).format(word)
            words.append(word)
        line = " ".join(words) + choose_random(rng, _LINE_ENDINGS)
        if not use_spaces:
            line = line.replace("...", "…").replace(" -", "、").translate(_FULL_WIDTH_PUNCTUATION)
        return to_upper(line, self.language) if config.capitals else line


load_vocabulary = cache(Vocabulary)
