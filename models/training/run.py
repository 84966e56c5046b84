"""Trains one model into one output directory, with loss curves and samples. The same config resumes a stopped run."""

import csv
import io
import logging
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import torch
from accelerate import Accelerator
from matplotlib.figure import Figure

from handwriting.image.compositing import stack_lines
from handwriting.pen.fonts import list_font_files
from handwriting.utils.cli import count_usable_cores
from handwriting.utils.config import REDACT_PATHS
from handwriting.utils.errors import UserError
from handwriting.utils.locking import lock_directory
from handwriting.utils.rng import create_rng
from handwriting.utils.storage import compute_file_digest, compute_json_digest, open_atomic_file, write_atomically
from models.checkpoint import contains_checkpoint
from models.data.synthetic import get_text_file_versions
from models.device import choose_device
from models.optimization import TrainingLimits
from models.recognizer.crnn_training import build_crnn_task
from models.recognizer.training import build_recognizer_task
from models.style_estimator.training import build_style_estimator_task
from models.training.dataset import SeededBatchDataset, iterate_device_batches
from models.training.task import Task, TaskConfig
from models.training.trainer import Progress, Trainer, create_accelerator, read_run_id
from models.vae.training import build_vae_task

logger = logging.getLogger(__name__)

_CURVES_TABLE_FILE = "curves.csv"
_CURVES_IMAGE_FILE = "curves.png"
_SAMPLES_IMAGE_FILE = "samples.png"
_CHECKPOINT_SUFFIXES = (".json", ".safetensors", ".pth", ".pt")
_MAX_LOADER_WORKERS = 8


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainingRunConfig:
    """One training run. `optimization_overrides` replaces fields of the task's `OptimizationConfig`."""

    model_name: str
    task_config: TaskConfig
    output_directory: Path
    limits: TrainingLimits
    optimization_overrides: dict[str, Any]
    device: str
    save_seconds: float
    compiles: bool = False
    quantize: bool = False


def build_task(model_name: str, config: TaskConfig) -> Task:
    """Return the task for a model name of `models.train`."""
    # The late imports load diffusers or transformers, which takes seconds that the other models do not need.
    match model_name:
        case "reader":
            return build_crnn_task(config)
        case "recognizer":
            return build_recognizer_task(config)
        case "gauge":
            return build_style_estimator_task(config)
        case "emuru-vae" if config.preset != "paper":
            return build_vae_task(config)
        case "emuru":
            from models.emuru.training import build_emuru_task

            return build_emuru_task(config)
        case "constant":
            from models.constant.training import build_constant_task

            return build_constant_task(config)
    from models.vae import auxiliary

    builders = {
        "emuru-htr": auxiliary.build_auxiliary_recognizer_task,
        "emuru-writer": auxiliary.build_writer_classifier_task,
        "emuru-vae": auxiliary.build_paper_vae_task,
    }
    return builders[model_name](config)


def _compute_checkpoint_digests(checkpoint: Path) -> list[str]:
    files = [checkpoint] if checkpoint.is_file() else sorted(checkpoint.glob("*"))
    return [compute_file_digest(file) for file in files if file.suffix.lower() in _CHECKPOINT_SUFFIXES]


def compute_run_id(run: TrainingRunConfig) -> str:
    """Return a digest of the values and file contents that define `run`. It depends on no path and no device."""
    config = run.task_config
    recipe_sections = (*config.texts, config.pen, config.augment)
    inputs = {
        "model": run.model_name,
        "preset": config.preset,
        "recipes": [section.model_dump(mode="json", context=REDACT_PATHS) for section in recipe_sections],
        "text_files": get_text_file_versions(config.texts),
        "fonts": list(map(compute_file_digest, list_font_files(config.pen.fonts))),
        "data": [
            (dataset.weight, [(line.digest, line.text, line.writer) for line in dataset.lines])
            for dataset in config.real_datasets
        ],
        "init": config.init_checkpoint and _compute_checkpoint_digests(config.init_checkpoint),
        "components": {name: _compute_checkpoint_digests(path) for name, path in config.component_checkpoints.items()},
        "flags": (config.long_lines, config.converts_to_segments, config.adds_european_letters),
        "real_fraction": config.real_fraction,
        "synthetic_lines": config.synthetic_line_count,
        "limits": astuple(run.limits),
        "optimization": run.optimization_overrides,
        "seed": config.seed,
    }
    return compute_json_digest(inputs)[:16]


def check_output_directory(run: TrainingRunConfig) -> None:
    """Raise UserError if `run` would overwrite files other than those of its own unfinished run."""
    directory = run.output_directory
    stored_run_id = read_run_id(directory)
    if stored_run_id and stored_run_id == compute_run_id(run):
        return
    if stored_run_id or contains_checkpoint(directory):
        raise UserError(
            f"{directory}: already contains a checkpoint; choose another --out, with --init {directory} to continue it"
        )
    for name in (_CURVES_TABLE_FILE, _CURVES_IMAGE_FILE, _SAMPLES_IMAGE_FILE):
        if (directory / name).exists():
            raise UserError(f"{directory / name}: training would overwrite this file; choose another --out")


def _update_curves(directory: Path, progress: Progress) -> None:
    """Append `progress` to the table of metrics, and plot the table."""
    path = directory / _CURVES_TABLE_FILE
    stored_rows = csv.DictReader(path.read_text(encoding="utf-8").splitlines() if path.exists() else [])
    rows = [{name: float(value) for name, value in row.items()} for row in stored_rows]
    rows = [row for row in rows if row["step"] < progress.step]  # a resumed run may repeat steps
    rows.append({"step": progress.step, "minutes": progress.minutes, **progress.metrics})
    table = io.StringIO()
    writer = csv.DictWriter(table, rows[-1])
    writer.writeheader()
    writer.writerows({name: f"{value:.7g}" for name, value in row.items()} for row in rows)
    write_atomically(path, table.getvalue())

    figure = Figure(figsize=(3.4 * len(progress.metrics), 2.8), layout="constrained")
    for name, axes in zip(progress.metrics, figure.subplots(1, len(progress.metrics), squeeze=False)[0], strict=True):
        axes.plot([row["step"] for row in rows], [row[name] for row in rows], marker=".")
        axes.set(title=name, xlabel="step")
    with open_atomic_file(directory / _CURVES_IMAGE_FILE) as stream:
        figure.savefig(stream, format="png")


def _save_outputs(run: TrainingRunConfig, task: Task, trainer: Trainer, progress: Progress) -> None:
    directory = run.output_directory
    trainer.save_state()  # first, because a checkpoint without a state file counts as finished
    with trainer.moving_average.swap_parameters():
        task.model.save(directory, quantize=run.quantize)
        samples = task.render_samples()
    _update_curves(directory, progress)
    if samples:
        image = 255 - stack_lines(samples, margin=2)
        write_atomically(directory / _SAMPLES_IMAGE_FILE, cv2.imencode(".png", image)[1].tobytes())
    metrics = ", ".join(f"{name} {value:.4g}" for name, value in progress.metrics.items())
    logger.info(
        "%3.0f%%  step %d, %.1f min: %s", 100 * progress.progress_fraction, progress.step, progress.minutes, metrics
    )


def _train_model(run: TrainingRunConfig, accelerator: Accelerator) -> None:
    config = replace(run.task_config, device=accelerator.device)
    torch.manual_seed(config.seed % 2**63)
    task = build_task(run.model_name, config)
    model, optimization_config = task.model, replace(task.optimization_config, **run.optimization_overrides)
    real_images = sorted({*model.history.real_images, *(line.digest for line in config.real_lines)})
    model.history = model.history.model_copy(update={"real_images": tuple(real_images)})
    # The checkpoint's step count is part of the seed, so that a run continued with --init gets new batches.
    create_batch_rng = partial(create_rng, config.seed, "training", model.history.steps, accelerator.process_index)

    def iterate_batches(first_batch_index: int) -> Iterator[Any]:
        batch_size = optimization_config.batch_size
        if task.sample_batch:
            return iterate_device_batches(partial(task.sample_batch, batch_size), create_batch_rng, first_batch_index)
        dataset = SeededBatchDataset(
            sample_examples=task.sample_examples,
            create_block_rng=create_batch_rng,
            batch_size=batch_size,
            get_size=task.get_size,
            get_group=task.get_group,
            collate=task.collate,
        )
        if config.device.type == "cpu":  # training itself uses all cores
            return dataset.iterate(first_batch_index)
        worker_count = min(_MAX_LOADER_WORKERS, max(0, count_usable_cores() // accelerator.num_processes - 1))
        return dataset.iterate(first_batch_index, worker_count=worker_count, pin_memory=True)

    trainer = Trainer(
        model,
        optimization_config,
        run.limits,
        accelerator,
        state_directory=run.output_directory,
        run_id=compute_run_id(run),
        compiles=run.compiles,
    )
    trainer.fit(iterate_batches, partial(_save_outputs, run, task, trainer), report_seconds=run.save_seconds)


def run_training(run: TrainingRunConfig) -> None:
    """Train the model of `run`, or resume it, while holding the lock of its output directory."""
    accelerator = create_accelerator(choose_device(run.device))
    with lock_directory(run.output_directory) if accelerator.is_main_process else nullcontext():
        check_output_directory(run)
        accelerator.wait_for_everyone()
        _train_model(run, accelerator)
        accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        logger.info("The checkpoint is in %s", run.output_directory)
    accelerator.free_memory()
