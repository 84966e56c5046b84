"""Measure what each generator contributes to OCR accuracy, with bundled weights and fine-tuned on 100 real lines."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.common import (
    CINNAMON,
    BenchmarkContext,
    add_experiment_options,
    build_mixed_arm,
    create_benchmark_context,
    format_with_interval,
    run_module,
)
from handwriting.datasets.manifest import read_manifest
from handwriting.datasets.synthetic import SyntheticSet
from handwriting.utils.cli import Parser, run_command
from handwriting.utils.storage import write_atomically
from models.checkpoint import is_training_finished
from ocr_eval.arms import Arm
from ocr_eval.config import ArmTrainingConfig
from ocr_eval.results import format_markdown_table

_REAL_LINE_COUNT = 100
_SYNTHETIC_LINE_COUNT = 4000
_GENERATOR_LINE_COUNT = 800  # the synthetic lines that the tested generator writes; the pen writes the rest
_TRAINING_CONFIG = ArmTrainingConfig(reader="small", steps=1500)
_FINE_TUNING_STEPS = {"reader": 1500, "emuru": 600, "constant": 600}
_NEURAL_GENERATORS = ("emuru", "constant")
_PARTS = ("alone", "mixed", "fine-tuned")


def _fine_tune_model(context: BenchmarkContext, model_type: str) -> Path:
    directory = context.output_directory / "tuned" / model_type
    if not is_training_finished(directory):
        data_options = ("--data", context.prepare_training_directory(CINNAMON, _REAL_LINE_COUNT), "--no-holdout")
        training_options = ("--init", "bundled", "--steps", _FINE_TUNING_STEPS[model_type], "--device", context.device)
        run_module("models.train", model_type, *data_options, *training_options, "--out", directory)
    return directory


def _generate_mixed_dataset(context: BenchmarkContext, generator: str, *, is_fine_tuned: bool) -> SyntheticSet:
    """Generate a pen dataset in which `generator` writes a fifth of the lines."""
    generator_fraction = _GENERATOR_LINE_COUNT / _SYNTHETIC_LINE_COUNT
    fractions = dict.fromkeys(_NEURAL_GENERATORS, 0.0) | {"pen": 1 - generator_fraction}
    fractions[generator] += generator_fraction
    overrides = [f"generators.{name}.share={fraction}" for name, fraction in fractions.items()]
    if is_fine_tuned:
        overrides.append(f"generators.{generator}.checkpoint={_fine_tune_model(context, generator)}")
        overrides.append(f"read_back.checkpoint={_fine_tune_model(context, 'reader')}")
    arguments = ("--count", _SYNTHETIC_LINE_COUNT, "--set", *overrides)
    name_suffix = f"-{generator}-tuned" if is_fine_tuned else f"-{generator}"
    return context.generate_adapted_dataset(CINNAMON, _REAL_LINE_COUNT, *arguments, name_suffix=name_suffix)


def _measure_contributions(context: BenchmarkContext, parts: Collection[str]) -> list[list[str]]:
    """Return a table with a row for each generator and kind of weights, and the columns that `parts` selects."""
    variants = {"pen": ("pen", False)}
    for generator in _NEURAL_GENERATORS:
        variants[f"{generator}, bundled"] = (generator, False)
        if "fine-tuned" in parts:
            variants[f"{generator}, fine-tuned"] = (generator, True)
    real_lines = context.load_training_lines(CINNAMON, _REAL_LINE_COUNT)
    arms, columns = {}, {"Generator": list(variants)}
    rejection_rates = []
    for name, (generator, is_fine_tuned) in variants.items():
        synthetic_set = _generate_mixed_dataset(context, generator, is_fine_tuned=is_fine_tuned)
        if "alone" in parts:
            arms[name, "alone"] = Arm(
                synthetic=replace(synthetic_set, generator=generator).take_first(_GENERATOR_LINE_COUNT)
            )
        if "mixed" in parts:
            arms[name, "mixed"] = build_mixed_arm(real_lines, synthetic_set, _TRAINING_CONFIG)
        manifest = read_manifest(synthetic_set.shards[0].parent)
        rejection_rates.append(sum(manifest.rejected[generator].values()) / manifest.attempted[generator])
    context.train_recognizers(list(arms.values()), _TRAINING_CONFIG)

    cers = {key: context.evaluate_arm(arm, _TRAINING_CONFIG, CINNAMON) for key, arm in arms.items()}
    if "alone" in parts:
        columns[f"{_GENERATOR_LINE_COUNT} lines alone"] = [f"{cers[name, 'alone'][0]:.1f}" for name in variants]
    if "mixed" in parts:
        columns["In the mix"] = [f"{cers[name, 'mixed'][0]:.1f}" for name in variants]
        columns["Against the pen"] = [
            "-" if name == "pen" else format_with_interval(cers[name, "mixed"] - cers["pen", "mixed"], "+.1f")
            for name in variants
        ]
    columns["Words rejected"] = [f"{rate:.0%}" for rate in rejection_rates]
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def main(arguments: Sequence[str]) -> None:
    """Print the table, and write it to contributions.md in --out."""
    parser = Parser("benchmarks.contributions", __doc__)
    add_experiment_options(parser)
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=_PARTS,
        default=_PARTS,
        help=f"alone: train on {_GENERATOR_LINE_COUNT} lines of each generator; mixed: add pen and real lines; "
        "fine-tuned: repeat those parts with fine-tuned generators, which is slow (default: all)",
    )
    options = parser.parse_args(arguments)
    if set(options.parts) == {"fine-tuned"}:
        parser.error("--parts fine-tuned also requires alone or mixed")
    table = format_markdown_table(_measure_contributions(create_benchmark_context(options), options.parts))
    write_atomically(options.out / "contributions.md", table + "\n")
    print(table)


if __name__ == "__main__":
    sys.exit(run_command(main))
