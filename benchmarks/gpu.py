"""Run every CUDA test and benchmark, and continue after a failure. Requires a checkout with the dev extra."""

import subprocess
import sys
from collections.abc import Sequence

from benchmarks.common import build_module_command
from handwriting.utils.cli import Parser, run_command
from handwriting.utils.errors import UserError
from models.device import choose_device

_COMMANDS = (
    "pytest -k cuda --dist load",
    "benchmarks.emuru_decoding --device cuda --plain-full",
    "benchmarks.constant_sampling --device cuda --lines 8",
    "benchmarks.speed generators --device cuda --workers 8 --scale 2",
)


def main(arguments: Sequence[str]) -> None:
    """Run the commands, and raise UserError if any of them failed."""
    Parser("benchmarks.gpu", __doc__).parse_args(arguments)
    choose_device("cuda")  # raises without a usable GPU
    failed_commands = []
    for command in _COMMANDS:
        print(f"python -m {command}", flush=True)
        if subprocess.run(build_module_command(*command.split()), check=False).returncode:
            failed_commands.append(command)
    if failed_commands:
        raise UserError(f"These commands failed: {'; '.join(failed_commands)}")


if __name__ == "__main__":
    sys.exit(run_command(main))
