"""Reads formats that contain both images and labels: WebDataset shards, Parquet and LMDB."""

import json
import sys
from collections.abc import Iterator
from typing import Any

from handwriting.datasets.formats.label_file import Columns, Entry, resolve_entries, select_columns
from handwriting.datasets.labeled_line import InvalidRow, LabeledLine, Row
from handwriting.datasets.shards import read_members
from handwriting.image.io import is_image_name
from handwriting.utils.cache import fetch_local_path
from handwriting.utils.errors import UserError
from handwriting.utils.storage import FileRange, StoragePath, translate_storage_errors

_PARQUET_BATCH_SIZE = 256


def read_webdataset(path: StoragePath) -> Iterator[Row]:
    """Yield the rows of a shard. The writer is the "writer" or "style" key of each sample's JSON file."""
    for key, files in read_members(path):
        source = f"{path}, sample {key}"
        try:
            image = next(file for suffix, file in files.items() if is_image_name(f".{suffix}"))
            text = files["txt"].content.decode("utf-8-sig") if "txt" in files else ""
            metadata = json.loads(files["json"].content) if "json" in files else {}
            writer = str(metadata.get("writer", metadata.get("style", "")))
        except StopIteration, ValueError, AttributeError:
            yield InvalidRow(f"{source}: expected an image, a UTF-8 .txt and optionally a .json object; correct it")
        else:
            image_range = FileRange(path, image.offset, len(image.content))
            yield LabeledLine(source, f"{path.stem}/{key}", text, writer, image_range)


def _is_class_label(schema: Any, column: str) -> bool:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return isinstance(feature := features.get(column), dict) and feature.get("_type") == "ClassLabel"


def _select_parquet_columns(path: StoragePath, parquet_file: Any, text_column: str) -> Columns:
    def read_column(name: str) -> Any:
        return parquet_file.read([name])[name].to_pylist()

    schema = parquet_file.schema_arrow
    class_columns = [name for name in schema.names if _is_class_label(schema, name)]
    # Embedded images take precedence over a column of their file names.
    names = [name for name in schema.names if "image" not in schema.names or "file" not in name]
    for candidates in ([name for name in names if name not in class_columns], names):
        if columns := select_columns(candidates, path, read_column, text_column):
            if columns.text in class_columns:
                raise UserError(f"{path}: '{columns.text}' contains class indices; add the labels as a column 'text'")
            return columns
    raise UserError(
        f"{path}: has no columns 'image' and '{text_column or 'text'}' (it has {', '.join(schema.names)}); rename them"
    )


def _read_parquet_records(path: StoragePath, text_column: str) -> Iterator[tuple[Columns, dict[str | None, Any]]]:
    import pyarrow as pa  # slow to import, and most datasets do not need it
    import pyarrow.parquet as pq

    with translate_storage_errors(path), path.open("rb") as stream:
        try:
            parquet_file = pq.ParquetFile(stream)
            columns = _select_parquet_columns(path, parquet_file, text_column)
            for batch in parquet_file.iter_batches(_PARQUET_BATCH_SIZE, columns=list(filter(None, columns))):
                yield from ((columns, record) for record in batch.to_pylist())
        except pa.ArrowException as error:
            raise UserError(f"{path}: not a valid Parquet file ({error}); create or copy it again") from None


def read_parquet(path: StoragePath, text_column: str = "") -> Iterator[Row]:
    """Yield the rows of a table whose image column has bytes, paths or Hugging Face image structs."""
    path_entries, description = [], ""
    for row_number, (columns, record) in enumerate(_read_parquet_records(path, text_column), 1):
        image, *cells = map(record.get, columns)
        text, writer, split_cell = ("" if cell is None else str(cell) for cell in cells)
        split_name, description = columns.parse_split_cell(split_cell), description or columns.format_roles()
        image = (image.get("bytes") or image.get("path")) if isinstance(image, dict) else image
        source = f"{path}, row {row_number}"
        if not isinstance(cells[0], str | int | None):
            yield InvalidRow(f"{source}: the label is not text; store it as a string", split_name=split_name)
        elif isinstance(image, bytes):
            name, origin = f"{path.stem}/{row_number}", sys.intern(f"{path} ({description})")
            yield LabeledLine(source, name, text, writer, image, split_name=split_name, origin=origin)
        else:
            path_entries.append(Entry(f"row {row_number}", str(image or ""), text, writer, split_name))
    if path_entries:
        yield from resolve_entries(path, path_entries, description)


def read_lmdb(path: StoragePath) -> Iterator[Row]:
    """Yield the rows of a database with the keys image-ID and label-ID."""
    import lmdb

    try:
        with (
            lmdb.open(str(fetch_local_path(path)), subdir=False, readonly=True, lock=False) as database,
            database.begin() as transaction,
        ):
            # LMDB memory-maps the file, so reading past its end would crash the process.
            if (database.info()["last_pgno"] + 1) * database.stat()["psize"] > path.stat().st_size:
                raise lmdb.Error("it is truncated")
            # The num-samples key is ignored, because VietOCR counts from 0 and other trainers from 1.
            keys = (key.partition(b"-") for key in transaction.cursor().iternext(values=False))
            for sample_id in sorted({suffix for prefix, _, suffix in keys if prefix in (b"image", b"label")}):
                name = sample_id.decode(errors="replace")
                source, image = f"{path}, image-{name}", transaction.get(b"image-" + sample_id, b"")
                try:
                    yield LabeledLine(source, name, transaction.get(b"label-" + sample_id, b"").decode(), "", image)
                except UnicodeDecodeError:
                    yield InvalidRow(f"{source}: its label is not UTF-8; rebuild the database")
    except lmdb.Error as error:
        raise UserError(f"{path}: not a valid LMDB file ({error}); create or copy it again") from None
