"""Measure the OCR gain on public datasets: against TRDG without real lines, and against real lines alone."""

import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.common import (
    CINNAMON,
    IAM,
    RECIPES_BY_LANGUAGE,
    VNONDB,
    BenchmarkContext,
    add_experiment_options,
    build_mixed_arm,
    create_benchmark_context,
    format_with_interval,
)
from benchmarks.trdg import Trdg, add_trdg_options
from handwriting.datasets.synthetic import SyntheticSet
from handwriting.utils.cli import Parser, run_command
from handwriting.utils.storage import write_atomically
from ocr_eval.arms import Arm, plan_arms, plan_pretrained_arms
from ocr_eval.config import ArmTrainingConfig, LiftConfig
from ocr_eval.experiment import select_unlabeled_lines
from ocr_eval.report import plot_curves
from ocr_eval.results import format_markdown_table

type Table = list[list[str]]


class RealSubset(NamedTuple):
    """The real training lines of an experiment."""

    dataset: str
    line_count: int | None = None  # None selects all lines


_DATASETS = (CINNAMON, VNONDB, IAM, "vi-vnondb-words", "de-dhsd")
_STANDARD_CONFIG = ArmTrainingConfig()
_SYNTHETIC_ONLY_CONFIG = ArmTrainingConfig(steps=10_000)
_LONG_RUN_CONFIG = ArmTrainingConfig(reader="large", steps=12_000, batch_size=16)
_LONG_RUN_LINE_COUNT = 80_000
_SMALL_SUBSET_SIZE = 100
_SEED_COUNTS = {RealSubset(CINNAMON, _SMALL_SUBSET_SIZE): 3}  # all other subsets use one seed


def _generate_default_dataset(context: BenchmarkContext, language: str) -> SyntheticSet:
    return context.generate_dataset(RECIPES_BY_LANGUAGE[language], "--recipe", RECIPES_BY_LANGUAGE[language])


def _compare_small_recognizers(context: BenchmarkContext) -> Table:
    arm = Arm(synthetic=_generate_default_dataset(context, "vi").take_first(8000))
    rows = [["Recognizer, 3,000 steps on 8,000 lines", CINNAMON, VNONDB]]
    for preset in ("plain", "small"):
        config = ArmTrainingConfig(reader=preset, steps=3000)
        cers = (context.evaluate_arm(arm, config, dataset) for dataset in (CINNAMON, VNONDB))
        rows.append([preset, *map(format_with_interval, cers)])
    return rows


def _compare_with_trdg(context: BenchmarkContext, trdg: Trdg, datasets: Sequence[str]) -> Table:
    language = datasets[0][:2]
    inkmill_set = _generate_default_dataset(context, language)
    trdg_set = trdg.regenerate_dataset(inkmill_set, language, context.output_directory / "shards" / f"trdg-{language}")
    arms = [Arm(synthetic=trdg_set), Arm(synthetic=inkmill_set)]
    context.train_recognizers(arms, _SYNTHETIC_ONLY_CONFIG)
    rows = [["No real lines", "TRDG", "inkmill", "Ratio"]]
    for dataset in datasets:
        trdg_cer, inkmill_cer = (context.evaluate_arm(arm, _SYNTHETIC_ONLY_CONFIG, dataset) for arm in arms)
        ratio = format_with_interval(inkmill_cer / trdg_cer, ".2f")
        rows.append([dataset, f"{trdg_cer[0]:.1f}", f"{inkmill_cer[0]:.1f}", ratio])
    return rows


def _build_arm_pairs(context: BenchmarkContext, subset: RealSubset, config: ArmTrainingConfig) -> list[tuple[Arm, Arm]]:
    """Return the real-only arm and the mixed arm for each seed."""
    real_lines = context.load_training_lines(*subset)
    if config == _LONG_RUN_CONFIG:
        arguments = ("--generator", "pen", "--count", _LONG_RUN_LINE_COUNT)
        synthetic_set = context.generate_adapted_dataset(*subset, *arguments, name_suffix="-long")
    else:
        synthetic_set = context.generate_adapted_dataset(*subset)
    seeds = range(_SEED_COUNTS.get(subset, 1))
    return [(Arm(real_lines, seed=seed), build_mixed_arm(real_lines, synthetic_set, config, seed)) for seed in seeds]


def _evaluate_arm_pairs(
    context: BenchmarkContext, pairs: Sequence[tuple[Arm, Arm]], config: ArmTrainingConfig, dataset: str
) -> np.ndarray:
    """Return CERs of shape (seeds, 2, 1 + bootstrap resamples)."""
    return np.array([[context.evaluate_arm(arm, config, dataset) for arm in pair] for pair in pairs])


def _compare_with_real_only(
    context: BenchmarkContext, subsets: Sequence[RealSubset], config: ArmTrainingConfig = _STANDARD_CONFIG
) -> Table:
    pairs_by_subset = {subset: _build_arm_pairs(context, subset, config) for subset in subsets}
    context.train_recognizers([arm for pairs in pairs_by_subset.values() for pair in pairs for arm in pair], config)
    rows = [["Real training lines", "Tested on", "Real only", "With inkmill", "Ratio"]]
    for (dataset, _), pairs in pairs_by_subset.items():
        for test_dataset in (dataset, VNONDB) if dataset == CINNAMON else (dataset,):
            cers = _evaluate_arm_pairs(context, pairs, config, test_dataset)
            real_only_cer, mixed_cer = cers.mean(axis=0)
            cells = [", ".join(f"{cer:.1f}" for cer in cer_by_seed) for cer_by_seed in cers[:, :, 0].T]
            ratio = format_with_interval(mixed_cer / real_only_cer, ".2f")
            rows.append([f"{len(pairs[0][0].real):,} of {dataset}", test_dataset, *cells, ratio])
    return rows


def _compare_pretrained_arms(context: BenchmarkContext) -> Table:
    """Fine-tune the bundled recognizer with 0 and 100 labels. The other training images are the unlabeled ones."""
    config, directory, arms = LiftConfig(), context.data_directory / CINNAMON, []
    for line_count in (_SMALL_SUBSET_SIZE, 0):
        real_lines = context.load_training_lines(CINNAMON, line_count) if line_count else []
        synthetic_set = context.generate_dataset(
            f"{CINNAMON}-{line_count}-unlabeled",
            *("--recipe", "vietnamese", "--generator", "pen", "--count", config.pretrained_steps * config.batch_size),
            *("--unlabeled", directory / "train", "--real-test", directory / "test", "--no-evaluation"),
            *(("--real", context.prepare_training_directory(CINNAMON, line_count)) if line_count else ()),
        )
        unlabeled = select_unlabeled_lines(context.load_training_lines(CINNAMON, None), real_lines)
        arms += plan_pretrained_arms(plan_arms(real_lines, [synthetic_set], config), unlabeled, config)
    context.train_recognizers(arms, config.arm_config)
    rows = [["Labeled", "Synthetic", "Unlabeled", "CER"]]
    for arm in arms:
        cer = format_with_interval(context.evaluate_arm(arm, config.arm_config, CINNAMON))
        rows.append([f"{len(arm.real):,}", "yes" if arm.synthetic else "no", f"{len(arm.unlabeled):,}", cer])
    return rows


def _plot_learning_curves(context: BenchmarkContext) -> Table:
    panels, synthetic_arm = {}, Arm(synthetic=_generate_default_dataset(context, "vi"))
    for dataset in (CINNAMON, VNONDB):
        real_only_cers, mixed_cers = {}, {0: context.evaluate_arm(synthetic_arm, _STANDARD_CONFIG, dataset)[0]}
        for subset in (RealSubset(dataset, _SMALL_SUBSET_SIZE), RealSubset(dataset)):
            pairs = _build_arm_pairs(context, subset, _STANDARD_CONFIG)
            cers = _evaluate_arm_pairs(context, pairs, _STANDARD_CONFIG, dataset)
            line_count = len(pairs[0][0].real)
            real_only_cers[line_count], mixed_cers[line_count] = cers[:, :, 0].mean(axis=0)
        panels[dataset] = {"real lines only": real_only_cers, "with inkmill": mixed_cers}
    write_atomically(image_path := context.output_directory / "curve.png", plot_curves(panels))
    return [["Image"], [str(image_path)]]


_PARTS: dict[str, Callable[[BenchmarkContext, Trdg], Table]] = {
    "small": lambda context, _: _compare_small_recognizers(context),
    "trdg-vi": lambda context, trdg: _compare_with_trdg(context, trdg, [CINNAMON, VNONDB]),
    "trdg-en": lambda context, trdg: _compare_with_trdg(context, trdg, [IAM]),
    "few": lambda context, _: _compare_with_real_only(
        context, [RealSubset(dataset, _SMALL_SUBSET_SIZE) for dataset in (CINNAMON, VNONDB)]
    ),
    "all": lambda context, _: _compare_with_real_only(context, [RealSubset(dataset) for dataset in _DATASETS]),
    "long": lambda context, _: _compare_with_real_only(context, [RealSubset(CINNAMON)], _LONG_RUN_CONFIG),
    "pretrained": lambda context, _: _compare_pretrained_arms(context),
    "curve": lambda context, _: _plot_learning_curves(context),
}


def main(arguments: Sequence[str]) -> None:
    """Print the table of each selected part, and write it to PART.md in --out."""
    parser = Parser("benchmarks.gain", __doc__)
    parser.add_argument("parts", nargs="+", choices=_PARTS)
    add_experiment_options(parser)
    add_trdg_options(parser)
    options = parser.parse_args(arguments)
    if any(part.startswith("trdg") for part in options.parts) and not (options.trdg and options.fonts):
        parser.error("trdg-vi and trdg-en require --trdg and --fonts")
    for part in options.parts:
        table = format_markdown_table(
            _PARTS[part](create_benchmark_context(options), Trdg(options.trdg, options.fonts))
        )
        write_atomically(options.out / f"{part}.md", table + "\n")
        print(table, flush=True)


if __name__ == "__main__":
    sys.exit(run_command(main))
