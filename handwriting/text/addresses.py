"""Find Vietnamese administrative units in a line, and omit, abbreviate or spell out their titles ("Xã", "Q.")."""

import re
from functools import cache
from typing import Literal, NamedTuple

from handwriting.text.config import AddressLevel, TitleConfig
from handwriting.text.templates import load_administrative_units
from handwriting.unicode import strip_marks

type TitleForm = Literal["omitted", "abbreviated", "full"]

_ABBREVIATIONS = {
    "Phường": "P",
    "Xã": "X",
    "Thị trấn": "TT",
    "Quận": "Q",
    "Huyện": "H",
    "Thị xã": "TX",
    "Thành phố": "TP",
    "Tỉnh": "T",
}
_TITLE_PATTERN = re.compile(f"({'|'.join(_ABBREVIATIONS)}) (.+)", re.IGNORECASE)
_ANY_TITLE_PATTERN = re.compile(rf"\b({'|'.join([*_ABBREVIATIONS, *_ABBREVIATIONS.values()])})\.? ")
_TOKEN_PATTERN = re.compile(r"\d+|[^\W\d]+")
_MAX_NAME_TOKENS = 5

type _Tokens = tuple[str, ...]


class UnitMention(NamedTuple):
    """A unit in a line. `text[title_start:name_start]` is its title as written, and `title` the official one."""

    level: AddressLevel
    title: str
    form: TitleForm
    title_start: int
    name_start: int
    is_numbered: bool  # as in "Quận 6", which needs its title


class _Gazetteer(NamedTuple):
    prefixes: frozenset[_Tokens]  # of all names
    # The level and title of both units, by the names of a unit and of its parent.
    pairs: dict[tuple[_Tokens, _Tokens], tuple[tuple[AddressLevel, str], tuple[AddressLevel, str]]]


@cache
def _fold_token(token: str) -> str:
    """Ignore case, diacritics and leading zeros, in which spellings of one name differ."""
    return strip_marks(token.lower()).lstrip("0")


def _tokenize(text: str) -> _Tokens:
    return tuple(map(_fold_token, _TOKEN_PATTERN.findall(text)))


_TITLE_FORMS: dict[_Tokens, TitleForm] = {_tokenize(title): "full" for title in _ABBREVIATIONS}
_TITLE_FORMS.update({_tokenize(abbreviation): "abbreviated" for abbreviation in _ABBREVIATIONS.values()})


@cache
def _load_gazetteer() -> _Gazetteer:
    @cache
    def split_title(name: str) -> tuple[str, _Tokens]:
        match = _TITLE_PATTERN.fullmatch(name)
        return (match[1].capitalize(), _tokenize(match[2])) if match else ("", ())

    gazetteer = _Gazetteer(frozenset(), {})
    for unit in load_administrative_units(urban_only=False):
        (ward_title, ward), (district_title, district), (title, province) = map(split_title, unit[:3])
        level: AddressLevel = "province" if title == "Tỉnh" else "municipality"
        gazetteer.pairs[ward, district] = ("ward", ward_title), ("district", district_title)
        gazetteer.pairs[district, province] = ("district", district_title), (level, title)
    names = {name for pair in gazetteer.pairs for name in pair}
    return gazetteer._replace(prefixes=frozenset(name[: end + 1] for name in names for end in range(len(name))))


def find_units(text: str) -> list[UnitMention]:
    """Return the units in `text`, in order. A name counts only next to that of its parent or child unit."""
    gazetteer, matches = _load_gazetteer(), list(_TOKEN_PATTERN.finditer(text))
    tokens = tuple(_fold_token(match[0]) for match in matches)

    def list_names(start: int) -> list[_Tokens]:
        """Return the candidates that begin at the token `start`, longest first."""
        names: list[_Tokens] = []
        for end in range(start + 1, min(start + _MAX_NAME_TOKENS, len(tokens)) + 1):
            if tokens[start:end] not in gazetteer.prefixes:
                break
            names.insert(0, tokens[start:end])
        return names

    def create_mention(start: int, min_start: int, level: AddressLevel, title: str) -> UnitMention:
        title_start = next(i for i in range(max(start - 2, min_start), start + 1) if is_title(i, start))
        form = _TITLE_FORMS.get(tokens[title_start:start], "omitted")
        offsets = matches[title_start].start(), matches[start].start()
        return UnitMention(level, title, form, *offsets, is_numbered=tokens[start].isdigit())

    def is_title(start: int, end: int) -> bool:
        if start == end:
            return True
        # A house number's suffix ("12H") and a word before a comma ("Hà Tĩnh, ") are not titles.
        is_suffix = start > 0 and matches[start - 1].end() == matches[start].start() and end - start == 1
        gap = text[matches[end - 1].end() : matches[end].start()]
        return tokens[start:end] in _TITLE_FORMS and not gap.strip(". ") and not is_suffix

    mentions: dict[int, UnitMention] = {}  # by the index of the name's first token
    start = min_start = 0
    while start < len(tokens):
        candidates = (
            (end, parent_start, parent, units)
            for name in list_names(start)
            for end in [start + len(name)]
            for parent_start in range(end, min(end + 3, len(tokens)))
            for parent in list_names(parent_start)
            if (units := gazetteer.pairs.get((name, parent))) and is_title(end, parent_start)
        )
        for end, parent_start, _, units in candidates:
            pair = create_mention(start, min_start, *units[0]), create_mention(parent_start, end, *units[1])
            if not any(mention.is_numbered and mention.form == "omitted" for mention in pair):  # "12-6" is a date
                mentions.setdefault(start, pair[0])
                mentions[parent_start] = pair[1]
                start, min_start = parent_start, end
                break
        else:
            start += 1
    return list(mentions.values())


def estimate_min_length(text: str, configs: dict[AddressLevel, TitleConfig], quantile: float) -> int:
    """Return about the shortest length that `rewrite_titles` can give, much faster than it."""
    can_shorten = any(quantile < config.omitted + config.abbreviated for config in configs.values())
    return len(_ANY_TITLE_PATTERN.sub("", text) if can_shorten else text)


def rewrite_titles(text: str, configs: dict[AddressLevel, TitleConfig], quantile: float) -> str:
    """Write each unit's title in the form at `quantile`, which the units share so that a line is consistent."""
    for mention in reversed(find_units(text)):
        if not (config := configs.get(mention.level)):
            continue
        form: TitleForm = "abbreviated" if quantile < config.omitted + config.abbreviated else "full"
        if quantile < config.omitted:
            form = mention.form if mention.is_numbered else "omitted"
        if form != mention.form:
            titles = {"omitted": "", "abbreviated": f"{_ABBREVIATIONS[mention.title]}. ", "full": f"{mention.title} "}
            text = text[: mention.title_start] + titles[form] + text[mention.name_start :]
    return text
