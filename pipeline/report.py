"""Describes a run to the user: in log messages, and in report.html, a self-contained page."""

import logging
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from handwriting.datasets.manifest import Manifest
from handwriting.datasets.shards import read_samples
from handwriting.text.filtering import format_replacements
from handwriting.text.sampler import TextSampler
from handwriting.types import Sample
from handwriting.utils.cli import get_command_name
from handwriting.utils.storage import StoragePath, retry_transient_errors, write_atomically
from handwriting.utils.templating import build_data_url, build_png_url, render_template
from ocr_eval.results import RESULT_FILE, load_lift_result
from pipeline.job import JobSpec, build_style_sampler
from pipeline.output import REPORT_FILE, ShardMetadata, get_sibling_path

LIFT_DIRECTORY = "lift"  # within the private directory

_TEMPLATE = "templates/report.html.jinja"
_SAMPLES_PER_GENERATOR = 10
_MAX_LISTED_CHARACTERS = 20

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _ReportSample:
    sample: Sample
    image_url: str
    reference_url: str | None


@retry_transient_errors
def _load_report_samples(job: JobSpec, text_sampler: TextSampler, manifest: Manifest) -> dict[str, list[_ReportSample]]:
    """Return the first samples of each generator."""
    style_sampler = build_style_sampler(job, text_sampler)
    samples: dict[str, list[_ReportSample]] = {name: [] for name in manifest.generators}
    target_counts = {name: min(line_count, _SAMPLES_PER_GENERATOR) for name, line_count in manifest.generators.items()}
    for sample in (sample for shard in manifest.shards for sample in read_samples(job.output_path / shard.name)):
        if len(samples[sample.generator]) < target_counts[sample.generator]:
            is_neural = sample.generator in job.recipe.neural_generators
            style = style_sampler.sample_reference(sample.index) if is_neural else None
            # The style of a replacement text was sampled for another index.
            reference_url = build_png_url(255 - style.ink_mask) if style and style.name == sample.style else None
            samples[sample.generator].append(_ReportSample(sample, build_data_url("jpeg", sample.jpeg), reference_url))
        if all(len(samples[name]) == count for name, count in target_counts.items()):
            break
    return samples


def _sum_stage_seconds(records: Sequence[ShardMetadata]) -> dict[str, float]:
    totals = defaultdict[str, float](float)
    for record in records:
        for stage_name, seconds in record.stage_seconds.items():
            totals[stage_name] += seconds
    return dict(totals)


def write_reports(
    job: JobSpec,
    text_sampler: TextSampler,
    manifest: Manifest,
    records: Sequence[ShardMetadata],
    private_directory: Path | None,
) -> None:
    """Write report.html beside the shards, and a version with real lines and unused text to `private_directory`."""
    context = {
        "manifest": manifest,
        "samples": _load_report_samples(job, text_sampler, manifest),
        "character_counts": {character: count for character, count in manifest.characters.items() if character != " "},
        "has_real_references": bool(job.style_lines),
        "lift": private_directory and load_lift_result(private_directory / LIFT_DIRECTORY / RESULT_FILE),
        "stage_seconds": _sum_stage_seconds(records),
        "timed_shard_count": sum(1 for record in records if record.stage_seconds),
    }
    write_atomically(job.output_path / REPORT_FILE, render_template("pipeline", _TEMPLATE, **context, is_private=False))
    if private_directory:
        context["replaced_lines"] = list(map(text_sampler.sample_line, manifest.replaced_indices))
        context["dropped_lines"] = text_sampler.stats.unwritable_examples
        page = render_template("pipeline", _TEMPLATE, **context, is_private=True)
        write_atomically(private_directory / REPORT_FILE, page)


def log_text_stats(manifest: Manifest) -> None:
    """Log which text lines and characters the run drops or replaces."""
    stats = manifest.text
    if line_count := stats.dropped["unwritable"]:
        characters = " ".join(dict(stats.unwritable_characters.most_common(_MAX_LISTED_CHARACTERS)))
        logger.info(
            f"Dropped {line_count:,} text lines with unsupported characters ({characters}); "
            "the private report lists them."
        )
    if line_count := stats.dropped["encoding damage"]:
        logger.info(f"Dropped {line_count:,} text lines with encoding errors, such as '?' in place of a letter.")
    if stats.lookalikes:
        logger.info(f"Replaced look-alike characters in the text: {format_replacements(stats.lookalikes)}.")
    if stats.left_out:
        logger.info(f"No line will contain {' '.join(stats.left_out)}, which the weights lack; the pen can add them.")


def log_cpu_fallbacks(records: Sequence[ShardMetadata]) -> None:
    """Log why workers did not use a GPU. Their own output reaches only their logs."""
    for reason, shard_count in Counter(record.cpu_fallback for record in records if record.cpu_fallback).items():
        logger.info(f"{shard_count:,} of {len(records):,} shards were generated on the CPU, because {reason}.")


def log_summary(
    manifest: Manifest, directory: StoragePath, private_directory: Path | None, *, is_evaluated: bool
) -> None:
    """Log where the outputs are and, unless the run `is_evaluated`, the command that evaluates it."""
    if manifest.lines_replaced:
        logger.info(f"{manifest.lines_replaced:,} lines failed read-back and were replaced; see the private report.")
    line_counts = ", ".join(f"{name} {line_count:,}" for name, line_count in manifest.generators.items())
    logger.info(f"{manifest.count:,} lines ({line_counts}) are in {len(manifest.shards)} shards in {directory}")
    logger.info(f"Samples and statistics: {directory / REPORT_FILE}")
    if private_directory:
        logger.info(f"Private, do not share (a report with your real lines, and any evaluation): {private_directory}")
    if not is_evaluated:
        options = shlex.join(["--shards", str(directory), "--out", str(get_sibling_path(directory, "lift"))])
        logger.info("To measure the OCR gain on your own lines (docs/data.md lists the formats):")
        logger.info(f"  {get_command_name('ocr_eval.lift')} {options} --real YOUR_LINES")
