"""The `text` section of a recipe."""

from operator import not_
from typing import Annotated, Literal, Self

import regex
from pydantic import AfterValidator, Field, PositiveFloat, field_validator, model_validator

from handwriting.unicode import UNSUPPORTED_SCRIPT_MESSAGE, clean_text, find_complex_script_characters
from handwriting.utils.config import BaseConfig, InputPath, Probability, limit_bounds

MARK_PATTERN = r"[\p{P}\p{S}]"

AddressLevel = Literal["ward", "district", "province", "municipality"]


def _validate_mark(mark: str) -> str:
    if not regex.fullmatch(MARK_PATTERN, mark):
        raise ValueError('expected one punctuation mark or symbol, in quotes, such as ","')
    return mark


Mark = Annotated[str, AfterValidator(_validate_mark)]


class TemplateSourceConfig(BaseConfig):
    """A text source that fills the fields of `template`."""

    kind: Literal["template"]
    weight: PositiveFloat = 1
    template: str


class WordsSourceConfig(BaseConfig):
    """A text source of random words. `words` is the range of the word count per line."""

    kind: Literal["words"]
    weight: PositiveFloat = 1
    weighting: Literal["frequency", "rarity"] = "frequency"
    words: Annotated[tuple[int, int], limit_bounds(1, 60)] = (3, 15)
    capitals: bool = False


class ProseSourceConfig(BaseConfig):
    """A text source of sentences from `files`."""

    kind: Literal["prose"]
    weight: PositiveFloat = 1
    files: tuple[InputPath, ...] = Field(min_length=1)


class NltkSourceConfig(BaseConfig):
    """A text source of sentences from an NLTK corpus. It is skipped if the corpus is not installed."""

    kind: Literal["nltk"]
    weight: PositiveFloat = 1
    corpus: str = Field(pattern=r"^\w+$")
    files: tuple[str, ...] = Field(min_length=1)


SourceConfig = TemplateSourceConfig | WordsSourceConfig | ProseSourceConfig | NltkSourceConfig


class CaseConfig(BaseConfig):
    """The probability of converting a line to each letter case."""

    upper: Probability = 0
    lower: Probability = 0
    title: Probability = 0

    @model_validator(mode="after")
    def _validate_sum(self) -> Self:
        if self.upper + self.lower + self.title > 1 + 1e-9:
            raise ValueError("upper, lower and title must sum to at most 1")
        return self


class PunctuationConfig(BaseConfig):
    """Rules for the marks of a line, in the order in which they apply. A mark without an entry is left as it is."""

    insert: dict[Mark, Probability] = {}  # for each word of a `words` source
    replace: dict[Mark, Mark] = {}
    keep: dict[Mark, Probability] = {}
    space_before: dict[Mark, Probability] = {}
    space_after: dict[Mark, Probability] = {}


class TitleConfig(BaseConfig):
    """The probabilities of the forms of an administrative unit's title. Otherwise, it is written in full."""

    omitted: Probability = 0
    abbreviated: Probability = 0

    @model_validator(mode="after")
    def _validate_sum(self) -> Self:
        if self.omitted + self.abbreviated > 1 + 1e-9:
            raise ValueError("omitted and abbreviated must sum to at most 1")
        return self


class TextConfig(BaseConfig):
    """The language, alphabet and sources of the sampled text."""

    language: str
    locale: str
    alphabet: str = Field(min_length=1)
    spaces: bool = True  # whether words are separated by spaces
    extra_characters: str = ""
    max_length: int = Field(80, ge=1, le=256)
    files: tuple[InputPath, ...] = ()  # if set, their lines replace `sources`
    sources: tuple[Annotated[SourceConfig, Field(discriminator="kind")], ...] = ()
    fields: dict[str, Annotated[tuple[str, ...], Field(min_length=1)]] = {}
    case: CaseConfig = CaseConfig()
    # These are not serialized at their defaults, so that recipes without them keep their run ids.
    punctuation: PunctuationConfig = Field(PunctuationConfig(), exclude_if=PunctuationConfig().__eq__)
    tone_on_second_vowel: Probability | None = Field(None, exclude_if=lambda value: value is None)  # "Hoà", not "Hòa"
    address_titles: dict[AddressLevel, TitleConfig] = Field({}, exclude_if=not_)

    @field_validator("alphabet", "extra_characters")
    @classmethod
    def _validate_script(cls, characters: str) -> str:
        if unsupported := find_complex_script_characters(characters):
            raise ValueError(f"{' '.join(unsupported[:10])} {UNSUPPORTED_SCRIPT_MESSAGE}; remove them")
        return characters

    @model_validator(mode="after")
    def _validate_added_marks(self) -> Self:
        if missing := sorted({*self.punctuation.insert, *self.punctuation.replace.values()} - self.characters):
            raise ValueError(f"punctuation adds {' '.join(missing)}, which the alphabet lacks; see extra_characters")
        return self

    @property
    def characters(self) -> frozenset[str]:
        """All characters that a line may contain, including the space."""
        return frozenset(clean_text(self.alphabet + self.extra_characters) + " ")
