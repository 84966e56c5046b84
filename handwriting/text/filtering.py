"""Clean, wrap and filter lines of text, and replace look-alike letters (homoglyphs)."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import regex

from handwriting.unicode import (
    MAX_ENCODING_ERROR_FRACTION,
    UNSUPPORTED_SCRIPT_MESSAGE,
    clean_text,
    describe_encoding_error,
    find_complex_script_characters,
    wrap_text,
)
from handwriting.utils.errors import UserError

MAX_UNSUPPORTED_FRACTION = 0.05
_MAX_EXAMPLE_COUNT = 100
_EARLY_CHECK_LINE_INDEX = 100_000  # a large file in another language fails here, not at its end

_LATIN_LOOKALIKES = dict(zip("ÐƉðĐŞşŢţȘșȚț", "ĐĐđÐȘșȚțŞşŢţ", strict=True))
_CYRILLIC_AND_GREEK_LOOKALIKES = dict(
    zip("АВЕКМНОРСТХІаеорсухіјѕΑΒΕΖΗΙΚΜΝΟΡΤΥΧο", "ABEKMHOPCTXIaeopcyxijsABEZHIKMNOPTYXo", strict=True)
)
_LOOKALIKES = _LATIN_LOOKALIKES | _CYRILLIC_AND_GREEK_LOOKALIKES
_WORD_PATTERN = regex.compile(r"\p{L}+")
_LATIN_PATTERN = regex.compile(r"\p{Latin}")
_BARRED_D_LANGUAGE_PATTERN = regex.compile(r"[đĐơƠưƯ\u1ea0-\u1ef9čćČĆ]")  # letters of languages that use đ


class UnsupportedTextError(UserError):
    """Too many lines of a source have unsupported characters. `characters` lists the most frequent ones."""

    def __init__(self, source: str, unsupported_count: int, line_count: int, characters: list[str]) -> None:
        super().__init__(source, unsupported_count, line_count, characters)
        self.characters = characters

    def __str__(self) -> str:
        source, unsupported_count, line_count, characters = self.args
        if complex_characters := " ".join(find_complex_script_characters("".join(characters))):
            return f"{source}: {complex_characters} {UNSUPPORTED_SCRIPT_MESSAGE}; remove the lines that contain them"
        return (
            f"{source}: {unsupported_count} of {line_count} lines have characters that the recipe's alphabet or "
            f"generators do not support ({' '.join(characters)}); remove them, or add them to text.extra_characters "
            "(scripts other than Latin also need --fonts)"
        )


@dataclass(slots=True)
class TextFilterStats:
    """Counts of accepted and dropped lines. The field names and the keys of `dropped` are stored in manifests."""

    kept: int = 0
    wrapped: int = 0
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    unwritable_characters: Counter[str] = field(default_factory=Counter)
    unwritable_examples: list[str] = field(default_factory=list)
    lookalikes: Counter[str] = field(default_factory=Counter)  # replaced by a letter of the alphabet
    absent_corpora: list[str] = field(default_factory=list)
    left_out: str = ""  # characters of the alphabet that were excluded because no generator supports them

    def merge(self, other: TextFilterStats) -> None:
        """Add the counts and examples of `other` in place."""
        self.kept += other.kept
        self.wrapped += other.wrapped
        self.dropped += other.dropped
        self.lookalikes += other.lookalikes
        self.unwritable_characters += other.unwritable_characters
        self.unwritable_examples = [*self.unwritable_examples, *other.unwritable_examples][:_MAX_EXAMPLE_COUNT]


@dataclass(slots=True)
class LineFilter:
    """Cleans and wraps lines, and drops those with unsupported characters or encoding errors."""

    max_length: int
    supports_character: Callable[[str], bool]
    max_unsupported_fraction: float = MAX_UNSUPPORTED_FRACTION
    stats: TextFilterStats = field(default_factory=TextFilterStats, init=False)
    supported_characters: set[str] = field(default_factory=set, init=False)  # those seen so far

    def filter_lines(self, raw_lines: Iterable[str], source: str) -> Iterator[str]:
        """Yield the accepted lines. Raise a UserError that names `source` if it is empty or too many are dropped."""
        stats, first_encoding_error = TextFilterStats(), ""
        for index, raw_line in enumerate(raw_lines):
            if index == _EARLY_CHECK_LINE_INDEX:
                self._check_drop_rates(stats, source, first_encoding_error)
            if not (line := clean_text(raw_line)):
                stats.dropped["empty"] += 1
                continue
            has_new_characters = not self.supported_characters.issuperset(line)
            if ("?" in line or has_new_characters) and (error := describe_encoding_error(raw_line)):
                stats.dropped["encoding damage"] += 1
                first_encoding_error = first_encoding_error or f"{source}, line {index + 1}: {error}"
                continue
            if has_new_characters:
                line = replace_lookalikes(line, self.supports_character, stats.lookalikes)
            segments = wrap_text(line, self.max_length)
            if len(segments) > 1:
                stats.wrapped += 1
            for segment in segments:
                if self.supported_characters.issuperset(segment) or self._check_characters(segment, stats):
                    stats.kept += 1
                    yield segment
        self._check_drop_rates(stats, source, first_encoding_error)
        if not stats.kept:
            raise UserError(f"{source}: contains no text; provide one text per line")
        self.stats.merge(stats)

    def _check_characters(self, line: str, stats: TextFilterStats) -> bool:
        """Return whether all characters of `line` are supported. If not, count the line in `stats`."""
        self.supported_characters.update(filter(self.supports_character, set(line)))
        if unsupported := sorted(set(line) - self.supported_characters):
            stats.dropped["unwritable"] += 1
            stats.unwritable_characters.update(unsupported)
            if len(stats.unwritable_examples) < _MAX_EXAMPLE_COUNT:
                stats.unwritable_examples.append(line)
        return not unsupported

    def _check_drop_rates(self, stats: TextFilterStats, source: str, encoding_error: str) -> None:
        corrupt_count, unsupported_count = stats.dropped["encoding damage"], stats.dropped["unwritable"]
        if corrupt_count > MAX_ENCODING_ERROR_FRACTION * (stats.kept + corrupt_count):
            raise UserError(encoding_error)
        if unsupported_count > self.max_unsupported_fraction * (stats.kept + unsupported_count):
            characters = [character for character, _ in stats.unwritable_characters.most_common(20)]
            raise UnsupportedTextError(source, unsupported_count, stats.kept + unsupported_count, characters)


def replace_lookalikes(text: str, in_alphabet: Callable[[str], bool], counts: Counter[str]) -> str:
    """Replace look-alikes in Latin words if the result is within the alphabet, and add them to `counts`."""

    def replace_word(match: regex.Match[str]) -> str:
        word = match[0]
        unknown = [letter for letter in word if not in_alphabet(letter)]
        is_replaceable = all(letter in _LOOKALIKES and in_alphabet(_LOOKALIKES[letter]) for letter in unknown)
        if not (is_replaceable and _LATIN_PATTERN.search(word)):
            return word
        counts.update(unknown)
        return "".join(_LOOKALIKES[letter] if letter in unknown else letter for letter in word)

    return text if _LOOKALIKES.keys().isdisjoint(text) else _WORD_PATTERN.sub(replace_word, text)


def infer_alphabet(labels: Iterable[str]) -> Callable[[str], bool]:
    """Return a predicate that is false for the look-alikes that the language of `labels` does not use."""
    counts = Counter(letter for label in labels for letter in label if letter.isalpha())
    excluded: set[str] = set()
    if 2 * sum(count for letter, count in counts.items() if _LATIN_PATTERN.match(letter)) > counts.total():
        excluded.update(_CYRILLIC_AND_GREEK_LOOKALIKES)
    if any(map(_BARRED_D_LANGUAGE_PATTERN.match, counts)) and counts.keys().isdisjoint("þÞ"):  # Icelandic has the eth
        excluded.update("ÐƉð")
    if not counts.keys().isdisjoint("ȘșȚț") and counts.keys().isdisjoint("ğĞıİ"):  # Turkish has the cedilla
        excluded.update("ŞşŢţ")
    return lambda letter: letter not in excluded


def format_replacements(counts: Mapping[str, int]) -> str:
    """Format the `counts` of `replace_lookalikes` for a message."""
    return ", ".join(
        f"{letter} (U+{ord(letter):04X}) as {_LOOKALIKES[letter]} (U+{ord(_LOOKALIKES[letter]):04X}) {count:,} times"
        for letter, count in sorted(counts.items())
    )
