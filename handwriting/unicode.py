"""Unicode handling: diacritic decomposition, text cleaning, case mapping and detection of encoding errors."""

import textwrap
import unicodedata
from functools import cache

import ftfy
import regex

ACUTE = "\u0301"
BAR = "\u0335"
CARON = "\u030c"
CEDILLA = "\u0327"
CIRCUMFLEX = "\u0302"
COMMA_ABOVE = "\u0312"
COMMA_ABOVE_RIGHT = "\u0315"
COMMA_BELOW = "\u0326"
DOT_ABOVE = "\u0307"
DOT_BELOW = "\u0323"
GRAVE = "\u0300"
HOOK = "\u0309"
HORN = "\u031b"
OGONEK = "\u0328"
TILDE = "\u0303"
TONES = (ACUTE, GRAVE, HOOK, TILDE, DOT_BELOW)
MARKS_BELOW = (DOT_BELOW, COMMA_BELOW)  # not attached to the base letter

_EUROPEAN_LOWERCASE = "àáâãäåāăąæçćĉċčďđðèéêëēėęěĝğġģĥħìíîïīįĵķĺļľłñńņňŋòóôõöőōøœŕřśŝşšșţťțŧþùúûüūŭůűųẁẃẅŵỳýÿŷźżž"
EUROPEAN_LETTERS = _EUROPEAN_LOWERCASE + _EUROPEAN_LOWERCASE.upper() + "ßıİ"  # those that are not in ASCII

UNSUPPORTED_SCRIPT_MESSAGE = "belong to a script that needs shaping or runs right to left, which is not supported"
# Above this fraction of lines, the whole file counts as corrupt, including lines such as "Hu?" that pass the check.
MAX_ENCODING_ERROR_FRACTION = 0.05

_VARIANTS = str.maketrans({"‘": "'", "’": "'", "“": '"', "”": '"', "—": "–", "…": "...", "Ð": "Đ"})
_BARRED_LETTERS = {"đ": "d" + BAR, "Đ": "D" + BAR}  # Unicode defines no decomposition for these
_SHAPED_SCRIPTS = (
    "Devanagari Bengali Gurmukhi Gujarati Oriya Tamil Telugu Kannada Malayalam Sinhala Thai Lao Tibetan Myanmar Khmer "
    "Mongolian Balinese Javanese Cham Tai_Tham"
)
_COMPLEX_SCRIPT_PATTERN = regex.compile(
    "|".join([r"\p{Bidi_Class=R}|\p{Bidi_Class=AL}", *(rf"\p{{{script}}}" for script in _SHAPED_SCRIPTS.split())])
)
_INVISIBLE_PATTERN = regex.compile(r"(?V1)[[\p{Cc}\p{Cf}\p{Default_Ignorable_Code_Point}]--\s]")
_DOTTED_I_LANGUAGES = ("tr", "az", "crh", "tt")
_GREEK_ACCENT_PATTERN = regex.compile(r"(?<=\p{Greek}\u0308?)\u0301")
_WORD_PATTERN = regex.compile(r"\p{L}[\p{L}\p{M}]*(?:['’]\p{L}[\p{L}\p{M}]*)*")
_URL_QUERY_PATTERN = regex.compile(r"\?\w+=")
_REPLACED_LETTER_PATTERN = regex.compile(r"\p{L}\?+\p{Ll}|\p{Lu}\?+\p{Lu}(?!\p{Ll})|(?<!\S)\?+\p{Ll}|^[? ]*\?\?[? ]*$")


@cache
def split_letter(letter: str) -> str:
    """Return the base of `letter` followed by its marks, tone last: "ệ" gives "e", circumflex, dot below."""
    base, *marks = list(_BARRED_LETTERS.get(letter) or unicodedata.normalize("NFD", letter))
    if not all(unicodedata.combining(mark) for mark in marks):
        return letter  # Hangul syllables decompose into letters, not marks
    return base + "".join(sorted(marks, key=TONES.__contains__))


def get_written_marks(base: str, marks: str) -> str:
    """Return the form that `marks` take on `base`: the caron of ď is an apostrophe, the cedilla of ņ a comma."""
    if marks == CARON and base in "dltL":
        return COMMA_ABOVE_RIGHT
    if marks == CEDILLA and base in "gGkKlLnNrR":
        return COMMA_ABOVE if base == "g" else COMMA_BELOW
    return marks


def decompose(text: str) -> str:
    """Apply `split_letter` to every character of `text`."""
    return "".join(map(split_letter, text))


def compose(symbols: str) -> str:
    """Invert `decompose`. A bar on any letter other than d or D is dropped."""
    for letter, decomposed in _BARRED_LETTERS.items():
        symbols = symbols.replace(decomposed, letter)
    return unicodedata.normalize("NFC", symbols.replace(BAR, ""))


def fold_variants(text: str) -> str:
    """Map characters that are indistinguishable in handwriting, such as curly and straight quotes, to one form."""
    return text.translate(_VARIANTS)


def strip_marks(text: str) -> str:
    """Remove all diacritics from `text`."""
    return "".join(split_letter(letter)[0] for letter in text)


def find_complex_script_characters(text: str) -> list[str]:
    """Return the characters of `text` that require shaping or right-to-left layout."""
    return _COMPLEX_SCRIPT_PATTERN.findall(text)


def clean_text(text: str) -> str:
    """Remove invisible characters, collapse whitespace and normalize to NFC."""
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE_PATTERN.sub("", text).split()))


def wrap_text(text: str, max_length: int) -> list[str]:
    """Wrap `text` at spaces. A word is split only if it is longer than `max_length`."""
    if len(text) <= max_length:
        return [text]
    return [line.strip() for line in textwrap.wrap(text, max_length, break_on_hyphens=False)]


def to_upper(text: str, language: str) -> str:
    """Convert `text` to uppercase by the rules of `language`."""
    if language in _DOTTED_I_LANGUAGES:
        text = text.replace("i", "İ")
    if language == "el":  # uppercase Greek has no accents
        return unicodedata.normalize("NFC", _GREEK_ACCENT_PATTERN.sub("", unicodedata.normalize("NFD", text.upper())))
    return text.upper()


def to_lower(text: str, language: str) -> str:
    """Convert `text` to lowercase by the rules of `language`."""
    if language in _DOTTED_I_LANGUAGES:
        text = text.replace("I", "ı")
    return text.replace("İ", "i").lower()


def to_title(text: str, language: str) -> str:
    """Capitalize each word. Unlike in `str.title`, an apostrophe does not start a word: "İzmir'de", "Don't"."""
    return _WORD_PATTERN.sub(lambda match: capitalize_word(match[0], language), text)


def capitalize_word(word: str, language: str) -> str:
    """Capitalize `word` by the rules of `language`."""
    word = to_lower(word, language)
    if language in _DOTTED_I_LANGUAGES and word.startswith("i"):
        return "İ" + word[1:]
    if language == "nl" and word.startswith("ij"):
        return "IJ" + word[2:]
    return word[:1].title() + word[1:]


def is_mojibake(text: str) -> bool:
    """Return whether `text` is UTF-8 that was decoded with a legacy code page."""
    # restore_byte_a0 would misread the Vietnamese "XÃ " as a corrupt "Xà".
    return not text.isascii() and ftfy.fix_encoding(text, restore_byte_a0=False, fix_c1_controls=False) != text


def describe_encoding_error(text: str) -> str:
    """Return a message with the cause of the encoding error in `text` and its fix, or "" if there is none."""
    if "?" in text and _REPLACED_LETTER_PATTERN.search(_URL_QUERY_PATTERN.sub(" ", text)):
        return (
            f"has an encoding error: '?' replaced letters when it was saved in a legacy code page ({text[:40]}); "
            "save the original again as UTF-8 (in Excel, as CSV UTF-8)"
        )
    if is_mojibake(text):
        return (
            f"has an encoding error: UTF-8 was opened as a legacy code page and saved again ({text[:40]}); "
            "use the original file, or import it as UTF-8"
        )
    return ""
