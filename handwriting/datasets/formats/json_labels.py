"""Reads labels in JSON: name-to-label mappings, records, and the exports of Label Studio and PPOCRLabel."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from handwriting.datasets.formats.image_lookup import ImageFinder, decode_image_url
from handwriting.datasets.formats.label_file import Entry, resolve_entries, select_columns
from handwriting.datasets.formats.page_xml import NO_POINTS, Page, TextLine, crop_page_lines
from handwriting.datasets.labeled_line import InvalidRow, Row
from handwriting.image.io import is_image_name
from handwriting.utils.errors import UserError
from handwriting.utils.storage import StoragePath, read_text, read_text_lines

_PPOCR_ROW = re.compile(r'[^\t]+\t\[(?:\]\s*$|\{.*"points")')

type JsonObject = dict[str, Any]


def is_ppocr_file(path: StoragePath) -> bool:
    """Return whether the first row is an image name, a tab and a JSON list of boxes, as PPOCRLabel writes."""
    return bool(_PPOCR_ROW.match(next(filter(str.strip, read_text_lines(path)), "")))


def _parse_ppocr_box(box: JsonObject, name: str) -> TextLine:
    outline = np.array(box["points"], np.float64).reshape(-1, 2)
    baseline = outline[[3, 2]] if len(outline) == 4 else NO_POINTS  # the corners run clockwise from the top left
    # PaddleOCR does not train on "difficult" boxes, so they get its placeholder label.
    return TextLine(name, "###" if box.get("difficult") else str(box["transcription"]), outline, baseline)


def read_ppocr(path: StoragePath) -> Iterator[Row]:
    """Yield the lines of PPOCRLabel's Label.txt, cropped from their pages."""
    finder = ImageFinder()
    for row_number, row in enumerate(read_text_lines(path), 1):
        if not row.strip():
            continue
        image_name, _, boxes = row.partition("\t")
        try:
            lines = [_parse_ppocr_box(box, f"{row_number}.{index + 1}") for index, box in enumerate(json.loads(boxes))]
        except ValueError, KeyError, TypeError, RecursionError:
            source = f"{path}, row {row_number}"
            yield InvalidRow(f"{source}: expected boxes with 'transcription' and 'points'; export it again")
        else:
            yield from crop_page_lines(path, Page(image_name, lines), finder)


def _is_region(value: object) -> bool:
    return isinstance(value, dict) and ("points" in value or {"x", "y", "width", "height"} <= value.keys())


def _get_regions(record: JsonObject) -> list[JsonObject]:
    return next((value for value in record.values() if isinstance(value, list) and any(map(_is_region, value))), [])


def _is_label_studio_task(record: object) -> bool:
    # A record of the JSON-MIN export without regions is read as an ordinary record.
    return isinstance(record, dict) and (
        ("annotations" in record and isinstance(record.get("data"), dict)) or bool(_get_regions(record))
    )


def _parse_region(region: JsonObject, text: str, name: str) -> TextLine:
    """Return an outline in percent of the image size. A rectangle rotates clockwise about its top left corner."""
    if "points" in region:
        return TextLine(name, text, np.array(region["points"], np.float64).reshape(-1, 2))
    size = np.array([region.get("original_width", 1), region.get("original_height", 1)], np.float64)
    x, y, width, height = (float(region[key]) for key in ("x", "y", "width", "height"))
    angle = math.radians(degrees := float(region.get("rotation", 0)))
    corners = np.array([(0, 0), (width, 0), (width, height), (0, height)]) * size
    rotation = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    return TextLine(name, text, corners @ rotation / size + (x, y), angle=degrees)


def _get_transcriptions(task: JsonObject, text_column: str, source: str) -> list[tuple[JsonObject, str]]:
    """Return (region, text) pairs. The region has no geometry if the text labels the whole image."""
    if "annotations" not in task and (regions := _get_regions(task)):
        texts = task.get(text_column or "transcription", [""] * len(regions))
        return list(zip(regions, [texts] if isinstance(texts, str) else texts, strict=True))
    annotations = [
        [
            result
            for result in annotation["result"]
            if result["type"] == "textarea" and text_column in ("", result.get("from_name"))
        ]
        for annotation in task["annotations"]
        if not annotation.get("was_cancelled")
    ]
    results, *other_annotations = list(filter(None, annotations)) or [[]]
    if len(fields := sorted({result.get("from_name", "") for result in results})) > 1:
        raise UserError(
            f"{source}: the labels could be in '{fields[0]}' or in '{fields[1]}'; "
            f"choose by adding '#{fields[0]}' to the path"
        )
    texts = sorted(result["value"]["text"] for result in results)
    if any(sorted(result["value"]["text"] for result in annotation) != texts for annotation in other_annotations):
        raise ValueError("its annotations disagree")
    if any(len(text) > 1 for text in texts):
        raise ValueError("one field has several texts")
    return [(result | result["value"], "".join(result["value"]["text"])) for result in results]


def _parse_task(path: StoragePath, position: str, task: JsonObject, text_column: str) -> Entry | Page | InvalidRow:
    """Return a Page if a Label Studio task has regions, and else an Entry for its whole image."""
    try:
        fields = (task["data"] if "annotations" in task else task).values()
        names = [value for value in fields if isinstance(value, str) and is_image_name(decode_image_url(value))]
        if not names:
            raise ValueError("it names no image")
        transcriptions = _get_transcriptions(task, text_column, f"{path}, {position}")
        if len(transcriptions) <= 1 and not any(_is_region(region) for region, _ in transcriptions):
            return Entry(position, names[0], "".join(text for _, text in transcriptions))
        if not all(isinstance(text, str) for _, text in transcriptions):
            raise ValueError("one region has several texts")
        lines = [_parse_region(*pair, f"{position}.{index + 1}") for index, pair in enumerate(transcriptions)]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        return InvalidRow(f"{path}, {position}: invalid Label Studio task ({error}); correct it and export again")
    return Page(names[0], lines, unit="percent")


def _read_label_studio(path: StoragePath, tasks: dict[str, Any], text_column: str) -> Iterator[Row]:
    finder, entries = ImageFinder(), []
    for position, task in tasks.items():
        if isinstance(parsed := _parse_task(path, position, task, text_column), Page):
            yield from crop_page_lines(path, parsed, finder)
        else:
            entries.append(parsed)
    yield from resolve_entries(path, entries, "Label Studio")


def _get_string(value: Any) -> str | None:
    """Return None if `value` is not text. Label Studio may wrap a text in a list."""
    if isinstance(value, list) and len(value) == 1:
        [value] = value
    if isinstance(value, bool):
        return None
    return value if isinstance(value, str) else None if value else ""


def _read_records(path: StoragePath, records: dict[str, Any], text_column: str) -> Iterator[Row]:
    """`records` are keyed by their position in the file, such as "row 3"."""
    if any(map(_is_label_studio_task, records.values())):
        return _read_label_studio(path, records, text_column)
    objects = [record for record in records.values() if isinstance(record, dict)]
    headings = list(dict.fromkeys(key for record in objects for key in record))
    columns = select_columns(headings, path, lambda key: (record.get(key) for record in objects), text_column)
    entries: list[Entry | InvalidRow] = []
    for position, record in records.items():
        if columns and isinstance(record, dict):
            image_name, text, writer = (_get_string(record.get(column)) for column in columns[:3])
            if image_name and text is not None and writer is not None:
                split_name = columns.parse_split_cell(str(record.get(columns.split_name) or ""))
                entries.append(Entry(position, image_name, text, writer, split_name))
                continue
        expected = f"an image name in 'file' and a label in '{text_column or 'text'}'"
        entries.append(InvalidRow(f"{path}, {position}: expected {expected}; correct it"))
    return resolve_entries(path, entries, columns.format_roles() if columns else "")


def _build_object(pairs: list[tuple[str, Any]]) -> JsonObject:
    if len(json_object := dict(pairs)) < len(pairs):
        raise ValueError(f"'{Counter(key for key, _ in pairs).most_common(1)[0][0][:200]}' occurs twice")
    return json_object


def _parse_json(text: str, source: str) -> Any:
    """Reject duplicate keys, and keep numbers as strings, so that a label such as 1.50 is unchanged."""
    try:
        return json.loads(text, parse_int=str, parse_float=str, object_pairs_hook=_build_object)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{source}: not valid JSON ({error}); correct it") from None


def read_json(path: StoragePath, text_column: str = "") -> Iterator[Row]:
    """Read a list of records, or a mapping from image names to labels or records."""
    content = _parse_json(read_text(path), str(path))
    if isinstance(content, dict):
        content = [
            {"path": key, **value} if isinstance(value, dict) else {"file": key, "text": value}
            for key, value in content.items()
        ]
    if not isinstance(content, list):
        raise UserError(f'{path}: contains no labels; write them as {{"1.jpg": "its text", ...}}')
    return _read_records(path, {f"entry {index + 1}": record for index, record in enumerate(content)}, text_column)


def read_json_lines(path: StoragePath, text_column: str = "") -> Iterator[Row]:
    """Read one record per line."""
    rows = ((f"row {index + 1}", row) for index, row in enumerate(read_text_lines(path)) if row.strip())
    return _read_records(
        path, {position: _parse_json(row, f"{path}, {position}") for position, row in rows}, text_column
    )
