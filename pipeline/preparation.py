"""Turns command-line options into a validated job, before any long work starts or any output is written."""

import argparse
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from handwriting.augment.background_measurement import resolve_backgrounds
from handwriting.datasets.labeled_line import LabeledLine, inline_cached_images
from handwriting.datasets.manifest import Manifest
from handwriting.datasets.splits import (
    Split,
    check_no_overlap,
    exclude_copies,
    load_split,
    load_style_lines,
    shuffle_lines,
)
from handwriting.recipe_file import RecipeFile, merge_configs, read_recipe_file
from handwriting.text.sampler import TextSampler
from handwriting.utils.config import REDACT_PATHS, parse_config
from handwriting.utils.storage import StoragePath, compute_json_digest, is_url, resolve_path
from models.checkpoint import find_checkpoint
from models.registry import load_metadata
from ocr_eval.arms import validate_real_line_counts
from pipeline.adaptation import adapt_recipe
from pipeline.job import (
    JobSpec,
    build_validated_text_sampler,
    compute_input_digests,
    fetch_checkpoints,
    has_runner_option,
)
from pipeline.output import OutputDirectory
from pipeline.recipe import Recipe, parse_recipe

_MAX_STYLE_LINES = 10_000  # the list is serialized with the job
# Input files enter the run id by their digests, not their paths. The other keys do not affect the shards.
_EXCLUDED_FROM_RUN_ID = {
    "text": {"files": True, "sources": {"__all__": {"files"}}},
    "pen": {"fonts"},
    "generators": {"__all__": {"checkpoint"}},
    "read_back": {"checkpoint"},
    "adapt": True,
    "evaluation": True,
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class PreparedRun:
    """The job, and the values that only the launcher needs."""

    job: JobSpec
    manifest: Manifest  # without shards
    text_sampler: TextSampler
    split: Split | None  # of the real lines
    unlabeled_lines: Sequence[LabeledLine] = ()


def resolve_recipe(recipe_file: RecipeFile, options: argparse.Namespace) -> Recipe:
    """Return the recipe of `recipe_file`, with the options that override it."""
    overrides = {key: value for key in ("count", "seed") if (value := getattr(options, key)) is not None}
    raw_config = merge_configs(recipe_file.raw_config, overrides)
    recipe = parse_config(Recipe, raw_config, f"recipe {options.recipe}", recipe_file.directory)
    if options.text:
        raw_config = merge_configs(raw_config, {"text": {"files": [path.absolute() for path in options.text]}})
    if options.fonts:
        fonts = [*recipe.pen.fonts, *(path.absolute() for path in options.fonts)]
        raw_config = merge_configs(raw_config, {"pen": {"fonts": fonts}})
    if options.generator:
        section = raw_config["generators"].get(options.generator, {}) | {"share": 1}
        if checkpoint := options.checkpoint:
            # A URL is kept, because each machine fetches its own copy.
            section["checkpoint"] = resolve_path(checkpoint) if is_url(checkpoint) else find_checkpoint(checkpoint)
        raw_config["generators"] = {options.generator: section}
    return parse_recipe(raw_config, options.recipe, recipe_file.directory)


def _load_unlabeled_lines(options: argparse.Namespace, split: Split | None) -> list[LabeledLine]:
    """Load --unlabeled without any labels that it has, and without copies of the lines of `split`."""
    if not (path := options.unlabeled):
        return []
    lines = load_style_lines(path, exclude_test_split=not options.real_test, skip_bad_rows=options.skip_bad_rows)
    if split:
        line_count = len(lines)
        lines = exclude_copies(lines, [*split.train, *split.test])
        if dropped_count := line_count - len(lines):
            logger.info(f"{path}: skipped {dropped_count:,} of {line_count:,} images, which are labeled or test lines.")
    for line in lines:
        line.text = ""
    return lines


def _select_style_lines(
    options: argparse.Namespace, recipe: Recipe, lines: Sequence[LabeledLine]
) -> Sequence[LabeledLine]:
    """Return the style references: those of --styles, or else `lines`."""
    if options.styles:
        # The test split of --styles is held out, unless --real-test names other test lines.
        lines = load_style_lines(
            options.styles, exclude_test_split=not options.real_test, skip_bad_rows=options.skip_bad_rows
        )
    if not recipe.neural_generators:
        if options.styles:
            logger.info("--styles has no effect, because the pen does not use style references.")
        return ()
    return inline_cached_images(lines if len(lines) <= _MAX_STYLE_LINES else shuffle_lines(lines)[:_MAX_STYLE_LINES])


def create_manifest(job: JobSpec, text_sampler: TextSampler, adaptation_lines: Sequence[LabeledLine] = ()) -> Manifest:
    """Return the manifest of a run without shards. Runs that generate the same shards get the same run id."""
    recipe, digests = job.recipe, compute_input_digests(job, text_sampler)
    real_images = {line.digest for line in (*job.style_lines, *adaptation_lines)}
    for model_type, directory in fetch_checkpoints(recipe).items():
        real_images.update(load_metadata(directory, model_type).training.real_images)
    hashed_config = recipe.model_dump(mode="json", exclude=_EXCLUDED_FROM_RUN_ID)  # type: ignore[arg-type]
    return Manifest(
        product_version=job.product_version,
        run_id=compute_json_digest([job.product_version, hashed_config, digests])[:16],
        count=recipe.count,
        recipe=recipe.model_dump(mode="json", exclude={"evaluation"}, context=REDACT_PATHS),
        digests=digests,
        text=text_sampler.stats,
        real_images=tuple(sorted(real_images)),
    )


def _choose_default_output_path(recipe_name: str, manifest: Manifest) -> StoragePath:
    """Return out/RECIPE, or out/RECIPE-ID if that exists or the former contains another run."""
    path = Path("out", recipe_name).absolute()
    path_with_id = path.with_name(f"{recipe_name}-{manifest.run_id[:8]}")
    return path_with_id if path_with_id.exists() or OutputDirectory(path).find_conflict(manifest) else path


def prepare_run(options: argparse.Namespace) -> PreparedRun:
    """Load and validate the inputs that `options` name, and adapt the recipe to the real lines."""
    if options.device == "cuda" and not has_runner_option(options.beam_arguments):  # remote workers check their GPUs
        from models.device import choose_device  # imported late: it loads torch

        choose_device("cuda")
    recipe_file = read_recipe_file(options.recipe, options.set)
    recipe, split = resolve_recipe(recipe_file, options), None
    # Measured here, so that workers need no access to the images and the run id depends on their content.
    recipe = recipe.model_copy(update={"augment": resolve_backgrounds(recipe.augment)})
    if options.real or options.real_test:
        split = load_split(options.real, options.real_test, skip_bad_rows=options.skip_bad_rows)
    unlabeled_lines = _load_unlabeled_lines(options, split)
    real_lines = [*(split.train if split else ()), *unlabeled_lines]
    style_lines = _select_style_lines(options, recipe, real_lines)
    recipe, adaptation_lines = adapt_recipe(recipe, recipe_file.user_overrides, real_lines)
    job = JobSpec(recipe, style_lines, options.device)
    text_sampler = build_validated_text_sampler(recipe)
    manifest = create_manifest(job, text_sampler, [*adaptation_lines, *unlabeled_lines])
    if split:
        check_no_overlap(split.test, set(manifest.real_images), "the style references or the generators' training data")
        validate_real_line_counts(split.train, set(manifest.real_images), recipe.evaluation)
    job = replace(
        job,
        output_path=options.out.absolute() if options.out else _choose_default_output_path(recipe_file.name, manifest),
        worker_count=options.workers,
        beam_arguments=options.beam_arguments,
        run_id=manifest.run_id,
        input_digests=manifest.digests,
    )
    return PreparedRun(
        job=job, manifest=manifest, text_sampler=text_sampler, split=split, unlabeled_lines=unlabeled_lines
    )
