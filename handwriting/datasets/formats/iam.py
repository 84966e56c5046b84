"""Reads the IAM database's lines.txt or words.txt, with the writers from its forms.txt."""

import re
from collections.abc import Iterator

from handwriting.datasets.labeled_line import InvalidRow, LabeledLine, Row
from handwriting.image.io import is_image_name
from handwriting.utils.storage import FileRange, StoragePath, list_files, list_names, read_text_lines

IAM_FILE_NAMES = ("lines.txt", "words.txt")

_FORM_ID_PATTERN = r"[a-z]\d\d-\d{3}[a-z]?"
_ROW_PATTERN = re.compile(
    rf"(?P<id>(?P<form>{_FORM_ID_PATTERN})-\d\d(?P<word>-\d\d)?)\s+(?P<state>ok|err)(?:\s+\S+){{6}}\s+(?P<text>.+)"
)


def _read_numbered_rows(path: StoragePath) -> Iterator[tuple[int, str]]:
    rows = enumerate(read_text_lines(path), 1)
    return ((row_number, row.strip()) for row_number, row in rows if row.strip() and row[0] != "#")


def is_iam_file(path: StoragePath) -> bool:
    """Return whether the first data row has IAM's format."""
    return bool(re.match(rf"{_FORM_ID_PATTERN}(-\d\d)+\s+(ok|err)\s", next(_read_numbered_rows(path), (0, ""))[1]))


def find_iam_image_directory(path: StoragePath) -> StoragePath | None:
    """Return the lines/ or words/ directory next to the label file or next to its parent, ascii/."""
    name = "words" if "word" in path.stem.lower() else "lines"
    return next((parent / name for parent in (path.parent, path.parent.parent) if name in list_names(parent)), None)


def read_iam(path: StoragePath) -> Iterator[Row]:
    """Yield the rows of lines.txt or words.txt."""
    files = list_files(find_iam_image_directory(path) or path.parent)
    images = {file.stem: file for file in files if is_image_name(file.name)}
    form_rows = _read_numbered_rows(path.with_name("forms.txt")) if "forms.txt" in list_names(path.parent) else ()
    writers = {cells[0]: cells[1] for _, row in form_rows if len(cells := row.split()) > 1}
    for row_number, row in _read_numbered_rows(path):
        source = f"{path}, row {row_number}"
        if not (match := _ROW_PATTERN.fullmatch(row)):
            yield InvalidRow(f"{source}: expected IAM's format of an id, 7 fields and a label; correct the row")
        elif match["word"] and match["state"] == "err":  # for a line, "err" only concerns its word segmentation
            yield InvalidRow(f"{source}: IAM marks this word as incorrectly segmented", is_fatal=False)
        elif image := images.get(match["id"]):
            text, writer = match["text"].replace("|", " "), writers.get(match["form"], "")
            yield LabeledLine(str(image), image.name, text, writer, FileRange(image), origin=f"{path} (IAM)")
        else:
            yield InvalidRow(f"{source}: there is no image {match['id']}.png; add it, or remove the row")
