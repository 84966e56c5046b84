"""Exclusive access to an output directory: a file lock on the local disk, a lease on object storage."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from handwriting.utils.errors import UserError
from handwriting.utils.storage import (
    StoragePath,
    create_writable_directory,
    list_names,
    read_text_if_exists,
    translate_storage_errors,
    write_atomically,
)

LEASE_TIMEOUT_SECONDS = 20

_HEARTBEAT_SECONDS = 2


def _create_locked_error(directory: StoragePath) -> UserError:
    return UserError(f"{directory}: another run is writing here; wait for it, or choose another --out")


def _read_other_heartbeats(lease_path: StoragePath) -> dict[str, str]:
    names = list_names(lease_path.parent) - {lease_path.name}
    return {name: heartbeat for name in names if (heartbeat := read_text_if_exists(lease_path.with_name(name)))}


def _wait_for_stale_leases(lease_path: StoragePath, directory: StoragePath) -> None:
    """Delete other leases after the timeout, or raise if one changes. This needs no synchronized clocks."""
    heartbeats, deadline = _read_other_heartbeats(lease_path), time.monotonic() + LEASE_TIMEOUT_SECONDS
    while heartbeats and time.monotonic() < deadline:
        time.sleep(_HEARTBEAT_SECONDS / 4)
        previous, heartbeats = heartbeats, _read_other_heartbeats(lease_path)
        for name, heartbeat in heartbeats.items():
            # If two runs start at the same time, the lower lease name wins.
            if heartbeat != previous.get(name) and (heartbeat.startswith("held") or name < lease_path.name):
                raise _create_locked_error(directory)
    with translate_storage_errors(directory):
        for name in heartbeats:
            lease_path.with_name(name).unlink(missing_ok=True)


@contextmanager
def _acquire_lease(directory: StoragePath) -> Iterator[None]:
    """Write heartbeats to a unique file under .lock/ for the duration of the block."""
    lease_path, state, stop_event = directory / ".lock" / uuid.uuid4().hex, "requested", threading.Event()

    def send_heartbeats() -> None:
        while not stop_event.wait(_HEARTBEAT_SECONDS):
            with suppress(UserError):  # the run's other writes report a storage failure
                write_atomically(lease_path, f"{state} {time.monotonic()}")

    write_atomically(lease_path, state)
    heartbeat_thread = threading.Thread(target=send_heartbeats, daemon=True)
    heartbeat_thread.start()
    try:
        _wait_for_stale_leases(lease_path, directory)
        state = "held"
        yield
    finally:
        stop_event.set()
        heartbeat_thread.join()
        with suppress(UserError), translate_storage_errors(lease_path):
            lease_path.unlink(missing_ok=True)


@contextmanager
def lock_directory(directory: StoragePath) -> Iterator[None]:
    """Create and lock `directory`, or raise `UserError` if another run holds it. A killed run's lock expires."""
    create_writable_directory(directory)
    lock_path = directory / ".lock"
    if read_text_if_exists(lock_path):  # locking would truncate it
        raise UserError(f"{lock_path}: not inkmill's lock file; move it, or choose another --out")
    if not isinstance(directory, Path):
        with translate_storage_errors(directory), suppress(FileNotFoundError):
            if lock_path.is_file():  # left by uploading a local run; it would hide the leases under the same name
                directory.fs.rm_file((directory / ".lock").path)
        with _acquire_lease(directory):
            yield
        return
    with translate_storage_errors(directory, "cannot be locked", "free disk space, or choose another --out"):
        try:
            lock = FileLock(directory / ".lock").acquire(blocking=False)
        except Timeout:
            raise _create_locked_error(directory) from None
    with lock:
        yield
