"""Trains a model on synthetic lines and, optionally, on labeled real ones. Rerun the same command to resume."""

import argparse
import logging
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from handwriting.augment.config import AugmentConfig
from handwriting.datasets.labeled_line import LabeledLine
from handwriting.datasets.loading import load_labeled_lines
from handwriting.datasets.splits import split_lines
from handwriting.pen.config import PenConfig
from handwriting.recipe_file import read_recipe_file
from handwriting.text.config import TextConfig
from handwriting.unicode import EUROPEAN_LETTERS, fold_variants
from handwriting.utils.cli import (
    DEVICES,
    Parser,
    add_skip_bad_rows_option,
    parse_local_path,
    parse_non_negative_int,
    parse_positive_float,
    parse_positive_int,
    run_command,
)
from handwriting.utils.config import BaseConfig, parse_config
from handwriting.utils.errors import UserError
from handwriting.utils.storage import StoragePath, resolve_path
from models.checkpoint import find_checkpoint, get_bundled_checkpoint, is_training_finished
from models.optimization import TrainingLimits
from models.registry import GENERATOR_CLASSES, load_metadata

logger = logging.getLogger("models.train")  # `__name__` is "__main__" under `python -m`

_MODEL_NAMES = ("reader", "recognizer", "gauge", "emuru-htr", "emuru-writer", "emuru-vae", "emuru", "constant")
_AUXILIARY_MODEL_NAMES = ("emuru-htr", "emuru-writer")
_DEFAULT_MINUTES = 30


class _TrainingRecipe(BaseConfig):
    """The recipe sections that training uses. The other keys are declared so that a misspelled key is an error."""

    text: TextConfig
    pen: PenConfig = PenConfig()
    augment: AugmentConfig = AugmentConfig()
    count: Any = None
    seed: Any = None
    height: Any = None
    generators: Any = None
    read_back: Any = None
    adapt: Any = None
    shards: Any = None
    evaluation: Any = None


def _build_parser() -> argparse.ArgumentParser:
    parser = Parser("models.train", __doc__)
    add = parser.add_argument
    add("model", choices=_MODEL_NAMES)
    add("--preset", choices=("compact", "base", "paper"), help="default: that of --init, else compact")
    add("--out", type=parse_local_path, required=True, metavar="DIR", help="the output directory")
    add("--data", type=resolve_path, nargs="+", default=[], help="labeled datasets; a fifth of each is held out")
    add("--shares", type=parse_positive_float, nargs="+", metavar="W", help="the weight of each dataset in --data")
    add("--real-share", type=parse_positive_float, default=0.5, metavar="F", help="of the examples (default: 0.5)")
    add("--synthetic-lines", type=parse_positive_int, metavar="N", help="default: 5,000 on a CPU, 60,000 on a GPU")
    add_skip_bad_rows_option(parser)
    add("--no-holdout", action="store_true", help="train on all of --data; use it if you have a separate test set")
    add("--fixed-alphabet", action="store_true", help="learn the recipes' and the European letters, and no others")
    add("--init", type=find_checkpoint, metavar="CHECKPOINT", help="continue from these weights, or from 'bundled'")
    add("--segments", action="store_true", help="continue the word model of --init as a segment model")
    add("--vae", type=Path, metavar="CHECKPOINT", help="a new generator's VAE")
    add("--reader", type=Path, metavar="CHECKPOINT", help="aligns the training lines (default: the bundled recognizer)")
    add("--htr", type=Path, metavar="CHECKPOINT", help="the paper VAE's auxiliary recognizer")
    add("--writer-id", type=Path, metavar="CHECKPOINT", help="the paper VAE's auxiliary writer classifier")
    add("--long-lines", action="store_true", help="the second stage of the Emuru paper's curriculum")
    add("--recipe", nargs="+", default=["vietnamese"], help="each supplies text; the first, the pen and augmentation")
    add("--fonts", type=resolve_path, nargs="+", default=[], metavar="DIR", help="additional fonts")
    add("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="override recipe keys")
    minutes_help = f"time limit (default: {_DEFAULT_MINUTES}, unless --steps is given)"
    add("--minutes", type=parse_positive_float, metavar="M", help=minutes_help)
    add("--steps", type=parse_positive_int, help="step limit")
    add("--batch-size", type=parse_positive_int, help="on each device")
    add("--accumulation", type=parse_positive_int, metavar="N", help="batches per optimizer step")
    add("--learning-rate", type=parse_positive_float)
    add("--save-seconds", type=parse_positive_float, default=60, metavar="S", help="default: %(default)s")
    add("--compile", action="store_true", help="use torch.compile, which speeds up GPU runs of more than a few minutes")
    add("--int8", action="store_true", help="store large matrices in 8 bits, which halves the checkpoint")
    add("--seed", type=parse_non_negative_int, default=0)
    add("--device", choices=DEVICES, default="auto")
    return parser


def _parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _build_parser()
    options = parser.parse_args(arguments)
    if options.init:
        if options.init == Path("bundled").absolute() and not options.init.exists():
            options.init = get_bundled_checkpoint(options.model)
        metadata = load_metadata(options.init, "reader" if options.model == "recognizer" else options.model)
        is_other_architecture = options.preset and (options.preset == "paper") != metadata.is_paper
        if is_other_architecture and options.model not in _AUXILIARY_MODEL_NAMES:
            parser.error(f"--preset {options.preset}: the checkpoint given with --init has a different preset")
        options.preset = "paper" if metadata.is_paper else "compact"  # the sizes come from the checkpoint
    options.preset = options.preset or "compact"
    if options.vae and (options.init or options.model not in GENERATOR_CLASSES):
        parser.error("--vae is only for a new emuru or constant; a checkpoint given with --init has its own")
    if options.preset == "paper" and options.model in ("reader", "recognizer", "gauge"):
        parser.error(f"{options.model} has no paper preset; use --preset compact")
    if options.segments and not (options.init and options.model in GENERATOR_CLASSES and options.preset != "paper"):
        parser.error("--segments is only for continuing a compact emuru or constant with --init")
    if options.preset == "base" and options.model in ("reader", "gauge"):
        parser.error(f"{options.model} has only --preset compact")
    if options.shares and len(options.shares) != len(options.data):
        parser.error(f"--shares has {len(options.shares)} values for the {len(options.data)} datasets in --data")
    if options.real_share >= 1:
        parser.error("--real-share must be below 1, because synthetic lines cover the letters that real ones lack")
    if (options.htr or options.writer_id) and not _list_required_components(options):
        parser.error("--htr and --writer-id are only for training the paper's VAE")
    if options.long_lines and (options.model, options.preset) != ("emuru", "paper"):
        parser.error("--long-lines is only for the paper's emuru")
    return options


def _load_training_lines(path: StoragePath, options: argparse.Namespace) -> list[LabeledLine]:
    lines = load_labeled_lines(path, skip_bad_rows=options.skip_bad_rows)
    if options.no_holdout:
        return lines
    split = split_lines(lines)
    logger.info("Holding out %d lines for testing (%s).", len(split.test), split.method)
    return split.train


def _filter_by_alphabet(lines: list[LabeledLine], alphabet: set[str]) -> list[LabeledLine]:
    supported = [line for line in lines if alphabet.issuperset(fold_variants(line.text))]
    if not supported:
        raise UserError(f"{lines[0].source}: this and every other label has other characters; omit --fixed-alphabet")
    counts = f"{len(lines) - len(supported):,} of {len(lines):,}"
    logger.info("Skipping %s lines with characters outside the alphabet.", counts)
    return supported


def _list_required_components(options: argparse.Namespace) -> tuple[str, ...]:
    """Return the models that the Emuru paper trains before `options.model`, in order."""
    if options.preset != "paper":
        return ()
    if options.model == "emuru" and not (options.init or options.vae):
        return *_AUXILIARY_MODEL_NAMES, "emuru-vae"
    return _AUXILIARY_MODEL_NAMES if options.model == "emuru-vae" else ()


def _validate_component_checkpoints(options: argparse.Namespace) -> dict[str, Path]:
    """Return the checkpoints of --vae, --htr, --writer-id and --reader by model type."""
    paths = {"emuru-vae": options.vae, "emuru-htr": options.htr, "emuru-writer": options.writer_id}
    checkpoints = {name: path for name, path in (paths | {"reader": options.reader}).items() if path}
    if (options.model, options.preset) != ("constant", "paper"):  # whose VAE is in diffusers' format
        for model_type, directory in checkpoints.items():
            load_metadata(directory, model_type)
    return checkpoints


def train(arguments: Sequence[str]) -> None:
    """Run the command."""
    options = _parse_arguments(arguments)
    files = [(name, read_recipe_file(name, options.set)) for name in options.recipe]
    recipes = [parse_config(_TrainingRecipe, file.raw_config, name, file.directory) for name, file in files]
    fonts = (*recipes[0].pen.fonts, *(path.absolute() for path in options.fonts))
    components = _validate_component_checkpoints(options)
    datasets = [_load_training_lines(path, options) for path in options.data]
    if options.fixed_alphabet:
        characters = "".join(character for recipe in recipes for character in recipe.text.characters)
        alphabet = set(fold_variants(EUROPEAN_LETTERS + characters))
        datasets = [_filter_by_alphabet(lines, alphabet) for lines in datasets]
    weights = options.shares or [len(lines) ** 0.5 for lines in datasets]

    # These imports load torch, so invalid arguments are reported first.
    from models.data.sources import RealDataset
    from models.training.run import TrainingRunConfig, check_output_directory, run_training
    from models.training.task import TaskConfig

    missing_components = {
        name: options.out / name for name in _list_required_components(options) if name not in components
    }
    minutes = options.minutes or (math.inf if options.steps else _DEFAULT_MINUTES)
    limits = TrainingLimits(options.steps or math.inf, minutes / (1 + len(missing_components)))
    task_config = TaskConfig(
        preset=options.preset,
        texts=[recipe.text for recipe in recipes],
        pen=recipes[0].pen.model_copy(update={"fonts": fonts}),
        augment=recipes[0].augment,
        real_datasets=list(map(RealDataset, datasets, weights, strict=True)),
        init_checkpoint=options.init,
        component_checkpoints=components | missing_components,
        long_lines=options.long_lines,
        converts_to_segments=options.segments,
        adds_european_letters=options.fixed_alphabet,
        real_fraction=options.real_share,
        synthetic_line_count=options.synthetic_lines,
        max_steps=limits.steps,
        seed=options.seed,
    )
    override_names = ("batch_size", "accumulation", "learning_rate")
    run = TrainingRunConfig(
        model_name=options.model,
        task_config=task_config,
        output_directory=options.out,
        limits=limits,
        optimization_overrides={name: value for name in override_names if (value := getattr(options, name))},
        device=options.device,
        save_seconds=options.save_seconds,
        compiles=options.compile,
        quantize=options.int8,
    )
    check_output_directory(run)
    for name, directory in missing_components.items():
        if not is_training_finished(directory):
            logger.info("Training %s first, with an equal fraction of the time limit.", name)
            # Only finished components are passed, because their contents are part of the run id.
            config = replace(task_config, real_datasets=(), init_checkpoint=None, component_checkpoints=components)
            run_training(replace(run, model_name=name, output_directory=directory, task_config=config))
        components = components | {name: directory}
    run_training(run)


if __name__ == "__main__":
    sys.exit(run_command(train))
