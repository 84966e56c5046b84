"""The Python equivalents of `pipeline.run`. They take its options as keywords, and validate them with its parser."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, TypedDict, Unpack

from PIL import Image

from handwriting.utils.storage import StoragePath
from pipeline import GeneratorName
from pipeline.arguments import parse_arguments
from pipeline.generation import iterate_samples
from pipeline.preparation import prepare_run
from pipeline.run import run_pipeline

type PathOrUrl = str | Path


class SampleOptions(TypedDict, total=False):
    """The options of `pipeline.run` with the same names. `overrides` holds the KEY=VALUE strings of --set."""

    count: int
    seed: int
    generator: GeneratorName
    checkpoint: PathOrUrl
    text: PathOrUrl | Sequence[PathOrUrl]
    fonts: PathOrUrl | Sequence[PathOrUrl]
    styles: PathOrUrl
    real: PathOrUrl
    real_test: PathOrUrl
    unlabeled: PathOrUrl
    skip_bad_rows: bool
    device: Literal["auto", "cpu", "cuda"]
    overrides: Sequence[str]


def _format_arguments(**options: object) -> list[str]:
    arguments = []
    for name, value in options.items():
        flag = "--set" if name == "overrides" else f"--{name.replace('_', '-')}"
        if value is True:
            arguments.append(flag)
        elif value is not None and value is not False:
            # With "=", a value that starts with a hyphen is not taken for an option.
            arguments += [f"{flag}={item}" for item in (value if isinstance(value, list | tuple) else [value])]
    return arguments


def generate_samples(recipe: PathOrUrl, **options: Unpack[SampleOptions]) -> Iterator[tuple[Image.Image, str]]:
    """Return an iterator of (RGB image, text) for `recipe`, generated in this process without writing shards.

    Raises `UserError` for invalid input before iteration starts.
    """
    job = prepare_run(parse_arguments(_format_arguments(recipe=recipe, **options), "pipeline.run")).job
    return ((Image.open(io.BytesIO(sample.jpeg)), sample.text) for sample in iterate_samples(job))


def generate_shards(
    recipe: PathOrUrl,
    output_directory: PathOrUrl | None = None,
    *,
    workers: int | None = None,
    evaluate: bool = True,
    beam_arguments: Sequence[str] = (),
    **options: Unpack[SampleOptions],
) -> StoragePath:
    """Run or resume the pipeline for `recipe`, and return its output directory.

    With `real` or `real_test`, the run ends with an evaluation, unless `evaluate` is false. Raises `UserError` for
    invalid input and for a failed job.
    """
    arguments = _format_arguments(
        recipe=recipe, out=output_directory, workers=workers, no_evaluation=not evaluate, **options
    )
    return run_pipeline([*arguments, *beam_arguments])
