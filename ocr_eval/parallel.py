"""Train arms in parallel, one process per core, because a small CRNN gains little from a second thread."""

import logging
import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tqdm import tqdm

from handwriting.utils.cli import configure_logging, count_usable_cores
from handwriting.utils.errors import UserError
from ocr_eval.arms import Arm, ArmDirectory, compute_weights_digest
from ocr_eval.config import CRNN_PRESET_NAMES, ArmTrainingConfig

logger = logging.getLogger(__name__)

_MAX_WORKERS = 8  # each uses about 2 GB of memory
_MIN_STEPS_FOR_ESTIMATE = 40  # the first steps are slower than the rest


@dataclass(frozen=True, slots=True)
class _SharedProgress:
    """Shared memory: two arrays with an element per job, and a flag that the parent process sets."""

    steps: Any
    seconds_per_step: Any
    stop_requested: Any


_progress: _SharedProgress  # set in each worker by `_initialize_worker`


def _exit_with_parent() -> None:
    """Exit when the parent process does. An idle worker would otherwise block forever on its job queue."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _initialize_worker(progress: _SharedProgress, thread_count: int) -> None:
    global _progress
    _progress = progress
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C by setting `stop_requested`
    configure_logging()
    import cv2
    import torch

    torch.set_num_threads(thread_count)
    cv2.setNumThreads(1)


def _run_job(job_index: int, arm: Arm, config: ArmTrainingConfig, directory: ArmDirectory, device: str) -> None:
    from ocr_eval.training import train_arm  # imported lazily so that only the workers load the trainer

    def publish_progress(step: int, seconds_per_step: float) -> None:
        _progress.steps[job_index], _progress.seconds_per_step[job_index] = step, seconds_per_step
        if _progress.stop_requested.value:
            raise KeyboardInterrupt

    if not _progress.stop_requested.value:
        train_arm(arm, config, directory, device, publish_progress)


def _estimate_remaining_minutes(progress: _SharedProgress, step_counts: Sequence[int], worker_count: int) -> int | None:
    """Assign each job to the least loaded worker, at the slowest measured rate. Return None until there is a rate."""
    jobs = zip(progress.steps, progress.seconds_per_step, strict=True)
    step_durations: list[float] = [seconds for step, seconds in jobs if seconds and step >= _MIN_STEPS_FOR_ESTIMATE]
    if not step_durations:
        return None
    steps_by_worker = [0] * worker_count
    for step, step_count in zip(progress.steps, step_counts, strict=True):
        steps_by_worker[steps_by_worker.index(min(steps_by_worker))] += step_count - step
    return math.ceil(max(steps_by_worker) * max(step_durations) / 60)


def _run_jobs(
    jobs: Mapping[ArmDirectory, Arm], config: ArmTrainingConfig, device: str, max_workers: int | None
) -> None:
    if config.reader in CRNN_PRESET_NAMES:
        worker_count, thread_count = min(len(jobs), max_workers or min(count_usable_cores(), _MAX_WORKERS)), 1
    else:
        worker_count, thread_count = 1, max_workers or count_usable_cores()
    step_counts = [arm.resolve_config(config).steps for arm in jobs.values()]
    context = multiprocessing.get_context("spawn")
    progress = _SharedProgress(
        context.RawArray("q", len(jobs)), context.RawArray("d", len(jobs)), context.RawValue("b")
    )
    description = f"Training {len(jobs)} recognizers"
    with (
        ProcessPoolExecutor(worker_count, context, _initialize_worker, (progress, thread_count)) as pool,
        tqdm(total=sum(step_counts), desc=description, unit="step", mininterval=5) as progress_bar,
    ):
        pending = {
            pool.submit(_run_job, job_index, arm, config, directory, device)
            for job_index, (directory, arm) in enumerate(jobs.items())
        }
        minutes = None
        try:
            while pending:
                finished, pending = wait(pending, timeout=1, return_when=FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                progress_bar.update(sum(progress.steps) - progress_bar.n)
                if not minutes and (minutes := _estimate_remaining_minutes(progress, step_counts, worker_count)):
                    with tqdm.external_write_mode():
                        logger.info("Estimated time: %d min. If interrupted, repeat the command to resume.", minutes)
        except BrokenProcessPool:
            raise UserError(
                "a training process exited unexpectedly, possibly out of memory; repeat the command to resume"
            ) from None
        finally:
            progress.stop_requested.value = True


def train_arms(
    arms: Sequence[Arm], config: ArmTrainingConfig, output_directory: Path, device: str, max_workers: int | None = None
) -> list[ArmDirectory]:
    """Train the arms that are not yet complete in `output_directory`, and return the directory of every arm."""
    get_weights_digest, directories = cache(compute_weights_digest), []
    for arm in arms:
        arm_config = arm.resolve_config(config)
        name = arm.compute_directory_name(arm_config, get_weights_digest(arm_config))
        directories.append(ArmDirectory(output_directory / "arms" / name))
    if jobs := {directory: arm for directory, arm in zip(directories, arms, strict=True) if not directory.is_trained}:
        _run_jobs(jobs, config, device, max_workers)
    return directories
