"""The local cache of corpus indexes and downloaded fonts and weights, shared by all processes on a machine."""

import atexit
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock

from handwriting.utils.storage import (
    StoragePath,
    compute_json_digest,
    list_keys,
    retry_transient_errors,
    translate_storage_errors,
)

_EXPIRY_SECONDS = 14 * 24 * 3600  # since an entry's last use
_ENTRY_PREFIX = "inkmill-entry-"


def translate_cache_errors(path: Path) -> AbstractContextManager[None]:
    """Re-raise an `OSError` as a `UserError` that explains how to move the cache."""
    hint = "free disk space, or set INKMILL_CACHE to another directory"
    return translate_storage_errors(path, "the cache cannot be written", hint)


def get_cache_directory() -> Path:
    """Create and return $INKMILL_CACHE, or else the platform's cache directory."""
    directory = Path(os.environ.get("INKMILL_CACHE") or platformdirs.user_cache_path("inkmill")).absolute()
    with translate_cache_errors(directory):
        directory.mkdir(0o700, parents=True, exist_ok=True)
    return directory


@contextmanager
def open_cache_entry(key: object) -> Iterator[Path]:
    """Lock and yield the directory of a JSON-serializable `key`. Expired entries are deleted first."""
    entry = get_cache_directory() / (_ENTRY_PREFIX + compute_json_digest(key)[:32])
    with translate_cache_errors(entry.parent):
        entry.mkdir(0o700, exist_ok=True)
        os.utime(entry)
        for other_entry in entry.parent.glob(f"{_ENTRY_PREFIX}*"):
            with suppress(OSError):
                if time.time() - other_entry.stat().st_mtime > _EXPIRY_SECONDS:
                    shutil.rmtree(other_entry)
        with FileLock(entry / "lock"):
            yield entry


def create_temporary_directory() -> Path:
    """Create a cache directory that is deleted at exit. If the process is killed, it expires like an entry."""
    with translate_cache_errors(root := get_cache_directory()):
        directory = tempfile.mkdtemp(prefix=_ENTRY_PREFIX, dir=root)
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


@retry_transient_errors
def fetch_local_path(path: StoragePath) -> Path:
    """Return a local path for a file or directory. A remote one is downloaded once per version."""
    if isinstance(path, Path):
        return path
    with translate_storage_errors(path):
        keys = [key for key in list_keys(path) if ".." not in key.split("/")]  # ".." would escape the cache entry
        versions = [path.fs.ukey(key) for key in keys]
        if not versions:
            raise FileNotFoundError(path.path)
    with open_cache_entry([str(path), versions]) as entry:
        local_path, staging_directory = entry / "copy" / (path.name or "bucket"), entry / "partial"
        if not local_path.exists():
            shutil.rmtree(staging_directory, ignore_errors=True)
            for key in keys:  # not fs.get, which treats brackets in a name as a glob pattern
                target = staging_directory / local_path.name / key.removeprefix(path.path).lstrip("/")
                target.parent.mkdir(parents=True, exist_ok=True)
                with translate_storage_errors(path):
                    path.fs.get_file(key, str(target))
            staging_directory.replace(local_path.parent)
    return local_path
