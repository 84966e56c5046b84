"""The files of a run: shards with their metadata, the index, the manifest, and the private directory.

Beside the shards, `.inkmill/` contains the run id, and the metadata and index rows of each shard.
"""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from multiprocessing.pool import ThreadPool
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field, ValidationError

from handwriting.datasets.manifest import (
    MANIFEST_FILE,
    FileRecord,
    Manifest,
    ShardRecord,
    create_file_record,
    find_corrupt_files,
    read_manifest,
)
from handwriting.datasets.shards import SHARD_PATTERN, get_sample_metadata, read_samples, write_samples
from handwriting.types import Sample
from handwriting.utils.config import BaseRecord
from handwriting.utils.errors import UserError
from handwriting.utils.locking import lock_directory
from handwriting.utils.storage import (
    IO_THREAD_COUNT,
    FileRange,
    StoragePath,
    create_writable_directory,
    is_temporary_name,
    list_names,
    open_atomic_path,
    read_text_if_exists,
    retry_transient_errors,
    translate_storage_errors,
    write_atomically,
)
from pipeline.generation import CompleteShard
from pipeline.sharding import ShardSpec

CHARSET_FILE = "charset.txt"
INDEX_FILE = "index.parquet"
REPORT_FILE = "report.html"

_STATE_DIRECTORY = ".inkmill"
_RUN_ID_FILE = "run"
_PRIVATE_RUN_ID_FILE = ".inkmill-private"
_ABORT_FILE_PREFIX = "failure-"
_LEGACY_LOG_FILE = "beam.log"  # written by 0.2.0; it contains local paths
_METADATA_FILE_PATTERN = re.compile(r"(\d+)(-\w+)?\.json")  # shard index and checksum; 0.2.0 has no checksum
_MAX_LISTED_REPLACEMENTS = 100
_INDEX_SCHEMA = pa.schema(
    [(name, pa.string()) for name in ("key", "shard", "text", "generator", "style")]
    + [("width", pa.int32()), ("height", pa.int32())]
)


class ShardMetadata(BaseRecord):
    """The record that a worker stores with each shard. The field names are stored keys."""

    shard: ShardRecord
    rows: FileRecord  # the Parquet file with this shard's index rows
    generators: Counter[str]  # lines by generator
    attempted: Counter[str]  # words by generator
    rejected: dict[str, Counter[str]]  # words by generator and reason
    lines_given_up: Counter[str]  # failed lines by generator
    replaced_indices: tuple[int, ...] = ()
    replaced_texts: list[str] = Field([], exclude=True)  # 0.2.0 stored these instead of the indices
    characters: Counter[str]
    cpu_fallback: str | None = None
    stage_seconds: dict[str, float] = {}


def _encode_index_rows(shard_name: str, samples: Iterable[Sample]) -> bytes:
    """Return a Parquet file with a row for each sample. Workers do this, so that the launcher reads no shards."""
    rows = [
        {"key": sample.key, "shard": shard_name, "text": sample.text} | get_sample_metadata(sample)
        for sample in samples
    ]
    stream = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows, _INDEX_SCHEMA), stream)
    return bytes(stream.getvalue())


def _sum_counters(counters: Iterable[Counter[str]]) -> dict[str, int]:
    return dict(sorted(sum(counters, Counter()).items()))


def _complete_manifest(manifest: Manifest, records: Sequence[ShardMetadata], alphabet: frozenset[str]) -> Manifest:
    line_counts = _sum_counters(record.generators for record in records)
    replaced_indices = [index for record in records for index in record.replaced_indices]
    totals = {
        "complete": True,
        "shards": tuple(record.shard for record in records),
        "generators": line_counts,
        "attempted": _sum_counters(record.attempted for record in records),
        "rejected": {
            name: _sum_counters(record.rejected.get(name, Counter()) for record in records) for name in line_counts
        },
        "lines_given_up": _sum_counters(record.lines_given_up for record in records),
        "lines_replaced": len(replaced_indices) + sum(len(record.replaced_texts) for record in records),
        "replaced_indices": tuple(replaced_indices[:_MAX_LISTED_REPLACEMENTS]),
        "characters": dict.fromkeys(sorted(alphabet), 0) | _sum_counters(record.characters for record in records),
    }
    return manifest.model_copy(update=totals)


def _merge_shard_records(stored: Manifest | None, records: Sequence[ShardMetadata]) -> list[ShardRecord]:
    """Include the stored manifest's shards, because a run may have been copied without its state directory."""
    shards = [*(stored.shards if stored else ()), *(record.shard for record in records)]
    return list({shard.name: shard for shard in shards}.values())


def _describe_differences(stored: Manifest, manifest: Manifest) -> str:
    if stored.product_version != manifest.product_version:
        return "product version"
    keys = [key for key, value in manifest.recipe.items() if stored.recipe.get(key) != value]
    keys += [key for key, digest in manifest.digests.items() if stored.digests.get(key) != digest and key not in keys]
    return ", ".join(keys)


def _write_file(directory: StoragePath, name: str, content: bytes) -> FileRecord:
    with open_atomic_path(directory / name) as path:
        path.write_bytes(content)
        return create_file_record(name, path)


@retry_transient_errors
def _remove_file(path: StoragePath) -> None:
    with translate_storage_errors(path, "cannot be removed", "fix the cause and repeat the command"):
        path.unlink(missing_ok=True)


@dataclass(frozen=True, slots=True)
class OutputDirectory:
    """The state of a run's directory: which run owns it, and which shards are finished."""

    path: StoragePath

    @property
    def _state_path(self) -> StoragePath:
        return self.path / _STATE_DIRECTORY

    def belongs_to_run(self, run_id: str) -> bool:
        """Return whether the run `run_id` has acquired this directory."""
        return read_text_if_exists(self._state_path / _RUN_ID_FILE) == run_id

    def read_stored_manifest(self) -> Manifest | None:
        """Return the manifest, or None if it is missing or corrupt."""
        with suppress(UserError):
            return read_manifest(self.path)
        return None

    def find_conflict(self, manifest: Manifest) -> str | None:
        """Return why the run of `manifest` cannot use this directory, without modifying it."""
        names = sorted(list_names(self.path))
        if stored := self.read_stored_manifest():
            if stored.run_id == manifest.run_id:
                return None
            return f"contains a run with other settings ({_describe_differences(stored, manifest)})"
        if self.belongs_to_run(manifest.run_id):  # only the manifest is missing
            return None
        patterns = (SHARD_PATTERN, CHARSET_FILE, INDEX_FILE, REPORT_FILE, MANIFEST_FILE)
        conflicts = (name for name in names for pattern in patterns if fnmatch(name, pattern))
        return next((f"already contains {name}, which this run did not write" for name in conflicts), None)

    def _check_no_conflict(self, manifest: Manifest) -> None:
        if conflict := self.find_conflict(manifest):
            raise UserError(f"{self.path}: {conflict}; nothing was changed; choose another --out")

    @contextmanager
    def acquire(self, manifest: Manifest) -> Iterator[None]:
        """Lock the directory for the run of `manifest`, and initialize it unless that run is being resumed."""
        self._check_no_conflict(manifest)
        with lock_directory(self.path):
            self._check_no_conflict(manifest)  # another run may have written here before the lock was acquired
            create_writable_directory(self._state_path)
            self.remove_temporary_files()
            if not self.belongs_to_run(manifest.run_id):
                if MANIFEST_FILE not in list_names(self.path):
                    for name in list_names(self._state_path):
                        if name[0].isdigit():  # shard metadata of another run
                            _remove_file(self._state_path / name)
                    _write_manifest(self.path, manifest)
                write_atomically(self._state_path / _RUN_ID_FILE, manifest.run_id)
            yield

    def remove_temporary_files(self) -> None:
        """Remove the files that killed or failed workers left."""
        for name in filter(is_temporary_name, list_names(self.path)):
            _remove_file(self.path / name)
        for name in list_names(self._state_path):
            if is_temporary_name(name) or name.startswith(_ABORT_FILE_PREFIX) or name == _LEGACY_LOG_FILE:
                _remove_file(self._state_path / name)

    def write_abort_message(self, attempt_id: str, message: str) -> None:
        """Make the other workers of the attempt fail with `message`, instead of working on the remaining shards."""
        write_atomically(self._state_path / f"{_ABORT_FILE_PREFIX}{attempt_id}", message)

    def read_abort_message(self, attempt_id: str) -> str:
        """Return the message of `write_abort_message`, or an empty string."""
        return read_text_if_exists(self._state_path / f"{_ABORT_FILE_PREFIX}{attempt_id}")

    def has_shard(self, spec: ShardSpec) -> bool:
        """Return whether the shard's tar file exists."""
        with translate_storage_errors(self.path):
            return (self.path / spec.file_name).is_file()

    def _select_metadata(self, names: list[str]) -> ShardMetadata | None:
        """Of the metadata files of a shard that may have been written twice, return that of the stored copy."""
        for name in names:
            with suppress(ValidationError):
                record = ShardMetadata.model_validate_json(read_text_if_exists(self._state_path / name))
                if len(names) == 1 or record.shard.matches_checksum(self.path):
                    return record
        return None

    def read_shard_metadata(self, shard_specs: Sequence[ShardSpec]) -> list[ShardMetadata]:
        """Return the metadata of those of `shard_specs` that exist, in order."""
        file_names, names_by_index = list_names(self.path), defaultdict(list)
        for match in filter(None, map(_METADATA_FILE_PATTERN.fullmatch, sorted(list_names(self._state_path)))):
            names_by_index[int(match[1])].append(match[0])
        candidates = [names_by_index[spec.index] for spec in shard_specs if spec.file_name in file_names]
        with ThreadPool(IO_THREAD_COUNT) as pool:
            return list(filter(None, pool.map(self._select_metadata, candidates)))

    def reset_incomplete_shards(self, shard_specs: Sequence[ShardSpec]) -> list[ShardSpec]:
        """Remove shards that do not match a recorded checksum, and return the specs that must be generated."""
        shards = _merge_shard_records(self.read_stored_manifest(), self.read_shard_metadata(shard_specs))
        valid_names = {shard.name for shard in shards}.difference(find_corrupt_files(shards, self.path))
        incomplete = [spec for spec in shard_specs if spec.file_name not in valid_names]
        for name in list_names(self.path) & {spec.file_name for spec in incomplete}:
            _remove_file(self.path / name)
        return incomplete


def write_shard(directory: OutputDirectory, shard: CompleteShard) -> ShardMetadata:
    """Write the shard's tar file atomically, after its index rows and metadata."""
    start_time, name, stats = time.perf_counter(), shard.spec.file_name, shard.stats
    with open_atomic_path(directory.path / name) as path:
        with path.open("wb") as stream:
            write_samples(stream, shard.samples)
        # A runner may write a shard twice, and on GPUs the copies differ, so the checksum is part of these names.
        tar_record = create_file_record(name, path)
        stem = f"{_STATE_DIRECTORY}/{shard.spec.index:06d}-{tar_record.sha256[:16]}"
        metadata = ShardMetadata(
            shard=ShardRecord(**tar_record.model_dump(), count=len(shard.samples)),
            rows=_write_file(directory.path, f"{stem}.parquet", _encode_index_rows(name, shard.samples)),
            generators=Counter(sample.generator for sample in shard.samples),
            attempted=Counter({generator: counts.attempted for generator, counts in stats.generation.items()}),
            rejected={generator: counts.rejected for generator, counts in stats.generation.items()},
            lines_given_up=Counter(stats.failed_line_counts),
            replaced_indices=stats.replaced_indices,
            characters=Counter("".join(sample.text for sample in shard.samples)),
            cpu_fallback=stats.cpu_fallback,
            stage_seconds=stats.stage_seconds | {"WriteShard": time.perf_counter() - start_time},
        )
        write_atomically(directory.path / f"{stem}.json", metadata.model_dump_json())
    return metadata


def _write_manifest(directory: StoragePath, manifest: Manifest) -> None:
    write_atomically(directory / MANIFEST_FILE, manifest.model_dump_json(indent=1) + "\n")


def _write_index(directory: StoragePath, manifest: Manifest, records: Sequence[ShardMetadata]) -> FileRecord:
    """Concatenate the index rows of all shards. Rows that are missing or corrupt are rebuilt from their shard."""
    row_files = {record.shard.name: record.rows for record in records}
    with open_atomic_path(directory / INDEX_FILE) as path:
        with pq.ParquetWriter(path, _INDEX_SCHEMA) as writer:
            for shard in manifest.shards:
                if (row_file := row_files.get(shard.name)) and row_file.matches_checksum(directory):
                    content = FileRange(directory / row_file.name).read()
                else:
                    content = _encode_index_rows(shard.name, read_samples(directory / shard.name))
                writer.write_table(pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False))
        return create_file_record(INDEX_FILE, path)


@retry_transient_errors
def finalize_run(
    directory: OutputDirectory, manifest: Manifest, records: Sequence[ShardMetadata], alphabet: frozenset[str]
) -> Manifest | None:
    """Write the charset, the index and finally the complete manifest. Return None if shards are missing."""
    stored, path = directory.read_stored_manifest(), directory.path
    if sum(record.shard.count for record in records) == manifest.count:
        manifest = _complete_manifest(manifest, records, alphabet)
    elif stored and stored.complete and list_names(path).issuperset(shard.name for shard in stored.shards):
        # The recipe is replaced, because 0.2.0 stored it with local paths.
        shards = tuple(_merge_shard_records(stored, records))
        manifest = stored.model_copy(update={"shards": shards, "recipe": manifest.recipe})
    else:
        return None
    charset = _write_file(path, CHARSET_FILE, "".join(f"{character}\n" for character in manifest.characters).encode())
    manifest = manifest.model_copy(update={"descriptions": (charset, _write_index(path, manifest, records))})
    _write_manifest(path, manifest)
    return manifest


def get_sibling_path(output_directory: StoragePath, suffix: str) -> Path:
    """Return a local path beside `output_directory`, or under `out` if that is on object storage."""
    if not isinstance(output_directory, Path):
        return Path("out", f"{output_directory.name or 'run'}-{suffix}").absolute()
    resolved = output_directory.resolve()
    return resolved.parent / f"{resolved.name}-{suffix}"


def create_private_directory(output_directory: StoragePath, run_id: str) -> Path:
    """Return the run's directory for files that show real lines or unused text, and must not be shared.

    It is a sibling of `output_directory` that contains neither a user's files nor those of another run.
    """
    paths = [get_sibling_path(output_directory, suffix) for suffix in ("private", f"private-{run_id[:8]}")]
    existing = [path for path in paths if read_text_if_exists(path / _PRIVATE_RUN_ID_FILE) == run_id]
    if not (candidates := existing or [path for path in paths if not (path.is_file() or list_names(path))]):
        raise UserError(f"{paths[-1]}: contains files that this run did not write; move it, or choose another --out")
    path = candidates[0]
    with translate_storage_errors(path, "cannot be created", "choose an --out whose parent directory is writable"):
        path.mkdir(0o700, parents=True, exist_ok=True)
    write_atomically(path / _PRIVATE_RUN_ID_FILE, run_id)
    return path
