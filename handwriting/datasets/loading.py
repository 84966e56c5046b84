"""Loads and validates a dataset in any supported format. Every skipped row is reported."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.pool import ThreadPool

from handwriting.datasets.formats.detection import read_rows
from handwriting.datasets.labeled_line import InvalidRow, LabeledLine, Row, spill_to_disk
from handwriting.datasets.split_names import TargetSplit, select_split
from handwriting.image.io import describe_line_defect
from handwriting.text.filtering import format_replacements, infer_alphabet, replace_lookalikes
from handwriting.unicode import MAX_ENCODING_ERROR_FRACTION, clean_text, describe_encoding_error
from handwriting.utils.errors import UserError
from handwriting.utils.storage import IO_THREAD_COUNT, StoragePath

MAX_LABEL_LENGTH = 1000

_MAX_LOGGED_ORIGINS = 5
_RECORD_OR_CELL_ERROR = re.compile(
    r"""\[?\s*\{\s*["']\w+["']\s*:.*|\[(["']).*\1\]|#(NAME\?|VALUE!|REF!|DIV/0!|N/A|NUM!|ERROR!)|\d[.,]\d+E\+\d\d"""
)
# Unbracketed placeholders are case-sensitive, because "empty" and "nan" are ordinary words.
_PLACEHOLDER_PATTERN = re.compile(
    r"UNREADABLE|ILLEGIBLE|EMPTY|TEMPORARY|NULL|NaN|待识别|#{3,}|%(?:NA|SC|math)%"
    r"|(?i:[\[<({_]+(?:empty|blank|none|null|na|n/a|no text)[\]>)}_]+"
    r"|.*[\[<{](?:unreadable|illegible|illisible|unleserlich|unclear|unk|gap/?)[\]>}].*)"
)

logger = logging.getLogger(__name__)


def _check_file_encodings(rows: Sequence[Row]) -> None:
    """Raise if many labels of one file are mis-encoded, because its other labels may then be undetectably wrong."""
    lines_by_origin = defaultdict(list)
    for row in rows:
        if isinstance(row, LabeledLine) and 0 < len(row.text) <= MAX_LABEL_LENGTH:
            lines_by_origin[row.origin].append(row)
    for lines in lines_by_origin.values():
        errors = [(line, message) for line in lines if (message := describe_encoding_error(line.text))]
        if len(errors) > MAX_ENCODING_ERROR_FRACTION * len(lines):
            line, message = errors[0]
            raise UserError(f"{line.source}: the label ({len(errors):,} of {len(lines):,} are affected) {message}")


def _validate_label(line: LabeledLine) -> InvalidRow | None:
    if len(line.text) > 4 * MAX_LABEL_LENGTH or len(text := clean_text(line.text)) > MAX_LABEL_LENGTH:
        return InvalidRow(f"{line.source}: the label has over {MAX_LABEL_LENGTH:,} characters; label single lines")
    if "\ufffd" in text:
        return InvalidRow(f"{line.source}: the label lost characters when it was saved (\ufffd); retype them")
    if message := describe_encoding_error(line.text):
        return InvalidRow(f"{line.source}: the label {message}")
    if _RECORD_OR_CELL_ERROR.fullmatch(text):
        cause = f"the label is a record or a spreadsheet error ({text[:20]})"
        return InvalidRow(f"{line.source}: {cause}; replace it with the plain transcription")
    if _PLACEHOLDER_PATTERN.fullmatch(text):
        return InvalidRow(f"{line.source}: '{text[:40]}' is a placeholder, not a transcription", is_fatal=False)
    return None


def _validate_row(row: Row) -> Row:
    """Clean the label and decode the image, so that a corrupt one is found before generation or training."""
    if isinstance(row, InvalidRow):
        return row
    if invalid_row := _validate_label(row):
        return invalid_row
    line = replace(row, text=clean_text(row.text), writer=clean_text(row.writer))
    try:
        defect = describe_line_defect(line.load_image_and_cache_signature())
    except UserError as error:
        return InvalidRow(str(error))
    return InvalidRow(f"{line.source}: {defect}", is_fatal=False) if defect else line


def _unify_spellings(lines: Sequence[LabeledLine], path: StoragePath) -> None:
    """Merge writer names that differ only in case, and replace homoglyphs in labels, in place."""
    writers = {writer.casefold(): writer for writer in sorted({line.writer for line in lines})}
    is_in_alphabet, replacement_counts = infer_alphabet(line.text for line in lines), Counter[str]()
    for line in lines:
        line.writer = writers[line.writer.casefold()]
        line.text = replace_lookalikes(line.text, is_in_alphabet, replacement_counts)
    if replacement_counts:
        logger.info("%s: read %s.", path, format_replacements(replacement_counts))


def _log_summary(path: StoragePath, lines: Sequence[LabeledLine]) -> None:
    lines_by_origin = defaultdict(list)
    for line in lines:
        lines_by_origin[line.origin or str(path)].append(line)
    for origin, group in list(lines_by_origin.items())[:_MAX_LOGGED_ORIGINS]:
        example = next((f'; {line.name} is "{line.text}"' for line in group if line.text), ", without labels")
        logger.info(f"Read {len(group):,} rows from {origin}{example}")
    if len(lines_by_origin) > _MAX_LOGGED_ORIGINS:
        logger.info(f"Read {len(lines):,} rows in total, from {len(lines_by_origin):,} sources.")


def _log_invalid_rows(path: StoragePath, messages: Sequence[str], row_count: int) -> None:
    if messages:
        details = "".join(f"\n  {clean_text(message)}" for message in messages)
        logger.warning(f"{path}: {len(messages):,} of {row_count:,} rows cannot be used:{details}")


def load_lines(path: StoragePath, split: TargetSplit = "train", *, skip_bad_rows: bool = False) -> list[LabeledLine]:
    """Load the labeled and unlabeled lines of a dataset.

    Args:
        path: A directory or label file. The suffix "#COLUMN" selects the label column.
        split: The split to load, if the dataset defines splits.
        skip_bad_rows: Log invalid rows and continue, instead of raising `UserError`.
    """
    all_rows = list(spill_to_disk(read_rows(path, split)))
    split_rows = select_split(all_rows, [row.split_name for row in all_rows], split, path)
    _check_file_encodings(split_rows)
    with ThreadPool(IO_THREAD_COUNT) as pool:
        rows = list(pool.imap(_validate_row, split_rows, chunksize=8))
    if not rows:
        raise UserError(f"{path}: contains no images of handwriting; docs/data.md lists the supported formats")
    invalid_rows = [row for row in rows if isinstance(row, InvalidRow)]
    lines = [row for row in rows if isinstance(row, LabeledLine)]
    if not lines:  # the rows probably share one cause, so a list would only repeat it
        raise UserError(f"{path}: none of its {len(rows):,} rows can be used. The first is {invalid_rows[0].message}")
    errors = [] if skip_bad_rows else [row.message for row in invalid_rows if row.is_fatal]
    if len(errors) == 1:
        raise UserError(f"{errors[0]}; --skip-bad-rows skips it")
    _log_invalid_rows(path, [row.message for row in invalid_rows], len(rows))
    if errors:
        raise UserError(f"{path}: correct the {len(errors):,} rows above, or add --skip-bad-rows to skip them")
    _unify_spellings(lines, path)
    _log_summary(path, lines)
    return lines


def load_labeled_lines(
    path: StoragePath, split: TargetSplit = "train", *, skip_bad_rows: bool = False
) -> list[LabeledLine]:
    """Return the result of `load_lines` without its unlabeled lines, which are logged."""
    lines = load_lines(path, split, skip_bad_rows=skip_bad_rows)
    messages = [f"{line.source}: has no label; add one" for line in lines if not line.text]
    if len(messages) == len(lines):
        raise UserError(
            f"{path}: has images, but no labels were found; pass the label file, add a labels.tsv "
            "(see docs/data.md), or pass the images as --styles"
        )
    _log_invalid_rows(path, messages, len(lines))
    return [line for line in lines if line.text]
