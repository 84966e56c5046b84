"""File access on the local disk or on object storage: retries, listing, atomic writes, digests and text decoding."""

import errno
import hashlib
import io
import json
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import IO, Any, cast
from urllib.parse import urlsplit

import fsspec
import webencodings
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential
from upath import UPath

from handwriting.utils.errors import UserError

type StoragePath = Path | UPath

IO_THREAD_COUNT = 16  # concurrent requests hide the latency of object storage
FIRST_RETRY_SECONDS = 0.5
MAX_MEGABYTES = 200  # for a text file that is read into memory
MAX_LINE_LENGTH = 100_000

_MAX_ATTEMPTS = 7  # the delay doubles, so the retries cover about 30 seconds
# By name, because not every platform defines all. s3fs reports throttling as EBUSY and a server error as EREMOTEIO.
_RETRY_ERRNOS = (
    "EAGAIN",
    "EBUSY",
    "EHOSTDOWN",
    "EHOSTUNREACH",
    "EIO",
    "ENETDOWN",
    "ENETUNREACH",
    "EREMOTEIO",
    "ESTALE",
)
_PACKAGE_BY_SCHEME = {"s3": "s3fs", "gs": "gcsfs", "az": "adlfs"}
_HIDDEN_PATH = re.compile(r"(^|/)(\.|__MACOSX/|~\$)")
_URL_PREFIX = re.compile(r"[A-Za-z][A-Za-z0-9+]+://")


class TransientStorageError(UserError):
    """A timeout, lost connection or server error, after which the same request may succeed."""


class StorageUnavailableError(UserError):
    """A transient error that persisted through all retries. Callers in this process do not retry it."""


def retry_transient_errors[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Decorate an idempotent `function` to retry on `TransientStorageError`, with exponential backoff."""

    @wraps(function)
    def call_with_retries(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        retrying = Retrying(
            retry=retry_if_exception_type(TransientStorageError),
            stop=stop_after_attempt(_MAX_ATTEMPTS),
            wait=wait_exponential(FIRST_RETRY_SECONDS),
            reraise=True,
        )
        try:
            return retrying(function, *args, **kwargs)
        except TransientStorageError as error:
            raise StorageUnavailableError(str(error)) from None

    return call_with_retries


def _is_transient(error: Exception) -> bool:
    # Storage clients raise OSError for an error response, and library-specific classes if there is no response.
    if isinstance(error, OSError):
        errno_name = errno.errorcode.get(error.errno or 0)
        return isinstance(error, TimeoutError | ConnectionError) or errno_name in _RETRY_ERRNOS
    return not isinstance(error, ValueError | TypeError)


@contextmanager
def translate_storage_errors(
    path: StoragePath, failure: str = "cannot be read", hint: str = "check the path"
) -> Iterator[None]:
    """Re-raise a storage error as a `UserError` of the form "PATH: FAILURE (CAUSE); HINT"."""
    is_local = isinstance(path, Path)
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # storage clients share no exception class
        if is_local and not isinstance(error, OSError):
            raise
        cause = "no such file" if isinstance(error, FileNotFoundError) and str(error) in str(path) else error
        hint = hint if is_local else "check the URL, the credentials and the network"
        error_class = TransientStorageError if _is_transient(error) else UserError
        raise error_class(f"{path}: {failure} ({getattr(error, 'strerror', None) or cause}); {hint}") from None


def is_url(name: object) -> bool:
    """Return whether `name` starts with a URL scheme."""
    return bool(_URL_PREFIX.match(str(name)))


def resolve_path(name: str | StoragePath) -> StoragePath:
    """Convert a local path or an object storage URL. For a URL, check that the service responds."""
    if not is_url(name):
        return Path(str(name)).expanduser()
    url = urlsplit(str(name))
    if url.scheme not in _PACKAGE_BY_SCHEME or not url.netloc or "@" in url.netloc:
        raise UserError(
            f"{url.scheme}://{url.netloc.rpartition('@')[2]}: expected a path, or s3://, gs:// or az:// and a bucket; "
            "set credentials in the environment"
        )
    normalized = url.scheme + str(name)[len(url.scheme) :].rstrip("/") + ("" if url.path.strip("/") else "/")
    path = UPath(normalized, use_listings_cache=False)  # other processes write to the same directory
    try:
        filesystem = path.fs
    except ImportError:
        raise UserError(f"{name}: needs another library; pip install {_PACKAGE_BY_SCHEME[url.scheme]}") from None
    with translate_storage_errors(path), suppress(FileNotFoundError):
        filesystem.info(path.path)
    return path


def _get_filesystem(path: UPath) -> Any:
    # `path.fs` may be the parent process's client, which fails after a fork.
    return fsspec.filesystem(path.protocol, **path.storage_options)


def open_binary(path: StoragePath) -> IO[bytes]:
    """Open `path` for reading. Unlike `UPath.open`, this works in a forked process."""
    stream: IO[bytes] = path.open("rb") if isinstance(path, Path) else _get_filesystem(path).open(path.path, "rb")
    return stream


@dataclass(frozen=True, slots=True)
class FileRange:
    """A byte range of a file that is read on demand."""

    file: StoragePath
    start: int = 0
    size: int = -1  # to the end of the file

    @retry_transient_errors
    def read(self) -> bytes:
        """Return the bytes of the range."""
        with translate_storage_errors(self.file):
            if not isinstance(self.file, Path):
                end = self.start + self.size if self.size >= 0 else None
                return bytes(_get_filesystem(self.file).cat_file(self.file.path, start=self.start or None, end=end))
            with self.file.open("rb") as stream:
                stream.seek(self.start)
                return stream.read(self.size)


@retry_transient_errors
def list_names(directory: StoragePath) -> set[str]:
    """Return the names in `directory`. A missing directory is empty, as on object storage."""
    with translate_storage_errors(directory), suppress(FileNotFoundError, NotADirectoryError):
        return {path.name for path in directory.iterdir()}
    return set()


def list_keys(path: UPath) -> list[str]:
    """Return the object keys at or below `path`, without the directory markers that web consoles create."""
    return [key for key in path.fs.find(path.path) if not key.endswith("/")]


def _walk_files(root: Path) -> Iterator[Path]:
    """Follow symbolic links to directories, but skip visited directories and the ancestors of `root`."""
    visited, pending = set(root.resolve().parents), [root]
    for start in pending:  # links come last, so that a file is listed under its real path
        for parent, directories, names in os.walk(start):
            if (resolved := Path(parent).resolve()) in visited:
                directories.clear()
                continue
            visited.add(resolved)
            directories[:] = sorted(name for name in directories if not name.startswith("."))
            pending += filter(Path.is_symlink, (Path(parent, name) for name in directories))
            yield from (Path(parent, name) for name in names)


def list_files(directory: StoragePath) -> list[StoragePath]:
    """Return the sorted files at any depth, without hidden files, macOS metadata and Office lock files."""
    with translate_storage_errors(directory):
        if isinstance(directory, Path):
            names = [file.relative_to(directory).as_posix() for file in _walk_files(directory)]
        else:
            names = [key.removeprefix(directory.path).lstrip("/") for key in list_keys(directory)]
    return [directory / name for name in sorted(names) if not _HIDDEN_PATH.search(name)]


def is_temporary_name(name: str) -> bool:
    """Return whether `name` has the form of the temporary files of `open_atomic_path`."""
    return bool(re.fullmatch(r"\.[0-9a-f]{32}\.partial", name))


@contextmanager
def open_atomic_path(path: StoragePath) -> Iterator[Path]:
    """Yield a local temporary path, which is renamed or uploaded to `path` if the block succeeds."""
    with translate_storage_errors(path, "cannot be written", "fix the cause and run the command again"):
        if not isinstance(path, Path):
            with tempfile.TemporaryDirectory() as directory:
                yield Path(directory, path.name)
                path.fs.put_file(str(Path(directory, path.name)), path.path)
            return
        temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            yield temporary_path
            with temporary_path.open("r+b") as stream:
                os.fsync(stream.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


@contextmanager
def open_atomic_file(path: StoragePath) -> Iterator[IO[bytes]]:
    """Yield a binary stream whose content replaces `path` if the block succeeds."""
    with open_atomic_path(path) as temporary_path, temporary_path.open("wb") as stream:
        yield stream


@retry_transient_errors
def write_atomically(path: StoragePath, content: str | bytes) -> None:
    """Replace `path` with `content`. Text is encoded as UTF-8."""
    with open_atomic_file(path) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)


def create_writable_directory(directory: StoragePath) -> None:
    """Create a local `directory` and check that it is writable. Object storage needs no directories."""
    if isinstance(directory, Path):
        with translate_storage_errors(directory, "not a writable directory", "choose another --out"):
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()


def compute_json_digest(value: object) -> str:
    """Return the SHA-256 of `value` as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@retry_transient_errors
def compute_file_digest(path: StoragePath) -> str:
    """Return the SHA-256 of a file."""
    with translate_storage_errors(path), open_binary(path) as stream:
        return hashlib.file_digest(cast(io.BufferedReader, stream), "sha256").hexdigest()


def get_file_version(path: StoragePath) -> str:
    """Return a string that changes with the file's content, without downloading a remote file."""
    with translate_storage_errors(path):
        return compute_file_digest(path) if isinstance(path, Path) else str(path.fs.ukey(path.path))


@retry_transient_errors
def read_text_if_exists(path: StoragePath) -> str:
    """Return the text of a small file, or "". This takes one request, so other processes may replace the file."""
    with translate_storage_errors(path), suppress(FileNotFoundError, NotADirectoryError):
        content = path.read_bytes() if isinstance(path, Path) else bytes(path.fs.cat_file(path.path))
        return content.decode(errors="replace")
    return ""


@contextmanager
def _translate_decoding_errors(path: StoragePath) -> Iterator[None]:
    with translate_storage_errors(path):
        try:
            yield
        except UnicodeDecodeError:
            raise UserError(f"{path}: not UTF-8 text; save it as UTF-8 (in Excel, as CSV UTF-8)") from None


def _check_no_nul(text: str, path: StoragePath) -> None:
    if "\0" in text:
        raise UserError(f"{path}: not UTF-8 text (it contains NUL bytes); save it as UTF-8")


def check_file_size(path: StoragePath) -> None:
    """Raise `UserError` if the file exceeds `MAX_MEGABYTES`."""
    with translate_storage_errors(path):
        if path.stat().st_size > MAX_MEGABYTES * 1_000_000:
            raise UserError(f"{path}: larger than the {MAX_MEGABYTES} MB limit; use a subset of it")


def read_text(path: StoragePath) -> str:
    """Read UTF-8, or UTF-16 with a byte order mark (Excel's "Unicode Text"), with universal newlines."""
    check_file_size(path)
    with _translate_decoding_errors(path):
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
    _check_no_nul(text, path)
    return io.StringIO(text, newline=None).read()


def _iterate_checked_lines(stream: IO[str], path: StoragePath) -> Iterator[str]:
    for line_number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_LENGTH + 2), ""), 1):
        _check_no_nul(line, path)
        if len(line) > MAX_LINE_LENGTH + 1:
            raise UserError(f"{path}, line {line_number}: over {MAX_LINE_LENGTH:,} characters; split it into lines")
        yield line


def read_text_lines(path: StoragePath) -> list[str]:
    """Return the lines of `read_text`, with their newlines."""
    return list(_iterate_checked_lines(io.StringIO(read_text(path)), path))


def stream_text_lines(path: StoragePath) -> Iterator[str]:
    """Yield the lines of a UTF-8 file of any size, split at all Unicode line boundaries and without newlines."""
    with _translate_decoding_errors(path), path.open(encoding="utf-8-sig") as stream:
        for line in _iterate_checked_lines(stream, path):
            yield from line.splitlines()
