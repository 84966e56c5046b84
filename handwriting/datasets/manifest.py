"""manifest.json: the files, inputs and statistics of a run."""

from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError, field_validator

from handwriting.text.filtering import TextFilterStats
from handwriting.utils.config import BaseRecord
from handwriting.utils.errors import UserError
from handwriting.utils.storage import (
    IO_THREAD_COUNT,
    StoragePath,
    compute_file_digest,
    read_text,
    retry_transient_errors,
    translate_storage_errors,
)

MANIFEST_FILE = "manifest.json"

_MAX_LISTED_FILES = 20


class FileRecord(BaseRecord):
    """The name, size and checksum of a file in a run directory."""

    name: str
    size: int
    sha256: str

    @retry_transient_errors
    def matches_checksum(self, directory: StoragePath) -> bool:
        """Return whether the file exists in `directory` with the recorded size and checksum."""
        path = directory / self.name
        with translate_storage_errors(path):
            return path.is_file() and path.stat().st_size == self.size and compute_file_digest(path) == self.sha256


class ShardRecord(FileRecord):
    """The file record of a shard, with its sample count."""

    count: int


class Manifest(BaseRecord):
    """The description of a run. It is published with the shards, so it contains no input paths or input text."""

    format_version: Literal[1] = 1
    product_version: str
    run_id: str  # equal for runs that generate the same shards
    complete: bool = False
    count: int
    recipe: dict[str, Any]
    digests: dict[str, str]  # of the text, styles, fonts and weights
    text: TextFilterStats
    shards: tuple[ShardRecord, ...] = ()
    descriptions: tuple[FileRecord, ...] = ()  # charset.txt and index.parquet
    generators: dict[str, int] = {}  # line count by generator
    attempted: dict[str, int] = {}  # word count by generator
    rejected: dict[str, dict[str, int]] = {}  # word count by generator and reason
    lines_given_up: dict[str, int] = {}  # by generator; these lines went to another generator or were replaced
    lines_replaced: int = 0
    replaced_indices: tuple[int, ...] = ()  # the first few
    replaced_examples: tuple[str, ...] = Field((), exclude=True)  # only in manifests of 0.2.0
    characters: dict[str, int] = {}  # the frequency of each character of the alphabet
    real_images: tuple[str, ...] = ()  # digests of the images used for styles, weights and adaptation

    @field_validator("text")
    @classmethod
    def _remove_text_examples(cls, stats: TextFilterStats) -> TextFilterStats:
        return replace(stats, unwritable_examples=[])


def create_file_record(name: str, path: Path) -> FileRecord:
    """Return the record of the local file `path`, which will be stored as `name`."""
    return FileRecord(name=name, size=path.stat().st_size, sha256=compute_file_digest(path))


def find_corrupt_files(records: Sequence[FileRecord], directory: StoragePath) -> list[str]:
    """Return the names of the files that are missing or do not match their checksums."""
    with ThreadPool(IO_THREAD_COUNT) as pool:
        matches = pool.map(lambda record: record.matches_checksum(directory), records, chunksize=1)
    return [record.name for record, is_match in zip(records, matches, strict=True) if not is_match]


def raise_for_corrupt_files(directory: StoragePath, names: Sequence[str]) -> None:
    """Raise a `UserError` that lists `names`, unless there are none."""
    if names:
        remainder = f" and {len(names) - _MAX_LISTED_FILES:,} more" if len(names) > _MAX_LISTED_FILES else ""
        listing = ", ".join(names[:_MAX_LISTED_FILES]) + remainder
        raise UserError(f"{directory}: missing or corrupt: {listing}; repeat the command that created the directory")


@retry_transient_errors
def read_manifest(directory: StoragePath) -> Manifest:
    """Read the manifest of a run, which may be incomplete."""
    path = directory / MANIFEST_FILE
    try:
        return Manifest.model_validate_json(read_text(path))
    except ValidationError:
        raise UserError(
            f"{path}: corrupt, or from another version of inkmill; "
            "repeat the command that created it, or choose another directory"
        ) from None


def read_complete_manifest(directory: StoragePath) -> Manifest:
    """Read the manifest and check that the run is complete, without opening its shards."""
    manifest = read_manifest(directory)
    if not manifest.complete:
        raise UserError(f"{directory}: the run is unfinished; repeat the command that started it")
    return manifest


def read_verified_manifest(directory: StoragePath, *, with_descriptions: bool = False) -> Manifest:
    """Read a complete run's manifest and verify the checksums of its shards, and optionally of its `descriptions`."""
    manifest = read_complete_manifest(directory)
    records = [*manifest.shards, *(manifest.descriptions if with_descriptions else ())]
    raise_for_corrupt_files(directory, find_corrupt_files(records, directory))
    return manifest
