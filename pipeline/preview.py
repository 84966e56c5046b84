"""Previews a run with the same options: samples, characters that fonts lack, and the expected time and size."""

import io
import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from handwriting.datasets.shards import write_samples
from handwriting.pen.fonts import list_font_files, load_font
from handwriting.types import Sample
from handwriting.unicode import split_letter
from handwriting.utils.cli import count_usable_cores, run_command
from handwriting.utils.errors import UserError
from handwriting.utils.storage import create_writable_directory, read_text_if_exists, write_atomically
from handwriting.utils.templating import build_data_url, render_template
from pipeline import GeneratorName
from pipeline.arguments import parse_arguments
from pipeline.generation import build_shard_function
from pipeline.job import limit_torch_threads
from pipeline.preparation import prepare_run
from pipeline.recipe import Recipe
from pipeline.sharding import ShardSpec, plan_shards

PREVIEW_FILE = "preview.html"

_PAGE_TITLE = "<title>inkmill preview</title>"
# Line counts for warm-up and for timing.
_PEN_LINE_COUNTS = (200, 200)
_NEURAL_LINE_COUNTS = (1, 12)
_SAMPLES_PER_GENERATOR = 12
_MAX_LISTED_FONTS = 10
_MAX_LISTED_CHARACTERS = 30


@dataclass(frozen=True, slots=True)
class _Measurement:
    samples: list[Sample]
    seconds_per_line: float  # on one worker
    bytes_per_line: float


def _measure_generator(
    recipe: Recipe, name: GeneratorName, generate_samples: Callable[[ShardSpec], list[Sample]]
) -> _Measurement:
    warmup_count, timed_count = _NEURAL_LINE_COUNTS if name in recipe.neural_generators else _PEN_LINE_COUNTS
    for indices in (range(warmup_count), range(warmup_count, warmup_count + timed_count)):
        spec = ShardSpec(index=0, sample_indices=indices, quotas={name: len(indices)}, seed=recipe.seed)
        start_time, stream = time.perf_counter(), io.BytesIO()
        write_samples(stream, samples := generate_samples(spec))
    return _Measurement(samples, (time.perf_counter() - start_time) / timed_count, stream.tell() / timed_count)


def _list_missing_characters(recipe: Recipe) -> dict[str, str]:
    """Return the base letters and digits that each font lacks. The pen renders diacritics itself."""
    required = sorted({split_letter(character)[0] for character in recipe.text.characters if character.isalnum()})
    missing_by_font = {}
    for font in map(load_font, list_font_files(recipe.pen.fonts) if "pen" in recipe.generator_fractions else ()):
        if missing := [character for character in required if not font.can_typeset(character)]:
            suffix = f" … ({len(missing):,} in total)" if len(missing) > _MAX_LISTED_CHARACTERS else ""
            missing_by_font[font.path.name] = " ".join(missing[:_MAX_LISTED_CHARACTERS]) + suffix
    return missing_by_font


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{5 * math.ceil(seconds / 5)} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.1f} hours"


def _format_size(byte_count: float) -> str:
    return f"{byte_count / 1e6:,.1f} MB" if byte_count < 1e9 else f"{byte_count / 1e9:,.1f} GB"


def _format_estimate(
    recipe: Recipe, measurements: dict[GeneratorName, _Measurement], worker_count: int, startup_seconds: float
) -> str:
    shard_count = len(plan_shards(recipe))
    worker_count = min(worker_count, count_usable_cores(), shard_count)
    line_counts = {name: recipe.count * fraction for name, fraction in recipe.generator_fractions.items()}
    seconds = sum(count * measurements[name].seconds_per_line for name, count in line_counts.items())
    byte_count = sum(count * measurements[name].bytes_per_line for name, count in line_counts.items())
    return (
        f"{recipe.count:,} lines will take about {_format_duration(startup_seconds + seconds / worker_count)} "
        f"on this machine (workers: {worker_count}), without evaluation, "
        f"and about {_format_size(byte_count)} in {shard_count:,} shards."
    )


def preview(arguments: Sequence[str]) -> None:
    """Run the command."""
    start_time = time.perf_counter()
    prepared = prepare_run(parse_arguments(arguments, "pipeline.preview", __doc__))
    job, recipe, page_path = prepared.job, prepared.job.recipe, prepared.job.output_path / PREVIEW_FILE
    if (existing_page := read_text_if_exists(page_path)) and _PAGE_TITLE not in existing_page:
        raise UserError(f"{page_path}: not an inkmill preview; move it, or choose another --out")
    if recipe.neural_generators:
        limit_torch_threads()  # as in a worker
    generate_samples = build_shard_function(job, prepared.text_sampler)
    measurements = {name: _measure_generator(recipe, name, generate_samples) for name in recipe.generator_fractions}
    estimate = _format_estimate(recipe, measurements, job.worker_count, time.perf_counter() - start_time)
    missing_by_font = _list_missing_characters(recipe)
    page = render_template(
        "pipeline",
        "templates/preview.html.jinja",
        estimate=estimate,
        missing_by_font=missing_by_font,
        samples={name: measurement.samples[:_SAMPLES_PER_GENERATOR] for name, measurement in measurements.items()},
        build_data_url=build_data_url,
        manifest=prepared.manifest,
    )
    create_writable_directory(job.output_path)
    write_atomically(page_path, page)

    print(estimate)
    if missing_by_font:
        print(f"Fonts that lack characters of the alphabet: {len(missing_by_font)}. The pen uses other glyphs instead.")
        for font_name, characters in list(missing_by_font.items())[:_MAX_LISTED_FONTS]:
            print(f"  {font_name}: {characters}")
    print(f"{'Samples and the full font list' if len(missing_by_font) > _MAX_LISTED_FONTS else 'Samples'}: {page_path}")


if __name__ == "__main__":
    sys.exit(run_command(preview))
