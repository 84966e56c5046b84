"""Code that the benchmarks share: subprocesses, generator inputs, and resumable OCR experiments."""

import argparse
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np

from handwriting.datasets.labeled_line import LabeledLine
from handwriting.datasets.loading import load_labeled_lines
from handwriting.datasets.manifest import MANIFEST_FILE, read_manifest
from handwriting.datasets.mixing import recommend_schedule
from handwriting.datasets.splits import check_no_overlap, shuffle_lines, split_lines
from handwriting.datasets.synthetic import SyntheticSet, open_shards
from handwriting.recipe_file import read_recipe_file
from handwriting.style.sampler import PenStyleSampler, RealStyleSampler
from handwriting.text.sampler import TextSampler
from handwriting.types import Generator, LineRequest
from handwriting.utils.cli import DEVICES, Parser
from handwriting.utils.config import parse_config
from handwriting.utils.storage import create_writable_directory, write_atomically
from ocr_eval.arms import Arm
from ocr_eval.config import ArmTrainingConfig
from ocr_eval.metrics import Estimate, compute_bootstrap_rates, count_errors
from ocr_eval.parallel import train_arms
from pipeline import GeneratorName
from pipeline.job import JobSpec, build_generator, build_style_sampler, build_text_sampler, limit_torch_threads
from pipeline.recipe import Recipe

CINNAMON = "vi-cinnamon"
VNONDB = "vi-vnondb-lines"
IAM = "en-iam-lines"
RECIPES_BY_LANGUAGE = {"vi": "vietnamese", "en": "english", "de": "german"}
# Only the last run is timed. CUDA needs a warm-up run, because it selects kernels on the first use of a shape.
TIMING_RUN_COUNTS = {"cpu": 1, "cuda": 2}

_TEXT_LENGTH = 40
_TEXT_LENGTH_TOLERANCE = 2

_load_cached_lines = cache(load_labeled_lines)


def build_module_command(module: str, *arguments: object) -> list[str]:
    """Return the command line of `python -m module`."""
    return [sys.executable, "-m", module, *map(str, arguments)]


def run_module(module: str, *arguments: object) -> None:
    """Run `python -m module` in a subprocess, and raise if it fails."""
    subprocess.run(build_module_command(module, *arguments), check=True)


def add_recipe_options(parser: Parser) -> None:
    """Add the options that `load_benchmark_recipe` reads."""
    parser.add_argument("--recipe", default="vietnamese")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: the recipe's text sources")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")


def load_benchmark_recipe(name: str, text_path: Path | None = None, overrides: Sequence[str] = ()) -> Recipe:
    """Load the recipe `name` with seed 1. The arguments are the values of --recipe, --text and --set."""
    text_overrides = [f"text.files=['{text_path.absolute()}']"] if text_path else []
    recipe_file = read_recipe_file(name, ["seed=1", *text_overrides, *overrides])
    return parse_config(Recipe, recipe_file.raw_config, name, recipe_file.directory)


def build_samplers(
    recipe: Recipe, style_lines: Sequence[LabeledLine] = ()
) -> tuple[TextSampler, RealStyleSampler | PenStyleSampler]:
    """Return the text sampler and the style sampler of a pipeline worker."""
    text_sampler = build_text_sampler(recipe)
    return text_sampler, build_style_sampler(JobSpec(recipe, style_lines), text_sampler)


def load_cpu_generator(recipe: Recipe, name: GeneratorName) -> Generator:
    """Load the generator `name` as a pipeline worker does: with verification, and on one torch thread."""
    limit_torch_threads()
    return build_generator(JobSpec(recipe, device="cpu"), name)


def sample_benchmark_texts(recipe: Recipe, count: int) -> list[str]:
    """Return `count` texts of 38 to 42 characters, made by truncating the recipe's lines at a word boundary."""
    text_sampler = build_text_sampler(recipe)
    max_length, min_length = _TEXT_LENGTH + _TEXT_LENGTH_TOLERANCE, _TEXT_LENGTH - _TEXT_LENGTH_TOLERANCE
    texts = (f"{text_sampler.sample_line(index)} "[: max_length + 1].rpartition(" ")[0] for index in range(100 * count))
    return list(islice((text for text in texts if len(text) >= min_length), count))


def build_benchmark_requests(recipe: Recipe, count: int, styles_path: Path | None = None) -> list[LineRequest]:
    """Return `count` requests with style references from the training split of `styles_path`, or from the pen."""
    _, style_sampler = build_samplers(recipe, split_lines(load_labeled_lines(styles_path)).train if styles_path else ())
    texts = sample_benchmark_texts(recipe, count)
    return [LineRequest(text, index, style_sampler.sample_reference(index)) for index, text in enumerate(texts)]


def add_experiment_options(parser: Parser) -> None:
    """Add the options that `create_benchmark_context` reads."""
    parser.add_argument(
        "--data", type=Path, required=True, metavar="DIR", help="contains DATASET/train and DATASET/test"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="finished results in it are reused")
    parser.add_argument("--device", choices=DEVICES, default="auto")


@dataclass(frozen=True, slots=True)
class BenchmarkContext:
    """Generates datasets and trains recognizers for the OCR benchmarks. Results are cached in `output_directory`.

    A `line_count` selects a fixed random subset of a dataset's training lines. None selects all of them.
    """

    data_directory: Path
    output_directory: Path
    device: str

    def prepare_training_directory(self, dataset: str, line_count: int | None) -> Path:
        """Return a directory of training lines. A subset is copied, so that no command can read the other lines."""
        source_directory = self.data_directory / dataset / "train"
        if not line_count:
            return source_directory
        directory = self.output_directory / "real" / f"{dataset}-{line_count}"
        if not (directory / "labels.tsv").exists():
            create_writable_directory(directory)
            rows = ["file\ttext\twriter"]
            for line in shuffle_lines(_load_cached_lines(source_directory))[:line_count]:
                shutil.copy(source_directory / line.name, directory)
                rows.append(f"{Path(line.name).name}\t{line.text}\t{line.writer}")
            write_atomically(directory / "labels.tsv", "\n".join(rows))
        return directory

    def load_training_lines(self, dataset: str, line_count: int | None) -> list[LabeledLine]:
        """Return training lines of `dataset`, in a fixed random order."""
        return shuffle_lines(_load_cached_lines(self.prepare_training_directory(dataset, line_count)))

    def generate_dataset(self, name: str, *arguments: object) -> SyntheticSet:
        """Run `pipeline.run` with `arguments`, unless the run `name` is already complete."""
        directory = self.output_directory / "shards" / name
        if not ((directory / MANIFEST_FILE).exists() and read_manifest(directory).complete):
            run_module("pipeline.run", *arguments, "--out", directory, "--device", self.device)
        return open_shards(directory, name)[0]

    def generate_adapted_dataset(
        self, dataset: str, line_count: int | None, *arguments: object, name_suffix: str = ""
    ) -> SyntheticSet:
        """Generate a dataset with training lines of `dataset` as --real."""
        return self.generate_dataset(
            f"{dataset}-{line_count or 'all'}{name_suffix}",
            *("--recipe", RECIPES_BY_LANGUAGE[dataset[:2]], "--no-evaluation"),
            *("--real", self.prepare_training_directory(dataset, line_count)),
            *("--real-test", self.data_directory / dataset / "test"),
            *arguments,
        )

    def train_recognizers(self, arms: Sequence[Arm], config: ArmTrainingConfig) -> None:
        """Train `arms` in parallel. `evaluate_arm` would otherwise train them one at a time."""
        train_arms(arms, config, self.output_directory, self.device)

    def evaluate_arm(self, arm: Arm, config: ArmTrainingConfig, dataset: str) -> np.ndarray:
        """Return the CER in percent on the test split of `dataset`, followed by that on each bootstrap resample."""
        test_lines = _load_cached_lines(self.data_directory / dataset / "test")
        check_no_overlap(test_lines, arm.real_images, "an arm's training data")
        [arm_directory] = train_arms([arm], config, self.output_directory, self.device)
        predictions = arm_directory.predict(test_lines, self.device).texts
        errors = list(map(count_errors, (line.text for line in test_lines), predictions, strict=True))
        return compute_bootstrap_rates(errors)["cer"]


def create_benchmark_context(options: argparse.Namespace) -> BenchmarkContext:
    """Create the context from the options of `add_experiment_options`."""
    return BenchmarkContext(options.data, options.out.absolute(), options.device)


def build_mixed_arm(
    real_lines: Sequence[LabeledLine], synthetic_set: SyntheticSet, config: ArmTrainingConfig, seed: int = 0
) -> Arm:
    """Return an arm that trains on both sources, with the recommended schedule."""
    return Arm(real_lines, synthetic_set, recommend_schedule(len(real_lines), config.example_count), seed)


def format_with_interval(resampled_values: np.ndarray, format_spec: str = ".1f") -> str:
    """Format a result of `evaluate_arm`, or a ratio or difference of two, with its 95% confidence interval."""
    return Estimate.from_bootstrap(resampled_values).format_interval(format_spec)
