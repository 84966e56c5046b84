"""Argument parsing, logging and error reporting for every command."""

import argparse
import io
import logging
import math
import os
import shlex
import sys
import threading
import warnings
from collections.abc import Buffer, Callable, Sequence
from pathlib import Path
from typing import NoReturn, override

from tqdm import tqdm

from handwriting.utils.errors import UserError

DEVICES = ("auto", "cpu", "cuda")

_SCRIPT_NAME = "inkmill"
# A module that runs under `python -m` logs as "__main__".
_PROJECT_LOGGERS = ("__main__", "benchmarks", "handwriting", "inkmill", "models", "ocr_eval", "pipeline")

logger = logging.getLogger(__name__)


def get_command_name(module: str, interpreter: str = sys.executable) -> str:
    """Return the shell command for `module` in the form that started this process.

    For "ocr_eval.lift", this is "inkmill lift" under the console script, and else "INTERPRETER -m ocr_eval.lift".
    """
    if Path(sys.argv[0]).stem == _SCRIPT_NAME:
        return f"{_SCRIPT_NAME} {module.rpartition('.')[2]}"
    return shlex.join([interpreter, "-m", module])


class Parser(argparse.ArgumentParser):
    """An argument parser that raises `UserError`. `prog` is a module path or the name of a script."""

    def __init__(self, prog: str, description: str | None) -> None:
        if "." in prog:
            prog = get_command_name(prog, "python")
        super().__init__(prog, description=description, allow_abbrev=False)

    @override
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see {self.prog} --help")


def add_skip_bad_rows_option(parser: Parser) -> None:
    """Add --skip-bad-rows to a command that loads a dataset."""
    parser.add_argument("--skip-bad-rows", action="store_true", help="list the invalid rows of DATA and skip them")


def parse_positive_int(text: str) -> int:
    """Parse an integer argument of at least 1."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive integer")
    return int(text)


def parse_non_negative_int(text: str) -> int:
    """Parse an integer argument of at least 0."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is not a non-negative integer")
    return int(text)


def parse_positive_float(text: str) -> float:
    """Parse a finite float argument above 0."""
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive number")
    return float(text)


def parse_local_path(text: str) -> Path:
    """Parse a path argument that must not be a URL."""
    if "://" in text:
        raise argparse.ArgumentTypeError("object storage cannot be used here; pass a local path")
    return Path(text)


def count_usable_cores() -> int:
    """Return the number of CPUs that this process may run on."""
    return os.process_cpu_count() or 1


class _ConsoleHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """Writes the project's INFO records to stdout, and its warnings and all errors to stderr."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR or record.name.partition(".")[0] in _PROJECT_LOGGERS:
            # Looked up for each record, because callers may replace the streams.
            self.stream = sys.stdout if record.levelno < logging.WARNING else sys.stderr
            super().emit(record)


def configure_logging() -> None:
    """Show the project's log records as plain lines. Repeated calls have no further effect.

    `run_command` calls this; a subprocess with another entry point must call it itself.
    """
    # On the root logger, so that a library's `logging.basicConfig()` cannot add a handler that repeats each line.
    if not any(isinstance(handler, _ConsoleHandler) for handler in logging.root.handlers):
        logging.root.addHandler(_ConsoleHandler())
    for name in _PROJECT_LOGGERS:
        logging.getLogger(name).setLevel(logging.INFO)


class _BrokenPipeTolerantFile(io.FileIO):
    """Discards output after the pipe is closed, as by `| head`, so that the command can finish."""

    @override
    def write(self, data: Buffer, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            with Path(os.devnull).open("wb") as null_device:
                os.dup2(null_device.fileno(), self.fileno())
            if self.fileno() == 1:  # not logged, because the handler may be in the middle of this write
                sys.stderr.write("Standard output was closed. The command continues without it.\n")
            return super().write(data)


def _configure_standard_streams() -> None:
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream and stream is getattr(sys, f"__{name}__") and not stream.isatty():
            file = io.BufferedWriter(_BrokenPipeTolerantFile(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(file, stream.encoding, stream.errors, line_buffering=True))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the console's encoding may lack the labels' characters


def run_command(command: Callable[[Sequence[str]], None], arguments: Sequence[str] | None = None) -> int:
    """Call `command` with `arguments` (default: `sys.argv`) and return the exit code.

    A `UserError` is reported as one line on stderr, without a traceback.
    """
    tqdm.set_lock(threading.RLock())  # the default lock is a semaphore, which a killed process would leak
    # Pillow's DecompressionBombWarning would only precede the error for the project's lower size limits.
    warnings.filterwarnings("ignore", r"Image size \(\d+ pixels\) exceeds limit")
    _configure_standard_streams()
    configure_logging()
    try:
        command(sys.argv[1:] if arguments is None else arguments)
    except UserError as error:
        logger.error("error: %s", " ".join(str(error).split()))
        return 1
    except KeyboardInterrupt:
        logger.warning("Interrupted. Completed work is saved.")
        return 130
    return 0
