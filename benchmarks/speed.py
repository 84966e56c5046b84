"""Measure the time and the peak memory of commands, including start-up. Run it on an idle Linux machine."""

import argparse
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import chdir, suppress
from itertools import cycle, product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil
import pyarrow.parquet as pq

from benchmarks.common import build_module_command
from benchmarks.trdg import Trdg, add_trdg_options
from handwriting.utils.cli import DEVICES, Parser, parse_positive_int, run_command
from ocr_eval.results import format_markdown_table

type Rows = Iterator[list[str]]

_HEADER = ["Run", "Lines", "Seconds", "Lines per second", "Largest process, MB", "Note"]
_PEN_ONLY = ("--generator", "pen")
_POLL_SECONDS = 0.5


class ResourceUsage(NamedTuple):
    """The wall-clock time of a command, and the peak resident memory of its largest process."""

    seconds: float
    megabytes: float = 0  # 0 if not measured


def _read_peak_memory_bytes(process: psutil.Process) -> int:
    """Read the kernel's high-water mark, which includes peaks between two polls."""
    match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return 1024 * int(match[1]) if match else 0


def _measure_module(module: str, *arguments: object) -> ResourceUsage:
    start_time, peak_bytes = time.perf_counter(), 0
    with subprocess.Popen(command := build_module_command(module, *arguments), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(OSError, psutil.Error):
                parent = psutil.Process(process.pid)
                peak_bytes = max(peak_bytes, *map(_read_peak_memory_bytes, [parent, *parent.children(recursive=True)]))
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return ResourceUsage(time.perf_counter() - start_time, peak_bytes / 1e6)


def _measure_run(output_directory: Path, line_count: int, *arguments: object, worker_count: int = 2) -> ResourceUsage:
    options = ("--out", output_directory, "--count", line_count, "--workers", worker_count)
    return _measure_module("pipeline.run", "--recipe", "vietnamese", *options, *arguments)


def _format_row(name: str, line_count: int, usage: ResourceUsage, note: str = "") -> list[str]:
    memory = f"{usage.megabytes:,.0f}" if usage.megabytes else ""
    return [name, f"{line_count:,}", f"{usage.seconds:,.2f}", f"{line_count / usage.seconds:,.1f}", memory, note]


def _read_labels(run_directory: Path) -> list[str]:
    return list(pq.read_table(run_directory / "index.parquet", columns=["text"])["text"].to_pylist())


def _compare_with_trdg(directory: Path, options: argparse.Namespace) -> Rows:
    count = 30_000
    serial = _measure_run(directory / "serial", count, *_PEN_ONLY, worker_count=1)
    parallel = _measure_run(directory / "parallel", count, *_PEN_ONLY)
    texts = _read_labels(directory / "parallel")
    yield _format_row("Pen, one worker", count, serial, f"{sum(map(len, texts)) / count:.1f} characters per line")
    yield _format_row("Pen, two workers", count, parallel, f"speedup of {serial.seconds / parallel.seconds:.2f}")
    if options.trdg:
        trdg_count = min(count, options.trdg_lines)
        seconds = Trdg(options.trdg, options.fonts).generate_images(texts[:trdg_count], "vi", directory)
        note = f"two pen workers are {count / parallel.seconds / (trdg_count / seconds):.1f} times as fast"
        yield _format_row("TRDG, two processes", trdg_count, ResourceUsage(seconds), note)


def _compare_with_baseline(directory: Path, options: argparse.Namespace) -> Rows:
    """Alternate between this checkout and --baseline, so that both see the same machine load, and report medians."""
    checkouts = {"baseline": options.baseline.absolute(), "current": Path(__file__).parents[1]}
    for name, count, repeat_count in (("Start-up", 8, 7), ("Pen", 6000, 3)):
        durations: dict[str, list[float]] = {label: [] for label in checkouts}
        for index, (label, checkout) in product(range(repeat_count), checkouts.items()):
            with chdir(checkout):  # `python -m` imports from the working directory
                durations[label].append(_measure_run(directory / f"{label}-{name}-{index}", count, *_PEN_ONLY).seconds)
        baseline, current = map(median, durations.values())
        yield _format_row(f"{name}, baseline", count, ResourceUsage(baseline))
        yield _format_row(name, count, ResourceUsage(current), f"{current / baseline:.2f} times the baseline's time")


def _measure_scaling(directory: Path, _: argparse.Namespace) -> Rows:
    small = _measure_run(directory / "small", 100_000, *_PEN_ONLY)
    large = _measure_run(directory / "large", 1_000_000, *_PEN_ONLY)
    note = (
        f"{large.seconds / small.seconds:.2f} times the time, {large.megabytes / small.megabytes:.2f} times the memory"
    )
    yield _format_row("Pen", 100_000, small)
    yield _format_row("Pen", 1_000_000, large, note)
    yield _format_row("pipeline.verify", 1_000_000, _measure_module("pipeline.verify", directory / "large"))


def _measure_large_corpus(directory: Path, _: argparse.Namespace) -> Rows:
    _measure_run(directory / "texts", 2000, *_PEN_ONLY)
    lines = (f"{index} {text[:70]}\n".encode() for index, text in enumerate(cycle(_read_labels(directory / "texts"))))
    with (corpus_path := directory / "corpus.txt").open("wb") as stream:
        while stream.tell() < 1e9:
            stream.write(next(lines))
    for name, count in (("first run, which indexes it", 16), ("second run", 100_000)):
        usage = _measure_run(directory / name, count, *_PEN_ONLY, "--text", corpus_path)
        yield _format_row(f"Pen, 1 GB corpus, {name}", count, usage)


def _measure_generators(directory: Path, options: argparse.Namespace) -> Rows:
    for name, base_count, arguments in (
        ("emuru", 1000, ["--generator", "emuru"]),
        ("constant", 1000, ["--generator", "constant"]),
        ("the default mix", 5000, []),
    ):
        count, run_directory = base_count * options.scale, directory / name
        usage = _measure_run(run_directory, count, *arguments, "--device", options.device, worker_count=options.workers)
        kilobytes = sum(path.stat().st_size for path in run_directory.glob("*.tar")) / 1000
        yield _format_row(f"{name}, {options.workers} workers", count, usage, f"{kilobytes / count:.1f} kB per line")


def _measure_other_commands(directory: Path, _: argparse.Namespace) -> Rows:
    _measure_run(test_directory := directory / "test", 200, *_PEN_ONLY, "--seed", 1)
    for count in (500, 20_000):
        _measure_run(run_directory := directory / str(count), count, *_PEN_ONLY)
        yield _format_row("pipeline.verify", count, _measure_module("pipeline.verify", run_directory))
        for format_name in ("vietocr", "parquet", "gt-txt", "doctr"):
            arguments = (run_directory, "--format", format_name, "--out", directory / f"{format_name}-{count}")
            yield _format_row(f"pipeline.export, {format_name}", count, _measure_module("pipeline.export", *arguments))
        data_options = ("--shards", run_directory, "--real-test", test_directory)
        usage = _measure_module("ocr_eval.lift", *data_options, "--steps", 50, "--out", directory / f"lift-{count}")
        yield _format_row("ocr_eval.lift, 50 steps", count, usage)


_PARTS = {
    "peer": _compare_with_trdg,
    "baseline": _compare_with_baseline,
    "growth": _measure_scaling,
    "corpus": _measure_large_corpus,
    "generators": _measure_generators,
    "commands": _measure_other_commands,
}


def main(arguments: Sequence[str]) -> None:
    """Print the table of each selected part."""
    parser = Parser("benchmarks.speed", __doc__)
    add_argument = parser.add_argument
    add_argument("parts", nargs="+", choices=_PARTS, help="growth needs 15 GB of temporary disk space")
    add_trdg_options(parser)
    add_argument("--trdg-lines", type=parse_positive_int, default=3000, metavar="N", help="TRDG gets the first N texts")
    add_argument("--baseline", type=Path, metavar="DIR", help="a checkout of another commit, for the baseline part")
    add_argument("--device", choices=DEVICES, default="cpu", help="for the generators part")
    add_argument("--workers", type=parse_positive_int, default=2, help="for the generators part")
    add_argument(
        "--scale", type=parse_positive_int, default=1, help="multiplies the line counts of the generators part"
    )
    options = parser.parse_args(arguments)
    if options.trdg and not options.fonts:
        parser.error("--trdg requires --fonts")
    if "baseline" in options.parts and not options.baseline:
        parser.error("the baseline part requires --baseline")
    for part in options.parts:
        with TemporaryDirectory() as directory:
            os.environ["INKMILL_CACHE"] = str(Path(directory, "cache"))
            print(format_markdown_table([_HEADER, *_PARTS[part](Path(directory), options)]), flush=True)


if __name__ == "__main__":
    sys.exit(run_command(main))
