"""Runs the Beam job in a subprocess, restarts it when a worker dies, and shows progress.

Beam waits forever for a dead worker and answers Ctrl-C with long tracebacks. In a subprocess it can be terminated,
and its output goes to a log. The subprocess (`pipeline.runner.main`) reads the pickled job from stdin, and reports
notices and errors as JSON lines on stdout. Imports here delay its start, so they must stay light.
"""

import json
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import psutil
from tqdm import tqdm

from handwriting.utils.cache import open_cache_entry
from handwriting.utils.errors import UserError
from handwriting.utils.storage import list_names, write_atomically
from pipeline import GC_THRESHOLD

if TYPE_CHECKING:
    from pipeline.job import JobSpec
    from pipeline.sharding import ShardSpec

type Event = Literal[
    "notice",  # a message to show while the job runs
    "submitting",  # from now on, a job on a remote runner may outlive the subprocess
    "user_error",
    "worker_died",
    "crash",
]

_MAX_LOG_BYTES = 1_000_000
_MAX_ATTEMPTS_WITHOUT_PROGRESS = 3
_MIN_POLL_SECONDS = 1
_POLL_INTERVAL_PER_LISTING_SECOND = 20  # listing a large directory on object storage is slow, and is billed
# Reserves stdout for events before any library can print to it.
_SUBPROCESS_CODE = (
    f"import gc, os, sys; gc.set_threshold({GC_THRESHOLD}); event_descriptor = os.dup(1); os.dup2(2, 1); "
    "import pipeline.runner; pipeline.runner.main(int(sys.argv[1]), event_descriptor)"
)

logger = logging.getLogger(__name__)


class WorkerDiedError(UserError):
    """A local worker, or the Beam subprocess itself, was killed. A new subprocess may succeed."""


def get_log_path(run_id: str) -> Path:
    """Return the path of Beam's log. It is in the cache, because it names local paths and the output is shared."""
    with open_cache_entry(["log", run_id]) as entry:
        return entry / "beam.log"


def terminate_descendants(process_id: int) -> None:
    """Terminate workers and Flink's job server, which Beam stops only in an exit handler that a kill skips."""
    with suppress(psutil.Error):
        for child in psutil.Process(process_id).children(recursive=True):
            with suppress(psutil.Error):
                child.terminate()


class BeamSubprocess:
    """A subprocess that runs one job. It starts on construction, so that Beam loads while the job is prepared."""

    def __init__(self) -> None:
        # With -P and this path, it imports inkmill's packages even if the working directory has a `models` package.
        import_paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _SUBPROCESS_CODE, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(import_paths), "OMP_NUM_THREADS": "1"},
        )

    def close(self) -> None:
        """Kill the subprocess and its descendants. Repeated calls have no effect."""
        with suppress(BrokenPipeError), self._process:
            if self._process.poll() is None:
                terminate_descendants(self._process.pid)
            self._process.kill()
        self._log.close()

    def _communicate(self, job: JobSpec, shard_specs: Sequence[ShardSpec]) -> dict[Event, str]:
        """Send the job, log notices as they arrive, and return all events once the subprocess has exited."""
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError), self._process.stdin:
            self._process.stdin.write(pickle.dumps((job, shard_specs)))
        events = {}
        for event, message in map(json.loads, self._process.stdout):
            events[event] = message
            if event == "notice":
                with tqdm.external_write_mode():
                    logger.info(message)
        self._process.wait()
        return events

    def run_job(self, job: JobSpec, shard_specs: Sequence[ShardSpec]) -> None:
        """Generate `shard_specs`, and raise `UserError` if the job fails."""
        events, exit_code = self._communicate(job, shard_specs), self._process.returncode
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _MAX_LOG_BYTES))
        hint = "repeat the command to resume"
        with suppress(UserError):  # the job may have failed because the disk is full
            write_atomically(log_path := get_log_path(job.run_id), self._log.read())
            hint = f"see {log_path}; {hint}"
        if "user_error" in events:
            raise UserError(events["user_error"])
        if "crash" in events:
            raise UserError(f"the Beam job failed ({events['crash']}); {hint}")
        if exit_code and "submitting" in events:
            raise UserError(
                f"the process that monitors the job exited with code {exit_code}; "
                f"cancel the job on {events['submitting']} if it is still running; {hint}"
            )
        if exit_code < 0 or "worker_died" in events:
            raise WorkerDiedError(f"a worker died, possibly out of memory; try fewer --workers; {hint}")
        if exit_code:
            raise UserError(f"the Beam job exited with code {exit_code}; {hint}")


@contextmanager
def _show_progress(job: JobSpec, shard_specs: Sequence[ShardSpec]) -> Iterator[None]:
    """Show a progress bar that advances as shard files appear, which works with every runner."""
    pending_line_counts = {spec.file_name: len(spec.sample_indices) for spec in shard_specs}
    stop_event = threading.Event()

    def poll_directory() -> None:
        is_stopped, listing_seconds = False, 0.0
        while not is_stopped:
            is_stopped = stop_event.wait(max(_MIN_POLL_SECONDS, _POLL_INTERVAL_PER_LISTING_SECOND * listing_seconds))
            start_time = time.monotonic()
            with suppress(UserError):  # the workers report storage errors
                if line_count := sum(pending_line_counts.pop(name, 0) for name in list_names(job.output_path)):
                    progress_bar.update(line_count)
            listing_seconds = time.monotonic() - start_time

    initial = job.recipe.count - sum(pending_line_counts.values())
    with tqdm(total=job.recipe.count, initial=initial, desc="Writing", unit="line", smoothing=0) as progress_bar:
        thread = threading.Thread(target=poll_directory, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()


def run_with_retries(job: JobSpec, shard_specs: Sequence[ShardSpec], beam_process: BeamSubprocess) -> None:
    """Generate `shard_specs` in `beam_process`, and continue in a new subprocess whenever a worker dies."""
    attempts_without_progress = 0
    with _show_progress(job, shard_specs):
        while True:
            try:
                with closing(beam_process):
                    return beam_process.run_job(job, shard_specs)
            except WorkerDiedError:
                file_names = list_names(job.output_path)
                remaining = [spec for spec in shard_specs if spec.file_name not in file_names]
                attempts_without_progress = attempts_without_progress + 1 if len(remaining) == len(shard_specs) else 0
                if attempts_without_progress == _MAX_ATTEMPTS_WITHOUT_PROGRESS:
                    raise
            if not remaining:
                return
            with tqdm.external_write_mode():
                logger.warning("A worker died. Restarting the workers for the remaining %d shards.", len(remaining))
            shard_specs, beam_process = remaining, BeamSubprocess()
