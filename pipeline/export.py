"""Export a run in the dataset format of an OCR trainer, with its character set and a training config."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from handwriting.datasets.manifest import read_verified_manifest
from handwriting.datasets.splits import check_no_overlap, load_split
from handwriting.utils.cli import Parser, add_skip_bad_rows_option, parse_local_path, run_command
from handwriting.utils.errors import UserError
from handwriting.utils.storage import resolve_path
from pipeline.exporters.loading import load_training_examples, load_validation_examples
from pipeline.exporters.trainer_configs import read_trainer_config
from pipeline.exporters.writers import README_FILE, WRITERS, ExportSpec, check_directory_is_empty


def _parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser("pipeline.export", __doc__)
    add_argument = parser.add_argument
    add_argument("run", type=resolve_path, metavar="DIR", help="the output directory of a run")
    add_argument("--format", choices=WRITERS, required=True)
    add_argument("--out", type=parse_local_path, required=True, metavar="DIR", help="a new or empty directory")
    add_argument("--words", action="store_true", help="crop the lines into words; always on for doctr")
    add_argument(
        "--real",
        type=resolve_path,
        metavar="DATA",
        help="real lines to add to the training split; without --real-test, a fifth is held out for validation",
    )
    add_argument("--real-test", type=resolve_path, metavar="DATA", help="real lines for the validation split")
    add_skip_bad_rows_option(parser)
    add_argument("--config", type=Path, metavar="FILE", help="a VietOCR or PaddleOCR config to copy and update")
    return parser.parse_args(arguments)


def export(arguments: Sequence[str]) -> None:
    """Run the command with the command-line `arguments`."""
    options = _parse_arguments(arguments)
    output_directory: Path = options.out.absolute()
    check_directory_is_empty(output_directory)
    spec = ExportSpec(
        output_directory=output_directory,
        trainer_config=read_trainer_config(options.config, options.format) if options.config else {},
        trainer_config_path=options.config,
        manifest=(manifest := read_verified_manifest(options.run)),
        single_word=options.words,
        has_validation_split=bool(options.real or options.real_test),
    )
    writer = WRITERS[options.format](spec)
    if spec.has_validation_split:
        if isinstance(options.run, Path) and output_directory.resolve().is_relative_to(options.run.resolve()):
            raise UserError(
                f"--out {output_directory} is inside the run directory, so real lines would be shared with the shards. "
                f"Choose a directory outside {options.run}."
            )
        split = load_split(
            options.real, options.real_test, skip_bad_rows=options.skip_bad_rows, seen_digests=manifest.real_images
        )
        check_no_overlap(split.test, set(manifest.real_images), f"the real lines used to generate {options.run}")
        splits = {
            "train": load_training_examples(options.run, manifest, split.train, writer.training_limits),
            "val": load_validation_examples(split.test, writer.validation_limits, first_index=len(split.train)),
        }
    else:
        splits = {"train": load_training_examples(options.run, manifest, [], writer.training_limits)}
    stats = writer.write_export(splits)
    counts = " and ".join(f"{count:,} {split_name} examples" for split_name, count in stats.example_counts.items())
    print(f"Exported {counts} to {output_directory}")
    print(f"The longest label has {stats.max_label_length} characters.")
    print(f"Training instructions: {output_directory / README_FILE}")


if __name__ == "__main__":
    sys.exit(run_command(export))
