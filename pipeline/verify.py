"""Checks that a run is complete and that its shards, index and charset match their checksums."""

import sys
from collections.abc import Sequence

from handwriting.datasets.manifest import read_verified_manifest
from handwriting.utils.cli import Parser, run_command
from handwriting.utils.storage import resolve_path


def verify(arguments: Sequence[str]) -> None:
    """Run the command."""
    parser = Parser("pipeline.verify", __doc__)
    parser.add_argument("directory", type=resolve_path, metavar="DIR", help="the output directory of a run")
    manifest = read_verified_manifest(parser.parse_args(arguments).directory, with_descriptions=True)
    print(f"All {len(manifest.shards)} shards match their checksums, with {manifest.count:,} lines.")


if __name__ == "__main__":
    sys.exit(run_command(verify))
