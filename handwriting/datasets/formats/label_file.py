"""Logic that all label files share: column selection, other trainers' label encodings, and conversion to rows."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import PureWindowsPath
from typing import NamedTuple

import regex

from handwriting.datasets.formats.image_lookup import ImageFinder
from handwriting.datasets.labeled_line import InvalidRow, LabeledLine, Row
from handwriting.datasets.split_names import get_directory_splits, parse_split_name
from handwriting.image.io import is_image_name
from handwriting.unicode import clean_text
from handwriting.utils.errors import UserError
from handwriting.utils.storage import FileRange, StoragePath, list_names

# Normalized column headings, in order of preference.
_IMAGE_HEADINGS = (
    *("file", "filename", "image", "imagepath", "imagefile", "imagename", "filepath", "path", "img", "imgpath"),
    *("imgname", "imageurl", "imageid", "ocr"),
)
_TEXT_HEADINGS = ("text", "transcription", "transcript", "groundtruth", "gt", "sentence", "identity", "txt", "label")
_QUALIFIED_TEXT_HEADING = re.compile(
    r"(?:correct|corrected|fixed|true|gold|gt|groundtruth|final|verified|reviewed|manual|human)"
    r"(?:text|label|transcription|transcript)?"
    r"|(?:text|label|transcription)(?:correct|corrected|fixed|true|gold|gt|final|verified|\d)|truth|correction"
)
_FALLBACK_TEXT_HEADINGS = ("words", "word", "suffix", "caption", "labels")  # only if no other text column exists
_WRITER_HEADINGS = ("writer", "writerid", "author", "authorid", "sid", "wid")
_SPLIT_HEADINGS = ("split", "set", "subset", "partition", "splitname", "datasplit", "usage", "phase", "part", "dataset")
_SPLIT_BY_FLAG_HEADING = {
    **dict.fromkeys(("istest", "holdout", "isholdout"), "test"),
    **dict.fromkeys(("isvalid", "isval"), "validation"),
}
_TRUE_VALUES = ("1", "true", "yes", "y", "x")

_SPACE_TOKENS = ("<space>", "<sp>", "{space}")
_CHARACTER_TOKEN = regex.compile(r"\X|<\w+>|\{\w+\}")
_ID_ROW = re.compile(r"(?:(?P<writer>[\w-]+),)?(?P<name>[^\s,;|]+)(?:[ \t]+(?P<text>[^\t]*))?")
_MJSYNTH_STEM = re.compile(r"\d+_(?P<word>.+)_(?P<index>\d+)")
_LEXICON_FILE = re.compile(r"(lexicon|vocab|classes|dict|char_std).*\.txt", re.IGNORECASE)
_MAX_PROBED_ROWS = 20


class Entry(NamedTuple):
    """A parsed row of a label file, before its image is looked up."""

    position: str  # such as "row 3"
    image_name: str
    text: str
    writer: str = ""
    split_name: str = ""


class Columns(NamedTuple):
    """The headings of the columns that are read."""

    image: str
    text: str
    writer: str | None
    split_name: str | None

    def format_roles(self) -> str:
        """Return a description such as "image: 'file', label: 'text'"."""
        roles = zip(("image", "label", "writer", "split"), self, strict=True)
        return ", ".join(f"{role}: '{heading.strip()}'" for role, heading in roles if heading)

    def parse_split_cell(self, cell: str) -> str:
        """Return the split that a cell of the split column names, or else the cleaned cell."""
        cell = clean_text(cell)
        if flagged_split := _SPLIT_BY_FLAG_HEADING.get(_normalize_heading(self.split_name or "")):
            return flagged_split if cell.lower() in _TRUE_VALUES else ""
        return parse_split_name(cell) or cell


@lru_cache(maxsize=1024)
def _normalize_heading(heading: str) -> str:
    return re.sub(r'[\s_"-]', "", clean_text(heading).lower())


def _find_headings(headings: Sequence[str], names: Iterable[str]) -> list[str]:
    return [heading for name in names for heading in headings if _normalize_heading(heading) == name]


def _find_text_headings(headings: Sequence[str], text_column: str) -> list[str]:
    if text_column:
        return _find_headings(headings, [_normalize_heading(text_column)])
    qualified = [heading for heading in headings if _QUALIFIED_TEXT_HEADING.fullmatch(_normalize_heading(heading))]
    matches = list(dict.fromkeys(_find_headings(headings, _TEXT_HEADINGS) + qualified))
    return matches or _find_headings(headings, _FALLBACK_TEXT_HEADINGS)


def is_header(headings: Sequence[str], text_column: str = "") -> bool:
    """Return whether `headings` include an image column and a label column, which `text_column` may name."""
    return bool(_find_headings(headings, _IMAGE_HEADINGS) and _find_text_headings(headings, text_column))


def select_columns(
    headings: Sequence[str], source: object, get_values: Callable[[str], Iterable[object]], text_column: str = ""
) -> Columns | None:
    """Assign roles to `headings`, or return None if they are no header. Raise if two label columns disagree."""
    if not is_header(headings, text_column):
        return None
    image_heading = _find_headings(headings, _IMAGE_HEADINGS)[0]
    text_headings = _find_text_headings(headings, text_column)
    for heading in (image_heading, *text_headings):
        if len(_find_headings(headings, [_normalize_heading(heading)])) > 1:
            raise UserError(f"{source}: two columns are named '{heading}'; remove one")
    if len(text_headings) > 1:
        labels = {heading: [clean_text(str(cell or "")) for cell in get_values(heading)] for heading in text_headings}
        text_headings = [heading for heading in text_headings if any(labels[heading])] or text_headings
        if other := next((heading for heading in text_headings if labels[heading] != labels[text_headings[0]]), None):
            raise UserError(
                f"{source}: the labels could be in '{text_headings[0]}' or in '{other}', which differ; "
                f"choose by adding the column to the path, as in '{source}#{other.strip()}'"
            )
    writer_heading = next(iter(_find_headings(headings, _WRITER_HEADINGS)), None)
    columns = Columns(image_heading, text_headings[0], writer_heading, None)
    for heading in _find_headings(headings, (*_SPLIT_HEADINGS, *_SPLIT_BY_FLAG_HEADING)):
        candidate = columns._replace(split_name=heading)
        if any(parse_split_name(candidate.parse_split_cell(cell)) for cell in set(map(str, get_values(heading)))):
            return candidate
    return columns


def parse_id_list(path: StoragePath, lines: Sequence[str]) -> list[Entry] | None:
    """Parse rows of "ID TEXT" (PyLaia, Kaldi) or "WRITER,ID TEXT" (GANwriting, One-DM). Return None for others."""
    entries = []
    for line_number, line in enumerate(lines, 1):
        if line.strip():
            if not (match := _ID_ROW.fullmatch(line.strip())):
                return None
            entries.append(Entry(f"row {line_number}", match["name"], match["text"] or "", match["writer"] or ""))
    probed = entries[:_MAX_PROBED_ROWS]
    has_file_names = any(is_image_name(entry.image_name) and not entry.writer for entry in probed)
    if has_file_names or not any(entry.text for entry in probed):
        return None
    alternatives = [entries]
    if all(entry.writer for entry in entries):  # each writer may have a directory, and ids may recur across them
        alternatives.insert(0, [entry._replace(image_name=f"{entry.writer}/{entry.image_name}") for entry in entries])
    for candidates in alternatives:
        images = ImageFinder().find_images(path, [entry.image_name for entry in candidates[:_MAX_PROBED_ROWS]])
        if 2 * images.count(None) < len(images):
            return candidates
    return None


def _join_tokens(path: StoragePath, entries: Sequence[Entry], *, is_space_separated: bool) -> list[Entry] | None:
    token_rows = [entry.text.split() for entry in entries]
    is_tokenized = all(_CHARACTER_TOKEN.fullmatch(token) for tokens in token_rows for token in tokens)
    if not (is_tokenized and any(len(tokens) > 1 for tokens in token_rows)):
        return None
    if not any(token.lower() in _SPACE_TOKENS for tokens in token_rows for token in tokens):
        if not is_space_separated:
            return None
        if not any("syms.txt" in list_names(directory) for directory in (path.parent, path.parent.parent)):
            raise UserError(
                f"{path}: the spaces between its characters could be handwritten or could separate tokens; for tokens, "
                "put PyLaia's syms.txt beside it, and otherwise use tabs and the headings 'file' and 'text'"
            )
    return [
        entry._replace(text="".join(" " if token.lower() in _SPACE_TOKENS else token for token in tokens))
        for entry, tokens in zip(entries, token_rows, strict=True)
    ]


def _resolve_indices(path: StoragePath, entries: Sequence[Entry], *, is_space_separated: bool) -> list[Entry] | None:
    if not (entries and all(entry.text.replace(" ", "").isdecimal() for entry in entries)):
        return None
    words = [
        match["word"]
        for entry in entries
        if (match := _MJSYNTH_STEM.fullmatch(PureWindowsPath(entry.image_name).stem))
        and match["index"] == entry.text.strip()
    ]
    lexicons = sorted(filter(_LEXICON_FILE.fullmatch, list_names(path.parent)))
    # MJSynth's lexicon is lowercase, so the label is taken from the file name.
    if len(words) == len(entries) and (lexicons or len(set(words)) > 1):
        return [entry._replace(text=word) for entry, word in zip(entries, words, strict=True)]
    if lexicons and is_space_separated:
        raise UserError(
            f"{path}: its numbers could be the labels or indices into {lexicons[0]}; "
            "use tabs, the headings 'file' and 'text', and the labels themselves"
        )
    return None


def decode_labels(path: StoragePath, entries: list[Entry], *, is_space_separated: bool) -> list[Entry]:
    """Convert lexicon indices (MJSynth) and character tokens (PyLaia) to text. Other labels are unchanged."""
    return (
        _resolve_indices(path, entries, is_space_separated=is_space_separated)
        or _join_tokens(path, entries, is_space_separated=is_space_separated)
        or entries
    )


def resolve_entries(label_file: StoragePath, entries: Sequence[Entry | InvalidRow], description: str) -> Iterator[Row]:
    """Look up the image of each entry. `description` names the columns or the format in the loading summary."""
    valid_entries = [entry for entry in entries if isinstance(entry, Entry)]
    names = [entry.image_name.strip() for entry in valid_entries]
    images = dict(zip(valid_entries, ImageFinder().find_images(label_file, names), strict=True))
    split_names = [entry.split_name for entry in valid_entries]
    splits = dict(zip(valid_entries, split_names if any(split_names) else get_directory_splits(names), strict=True))
    origin, labels_by_image = f"{label_file} ({description})", defaultdict(set)
    for valid_entry, image in images.items():
        labels_by_image[image].add(clean_text(valid_entry.text))
    for entry in entries:
        if isinstance(entry, InvalidRow):
            yield entry
            continue
        name, image, split_name = entry.image_name.strip(), images[entry], splits[entry]
        if image and len(labels_by_image[image] - {""}) <= 1:
            source = f"{label_file.name}, {entry.position}, {image}"
            yield LabeledLine(
                source, name, entry.text, entry.writer, FileRange(image), split_name=split_name, origin=origin
            )
            continue
        if image:
            message = f"another row has a different label for {name}; remove the wrong one"
        else:
            cause = f"there is no image {name[:200]}, or several match" if name else "the file name is empty"
            message = f"{cause}; correct the row, or put the label file beside its images"
        yield InvalidRow(f"{label_file}, {entry.position}: {message}", split_name=split_name)
