"""Reads label tables from delimited text files and Excel workbooks, with or without a header."""

import csv
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import pairwise, product
from typing import Any

from handwriting.datasets.formats.label_file import (
    Columns,
    Entry,
    decode_labels,
    is_header,
    parse_id_list,
    resolve_entries,
    select_columns,
)
from handwriting.datasets.labeled_line import InvalidRow, Row
from handwriting.datasets.split_names import parse_split_name
from handwriting.image.io import IMAGE_SUFFIXES, is_image_name
from handwriting.utils.errors import UserError
from handwriting.utils.storage import MAX_MEGABYTES, FileRange, StoragePath, check_file_size, read_text_lines

_MAX_TITLE_ROWS = 20
_SEPARATORS = "\t,;|"
_QUOTED_OR_PREFIXED = re.compile(r'".*"|[-:=] .*')
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')
_IMAGE_SUFFIX = rf"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
_SEPARATOR_AFTER_IMAGE = re.compile(rf'(?<=\S){_IMAGE_SUFFIX}"?(?: *([{_SEPARATORS}])| +(?=\S))', re.IGNORECASE)
_SEPARATOR_BEFORE_IMAGE = re.compile(rf"([{_SEPARATORS}])[^{_SEPARATORS}]*{_IMAGE_SUFFIX}\W*$", re.IGNORECASE)
_WRITER_ID = re.compile(r"(writer|author|scribe|hand|user|person|wid|w)[\W_]?\d+", re.IGNORECASE)
_SPLIT_CELLS = {"", "train", "training", "trainval", "val", "valid", "validation", "dev", "test", "testing", "holdout"}
_EASYOCR_HEADER = "filename,words"

_NO_TABLE_MESSAGE = "no row has an image name or the headings 'file' and 'text'; add that header"
_UNKNOWN_HEADER_MESSAGE = "its header has no columns 'file' and 'text'; rename the columns, or remove the header"
_LINE_BREAK_MESSAGE = "a line break splits the label in two; remove it"

type _Table = list[tuple[int, list[str]]]  # each row's number in the file, and its cells


def _is_header_row(cells: Sequence[str], text_column: str) -> bool:
    return is_header(cells, text_column) and not any(is_image_name(cell.strip()) for cell in cells)


def _find_header(lines: list[str], text_column: str) -> tuple[int, str] | None:
    """Return the header's line index and its separator."""
    for separator, (index, line) in product(_SEPARATORS, enumerate(lines[:_MAX_TITLE_ROWS])):
        if _is_header_row(line.split(separator), text_column):
            return index, separator
    return None


def _count_filled_cells(line: str, separator: str) -> int:
    return sum(bool(cell.strip()) for cell in next(csv.reader([line], delimiter=separator), ()))


def _find_first_data_row(lines: list[str], path: StoragePath) -> tuple[int, str]:
    """Return the index of the first line with an image name, and the separator next to that name."""
    for index, line in enumerate(lines[:_MAX_TITLE_ROWS]):
        if match := _SEPARATOR_AFTER_IMAGE.search(line) or _SEPARATOR_BEFORE_IMAGE.search(line):
            separator = "\t" if "\t" in line.strip() else match[1] or " "
            previous = next((row for row in reversed(lines[:index]) if row.strip(f"{separator} \n")), "")
            if any(map(is_image_name, map(str.strip, lines[:index]))):
                raise UserError(f"{path}: its first image has no label; add one, or remove the row")
            if separator != " " and _count_filled_cells(previous, separator) == _count_filled_cells(line, separator):
                raise UserError(f"{path}: {_UNKNOWN_HEADER_MESSAGE}")
            return index, separator
    raise UserError(f"{path}: {_NO_TABLE_MESSAGE}")


def _remove_spreadsheet_quoting(table: _Table, path: StoragePath) -> _Table:
    """Treat quotation marks as part of the labels, unless the whole table shows that a spreadsheet added them."""
    quoted = [(row_number, cell) for row_number, cells in table for cell in cells if '"' in cell]
    if not quoted or not all(_QUOTED_CELL.fullmatch(cell) for _, cell in quoted):
        return table
    has_escapes = any('""' in cell[1:-1] for _, cell in quoted)
    has_quoted_names = any(cells[0].startswith('"') for _, cells in table[:2])
    if has_escapes or has_quoted_names:
        return [
            (row_number, [cell[1:-1].replace('""', '"') if '"' in cell else cell for cell in cells])
            for row_number, cells in table
        ]
    # Excel quotes exactly the cells that contain a comma, so any other pattern is handwritten.
    if any(('"' in cell) != ("," in cell) for _, cells in table for cell in cells):
        return table
    raise UserError(
        f"{path}, row {quoted[0][0]}: cannot tell whether the quotation marks around the label are handwritten; "
        'remove them if a spreadsheet added them, and otherwise write them as """text"""'
    )


def _split_cells(lines: list[str], start: int, separator: str, path: StoragePath) -> _Table:
    if separator in "\t |":
        rows = (line.rstrip("\n").split(separator, 1 if separator == " " else -1) for line in lines[start:])
        table = [(row_number, cells) for row_number, cells in enumerate(rows, start + 1) if "".join(cells).strip()]
        for (row_number, cells), (_, next_cells) in pairwise(table):
            if next_cells[0].count('"') % 2 and any(cell[:1] == '"' and cell.count('"') % 2 for cell in cells):
                raise UserError(f"{path}, row {row_number}: {_LINE_BREAK_MESSAGE}")
        return table if separator == " " else _remove_spreadsheet_quoting(table, path)
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    try:
        return [(start + reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        raise UserError(
            f"{path}, row {start + reader.line_num}: invalid quoting ({error}); save it with tabs and no added quotes"
        ) from None


def _split_easyocr_cells(lines: list[str], start: int, path: StoragePath) -> _Table:
    """Split each row at its first comma, as EasyOCR's trainer does, unless the file is a valid two-column CSV."""
    with suppress(UserError):
        table = _split_cells(lines, start, ",", path)
        if all(len(cells) <= 2 and "\n" not in cells[-1] for _, cells in table):
            return table
    rows = enumerate(lines[start:], start + 1)
    table = [(row_number, line.rstrip("\n").split(",", 1)) for row_number, line in rows if line.strip(", \n")]
    for row_number, cells in table:
        if "," in cells[-1] and _QUOTED_CELL.fullmatch(cells[-1]):
            raise UserError(
                f"{path}, row {row_number}: the quotation marks could be handwritten or CSV quoting, which other rows "
                "lack; quote every label that contains a comma, or none"
            )
    return table


def _check_unquoted_separators(
    lines: list[str], start: int, separator: str, columns: Columns, path: StoragePath
) -> None:
    """Raise if the cell after a label could be the rest of that label."""
    reader = csv.reader(lines[start:], delimiter=separator)
    header = next(reader)
    headings = [heading.strip(' "') for heading in header]
    index = headings.index(columns.text.strip(' "'))
    if index + 1 >= len(header) or not headings[index + 1] or header[index + 1].startswith(" "):
        return
    table = [(start + reader.line_num, cells) for cells in reader if "".join(cells[index:]).strip()]
    # A program writes every cell and quotes separators, so rows of varying length indicate manual editing.
    is_manual = any(len(cells) <= index + 1 for _, cells in table) and headings[index + 1] not in columns
    for row_number, cells in table:
        if len(cells) > index + 1 and (next_cell := cells[index + 1]).strip() and not cells[index].startswith(" "):
            is_quoted = f'"{separator}' in lines[row_number - 1]
            if not is_quoted and (is_manual or next_cell.startswith(" ")):
                raise UserError(
                    f"{path}, row {row_number}: the label could be '{cells[index]}' or "
                    f"'{cells[index]}{separator}{next_cell}'; put quotation marks around it"
                )


def _infer_label_and_writer(second: list[str], third: list[str]) -> list[str] | None:
    """Return the headings of the two columns after the file name, or None if either could be the label."""
    second_has_ids, third_has_ids = (all(map(_WRITER_ID.fullmatch, filter(None, cells))) for cells in (second, third))
    if set(map(str.lower, third)) <= _SPLIT_CELLS:
        return None if second_has_ids else ["text", "split"]
    if second_has_ids != third_has_ids:
        return ["writer", "text"] if second_has_ids else ["text", "writer"]
    # Writer names repeat, and are shorter than labels.
    is_shorter = max(map(len, third)) < max(map(len, second))
    has_repeats = len(set(third)) < len(set(second)) and 2 * len(set(third)) <= len(third)
    has_phrases = any(" " in cell for cell in second) and not any(" " in cell for cell in third)
    is_numbered = all(re.fullmatch(r"\D*\d+", cell) for cell in second)
    is_unambiguous = (has_repeats or (has_phrases and len(set(second)) == len(second))) and not is_numbered
    return ["text", "writer"] if is_shorter and is_unambiguous else None


def _infer_header(table: _Table, separator: str, path: StoragePath) -> list[str]:
    """Recognize file and text in either order, optionally with a writer, a split, or PaddleOCR's width and height."""
    row_lengths = [max(length for length, cell in enumerate(cells, 1) if cell.strip()) for _, cells in table]
    column_count = max(2, Counter(row_lengths).most_common(1)[0][0])
    first_row = [cell.strip() for cell in table[0][1]]
    header = ["file", "text"] if is_image_name(first_row[0]) else ["text", "file"]
    # If some cell contains a quoted separator, no unquoted one splits a label.
    has_reliable_cells = separator == "\t" or any(separator in cell for _, cells in table for cell in cells)
    if any(map(is_image_name, first_row[:2])):
        if column_count == 2:
            return header
        if has_reliable_cells and column_count == 4 and all(cell.isdecimal() for cell in first_row[2:4]):
            return [*header, "width", "height"]
        second, third = (
            ["".join(cells[index : index + 1]).strip() for _, cells in table] for index in (header.index("text"), 2)
        )
        if has_reliable_cells and column_count == 3 and (headings := _infer_label_and_writer(second, third)):
            return [headings[0] if heading == "text" else heading for heading in header] + headings[1:]
    candidates = " or ".join(repr(cell[:30]) for cell in first_row[:column_count] if not is_image_name(cell))
    raise UserError(
        f"{path}, row {table[0][0]}: cannot tell which of its {column_count} cells is the label ({candidates}); add a "
        "header with 'file', 'text' and any other columns, and quote each label that contains the separator"
    )


def _create_missing_column_error(path: StoragePath, text_column: str) -> UserError:
    return UserError(f"{path}: has no header with the columns 'file' and '{text_column}'; check the name")


def _parse_table(
    table: _Table, separator: str, path: StoragePath, text_column: str
) -> tuple[list[Entry], Columns, str]:
    """Return the entries, their columns, and a description of the columns for the loading summary."""
    has_header = _is_header_row(table[0][1], text_column)
    header, table = (list(table[0][1]), table[1:]) if has_header else (_infer_header(table, separator, path), table)
    while not header[-1].strip():
        header.pop()
    records = [dict(zip(header, cells, strict=False)) for _, cells in table]
    columns = select_columns(header, path, lambda heading: (record.get(heading) for record in records), text_column)
    if not columns:
        raise _create_missing_column_error(path, text_column)
    entries = []
    for (row_number, cells), record in zip(table, records, strict=True):
        image_name, text, writer, split_cell = (record.get(column, "") if column else "" for column in columns)
        is_split_inside_quotes = text.count('"') % 2 and "".join(cells).count('"') % 2 == 0
        # This raises instead of returning an InvalidRow, because other labels may be split undetectably.
        if is_split_inside_quotes or any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(
                f"{path}, row {row_number}: a separator splits the label in two, or a column has no heading; "
                "correct the row or the header, or save the file from a spreadsheet"
            )
        if "\n" in text.strip():  # also caused by an unclosed quotation mark
            raise UserError(f"{path}, row {row_number}: {_LINE_BREAK_MESSAGE}")
        entries.append(Entry(f"row {row_number}", image_name, text, writer, columns.parse_split_cell(split_cell)))
    return entries, columns, columns.format_roles() if has_header else f"no header, read as {', '.join(header)}"


def read_delimited(path: StoragePath, text_column: str = "") -> Iterator[Row]:
    """Read a table whose separator is a tab, comma, semicolon, vertical bar or space."""
    lines = read_text_lines(path)
    header_position = _find_header(lines, text_column)
    if text_column and not header_position:
        raise _create_missing_column_error(path, text_column)
    if not header_position and (entries := parse_id_list(path, lines)):
        description = f"no header, read as {'writer, ' if entries[0].writer else ''}id, text"
        return resolve_entries(path, decode_labels(path, entries, is_space_separated=True), description)
    start, separator = header_position or _find_first_data_row(lines, path)
    is_easyocr = lines[start].strip() == _EASYOCR_HEADER
    table = _split_easyocr_cells(lines, start, path) if is_easyocr else _split_cells(lines, start, separator, path)
    entries, columns, description = _parse_table(table, separator, path, text_column)
    if header_position and separator in ",;":
        _check_unquoted_separators(lines, start, separator, columns, path)
    labels = (entry.text.strip() for entry in entries)
    if separator in "\t |" and len(entries) > 1 and all(map(_QUOTED_OR_PREFIXED.fullmatch, labels)):
        raise UserError(
            f"{path}: cannot tell whether the punctuation at the start of every label is handwritten; "
            "remove it, or provide the labels as JSON"
        )
    return resolve_entries(path, decode_labels(path, entries, is_space_separated=separator == " "), description)


class _ConvertedCell(str):
    """A value whose original text Excel has discarded, such as "25/7" stored as a date."""

    __slots__ = ()


def _format_cell(cell: Any) -> str:
    if cell.value is None:
        return ""
    if isinstance(cell.value, str) and cell.data_type != "e":
        return cell.value
    if type(cell.value) is int and cell.number_format in ("General", "0", "@"):
        return str(cell.value)
    return _ConvertedCell(cell.value)


def _read_sheets(path: StoragePath) -> dict[str, _Table]:
    """Return the non-empty rows of each visible sheet."""
    import openpyxl  # slow to import, and most runs do not need it

    check_file_size(path)
    content, sheets = io.BytesIO(FileRange(path).read()), {}
    try:
        if sum(member.file_size for member in zipfile.ZipFile(content).infolist()) > MAX_MEGABYTES * 1_000_000:
            raise ValueError(f"it decompresses to over {MAX_MEGABYTES} MB")
        with (
            warnings.catch_warnings(action="ignore"),  # about unsupported styles and extensions
            closing(openpyxl.load_workbook(content, read_only=True, data_only=True)) as workbook,
        ):
            for sheet in workbook.worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # some programs store a wrong size
                    rows = enumerate((list(map(_format_cell, row)) for row in sheet.iter_rows()), 1)
                    sheets[sheet.title] = [(row_number, cells) for row_number, cells in rows if "".join(cells).strip()]
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, OSError, SyntaxError) as error:
        raise UserError(f"{path}: not a readable workbook ({error}); save it again, or as CSV UTF-8") from None
    return sheets


def _find_label_table(sheet: _Table, path: StoragePath, text_column: str) -> _Table:
    """Return the rows from the header or the first image name on, without empty columns on the left."""
    for start, (_, cells) in enumerate(sheet[:_MAX_TITLE_ROWS]):
        if _is_header_row(cells, text_column) or any(is_image_name(cell.strip()) for cell in cells):
            if start and not is_header(cells, text_column) and sum(map(bool, sheet[start - 1][1])) > 1:
                raise UserError(f"{path}: {_UNKNOWN_HEADER_MESSAGE}")
            margin = min(next(index for index, cell in enumerate(row) if cell.strip()) for _, row in sheet[start:])
            return [(row_number, row[margin:]) for row_number, row in sheet[start:]]
    return []


def read_workbook(path: StoragePath, text_column: str = "") -> Iterator[Row]:
    """Read every sheet that contains a label table. If there are several, a sheet's title may name its split."""
    sheets = _read_sheets(path)
    tables = {title: table for title, rows in sheets.items() if (table := _find_label_table(rows, path, text_column))}
    if not tables:
        raise UserError(f"{path}: {_NO_TABLE_MESSAGE}")
    all_entries: list[Entry | InvalidRow] = []
    descriptions = []
    for title, table in tables.items():
        entries, _, description = _parse_table(table, "\t", path, text_column)
        descriptions.append(f"sheet '{title}', {description}")
        sheet_split = parse_split_name(title) if len(tables) > 1 else ""
        for entry in entries:
            position, split_name = f"sheet '{title}', {entry.position}", entry.split_name or sheet_split
            if isinstance(entry.text, _ConvertedCell):
                cause = f"the label is stored as a date, an error or a formatted number ({entry.text})"
                message = f"{path}, {position}: {cause}; format the cell as text and retype it"
                all_entries.append(InvalidRow(message, split_name=split_name))
            else:
                all_entries.append(entry._replace(position=position, split_name=split_name))
    return resolve_entries(path, all_entries, "; ".join(descriptions))
