"""Time Emuru's cached decoding against the original loop, at the paper's size with random weights.

python -m benchmarks.emuru_decoding [--device cuda] [--lines N]

Both encode the reference, generate a fixed number of columns while evaluating the stopping criterion, and decode them.
"""

import resource
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from benchmarks.common import TIMING_RUN_COUNTS
from handwriting.utils.cli import DEVICES, Parser, parse_positive_int, run_command
from models.device import choose_device, get_device
from models.emuru.config import EmuruConfig
from models.emuru.paper import PaperEmuru
from models.inference.paper_lines import ContinuationLineGenerator
from models.vae.model import COLUMN_PIXELS
from tests.reference.emuru_decoding import TextPair, decode_with_cache, decode_without_cache


class _Case(NamedTuple):
    texts: TextPair
    prefix_length: int  # columns
    step_count: int


_SHORT_LINE = _Case(("a quick brown fox", "jumps over the lazy dog"), 32, 48)
_FULL_LINE = _Case(
    ("a quick brown fox jumps over the dog", "and then writes home about it, at some length, by hand"), 96, 160
)


def _measure_seconds_per_line(model: PaperEmuru, case: _Case, line_count: int, *, use_cache: bool) -> float:
    device, references = get_device(model), torch.rand(line_count, 1, 64, case.prefix_length * COLUMN_PIXELS)
    for _ in range(TIMING_RUN_COUNTS[device.type]):
        start_time = time.perf_counter()
        prefixes = [mean for mean, _ in model.encode_posteriors(list(references.to(device)))]
        if use_cache:
            columns = decode_with_cache(model, [case.texts] * line_count, prefixes, case.step_count)
        else:
            columns = decode_without_cache(model, case.texts, prefixes[0], case.step_count)[None]
        for prefix, row in zip(prefixes, columns, strict=True):
            model.decode_continuation(prefix, row, case.step_count)  # copies to the host, which synchronizes
    return (time.perf_counter() - start_time) / line_count


@torch.inference_mode()
def run_benchmark(arguments: Sequence[str]) -> None:
    """Print the time per line of each decoder, and the peak memory."""
    parser = Parser("benchmarks.emuru_decoding", __doc__)
    parser.add_argument("--device", choices=DEVICES, default="auto")
    parser.add_argument("--lines", type=parse_positive_int, help="lines per batch (default: as in the pipeline)")
    parser.add_argument("--plain-full", action="store_true", help="also time the original loop on a full line (slow)")
    options = parser.parse_args(arguments)
    device = choose_device(options.device)
    model, warm_up = PaperEmuru(EmuruConfig()).eval().to(device), _SHORT_LINE._replace(step_count=2)
    baseline_cases = [warm_up, _SHORT_LINE, *([_FULL_LINE] if options.plain_full else [])]
    baselines = {case: _measure_seconds_per_line(model, case, 1, use_cache=False) for case in baseline_cases}
    _measure_seconds_per_line(model.prepare_for_inference(device), warm_up, 1, use_cache=True)
    for case in (_SHORT_LINE, _FULL_LINE):
        print(f"{case.prefix_length} reference and {case.step_count} new columns:")
        if case in baselines:
            print(f"  original loop: {baselines[case]:.3g} s per line")
        for batch_size in (1, options.lines or ContinuationLineGenerator.model_batch_sizes[device.type]):
            seconds = _measure_seconds_per_line(model, case, batch_size, use_cache=True)
            speedup = f", {baselines[case] / seconds:.1f}x" if case in baselines else ""
            print(f"  batch of {batch_size}: {seconds:.3g} s per line{speedup}", flush=True)
    print(f"Peak host memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")
    if device.type == "cuda":
        print(f"Peak device memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


if __name__ == "__main__":
    sys.exit(run_command(run_benchmark))
