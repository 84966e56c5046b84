"""Generates labeled handwriting as WebDataset shards and, given real lines, measures how much it improves OCR."""

import argparse
import gc
import logging
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from handwriting.utils.cli import run_command
from handwriting.utils.errors import UserError
from handwriting.utils.storage import StoragePath
from pipeline import GC_THRESHOLD
from pipeline.arguments import parse_arguments
from pipeline.supervisor import BeamSubprocess, get_log_path, run_with_retries

if TYPE_CHECKING:
    from pipeline.preparation import PreparedRun

logger = logging.getLogger(__name__)


def _train_recognizers(prepared: PreparedRun, lift_directory: Path) -> None:
    """Evaluate the run or, if there are only unlabeled images, self-train a recognizer on them."""
    # Imported late: the evaluation loads torch.
    from ocr_eval.experiment import measure_lift, self_train
    from ocr_eval.report import format_summary
    from pipeline.job import has_runner_option

    job, split, unlabeled = prepared.job, prepared.split, prepared.unlabeled_lines
    config = job.recipe.evaluation
    # With a runner, --device cuda applies to its workers, and this machine may have no GPU.
    device = "auto" if job.device == "cuda" and has_runner_option(job.beam_arguments) else job.device
    if split:
        result = measure_lift(
            [job.output_path], split, config, lift_directory, device, unlabeled=unlabeled, max_workers=job.worker_count
        )
        logger.info(format_summary(result, lift_directory))
    elif self_train(job.output_path, unlabeled, config, lift_directory, device):
        logger.info(format_summary(None, lift_directory))


def _execute_run(options: argparse.Namespace, beam_process: BeamSubprocess) -> StoragePath:
    # Imported late, so that these modules load while the subprocess loads Beam.
    from pipeline.output import OutputDirectory, create_private_directory, finalize_run
    from pipeline.preparation import prepare_run
    from pipeline.report import LIFT_DIRECTORY, log_cpu_fallbacks, log_summary, log_text_stats, write_reports
    from pipeline.sharding import plan_shards

    prepared = prepare_run(options)
    job, text_sampler = prepared.job, prepared.text_sampler
    trains_recognizers = bool(prepared.split or prepared.unlabeled_lines) and not options.no_evaluation
    directory, private_directory = OutputDirectory(job.output_path), None
    with directory.acquire(prepared.manifest):
        if trains_recognizers or job.style_lines or text_sampler.stats.unwritable_examples:
            private_directory = create_private_directory(directory.path, job.run_id)  # fail before the long work
        log_text_stats(prepared.manifest)

        shard_specs = plan_shards(job.recipe)
        pending_specs = directory.reset_incomplete_shards(shard_specs)
        if finished_count := len(shard_specs) - len(pending_specs):
            logger.info("Resuming: %d of %d shards are already done.", finished_count, len(shard_specs))
        if pending_specs:
            run_with_retries(job, pending_specs, beam_process)
            directory.remove_temporary_files()
        beam_process.close()

        records = directory.read_shard_metadata(shard_specs)
        log_cpu_fallbacks(records)
        if not (manifest := finalize_run(directory, prepared.manifest, records, job.recipe.text.characters)):
            raise UserError(
                f"{directory.path}: the runner finished, but shards are missing; see {get_log_path(job.run_id)}; "
                "repeat the command to resume"
            )
        if manifest.lines_replaced:
            private_directory = create_private_directory(directory.path, job.run_id)
        write_reports(job, text_sampler, manifest, records, private_directory)
        if trains_recognizers and private_directory:
            _train_recognizers(prepared, private_directory / LIFT_DIRECTORY)
            write_reports(job, text_sampler, manifest, records, private_directory)
    log_summary(manifest, directory.path, private_directory, is_evaluated=trains_recognizers and bool(prepared.split))
    return directory.path


def run_pipeline(arguments: Sequence[str]) -> StoragePath:
    """Run or resume the pipeline with command-line `arguments`, and return the output directory.

    Raises `UserError` for invalid input and for a failed job.
    """
    options = parse_arguments(arguments, "pipeline.run", __doc__)
    with closing(BeamSubprocess()) as beam_process:
        return _execute_run(options, beam_process)


def run(arguments: Sequence[str]) -> None:
    """Run the command."""
    run_pipeline(arguments)


if __name__ == "__main__":
    gc.set_threshold(GC_THRESHOLD)
    sys.exit(run_command(run))
