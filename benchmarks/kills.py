"""Kill the processes of a run at random times, and check that its output equals that of an uninterrupted run."""

import random
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.common import build_module_command, run_module
from handwriting.datasets.shards import SHARD_PATTERN
from handwriting.utils.cli import Parser, parse_non_negative_int, parse_positive_int, run_command
from handwriting.utils.errors import UserError
from handwriting.utils.storage import compute_file_digest

_RUN_ARGUMENTS = "--recipe vietnamese --generator pen --workers 2 --set shards.max_lines=250"
_MAX_KILL_INTERVAL_SECONDS = 8  # long enough for kills during generation as well as during start-up


def compute_output_digests(directory: Path) -> dict[str, str]:
    """Return the digest of each output file of a run, by file name, except the report, which has timings."""
    paths = (path for path in directory.iterdir() if path.name not in (".lock", ".inkmill", "report.html"))
    return {path.name: compute_file_digest(path) for path in paths}


def run_with_random_kills(
    arguments: Sequence[str], output_directory: Path, expected_directory: Path, max_kills: int, seed: int
) -> int:
    """Run `pipeline.run` to completion while killing random processes of it, and return the number of kills.

    The command is restarted whenever it exits after a kill. Raises UserError if a partial shard becomes visible, or if
    the output differs from `expected_directory`.
    """
    expected_digests, rng = compute_output_digests(expected_directory), random.Random(seed)
    kill_count, checked_shards = 0, set[Path]()
    command = build_module_command("pipeline.run", *arguments, "--out", output_directory)
    while True:
        launcher = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        previous_kill_count = kill_count
        next_kill_time = time.monotonic() + rng.uniform(0, _MAX_KILL_INTERVAL_SECONDS)
        while launcher.poll() is None:
            for shard in set(output_directory.glob(SHARD_PATTERN)) - checked_shards:
                if compute_file_digest(shard) != expected_digests[shard.name]:
                    raise UserError(f"{shard} was visible before it was complete.")
                checked_shards.add(shard)
            if kill_count < max_kills and time.monotonic() > next_kill_time:
                with suppress(psutil.NoSuchProcess):
                    rng.choice([launcher, *launcher.children(recursive=True)]).kill()
                    kill_count += 1
                    next_kill_time = time.monotonic() + rng.uniform(0, _MAX_KILL_INTERVAL_SECONDS)
            time.sleep(0.01)
        if launcher.returncode == 0:
            break
        if kill_count == previous_kill_count:
            raise UserError(f"The run in {output_directory} failed although no process was killed.")
    if compute_output_digests(output_directory) != expected_digests:
        raise UserError(f"{output_directory} differs from {expected_directory}.")
    return kill_count


def main(arguments: Sequence[str]) -> None:
    """Generate the same run with and without kills, and compare the outputs."""
    parser = Parser("benchmarks.kills", __doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new directory")
    parser.add_argument("--kills", type=parse_positive_int, default=20)
    parser.add_argument("--seed", type=parse_non_negative_int, default=0)
    options = parser.parse_args(arguments)
    run_arguments = f"{_RUN_ARGUMENTS} --count {1000 * options.kills}".split()
    expected_directory, killed_directory = options.out / "uninterrupted", options.out / "killed"
    run_module("pipeline.run", *run_arguments, "--out", expected_directory)
    kill_count = run_with_random_kills(run_arguments, killed_directory, expected_directory, options.kills, options.seed)
    print(f"After {kill_count} kills, every file equals that of the uninterrupted run. No partial shard was visible.")


if __name__ == "__main__":
    sys.exit(run_command(main))
