"""Time CONSTANT's sampler against the original procedure, at the paper's size with random weights.

python -m benchmarks.constant_sampling [--device cuda] [--lines N] [--steps N]

Each variant encodes the reference and the words of whole lines, samples, and decodes with Stable Diffusion's VAE.
"""

import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.common import (
    TIMING_RUN_COUNTS,
    add_recipe_options,
    build_samplers,
    load_benchmark_recipe,
    sample_benchmark_texts,
)
from handwriting.utils.cli import DEVICES, Parser, parse_positive_int, run_command
from models.constant.config import ConstantConfig
from models.constant.conversion import VIETNAMESE_ALPHABET
from models.device import choose_device
from tests.reference.constant_sampling import (
    FAST_STEP_COUNT,
    build_random_model,
    build_requests,
    sample_baseline,
    sample_fused,
)


@torch.inference_mode()
def run_benchmark(arguments: Sequence[str]) -> None:
    """Print the time per word after each optimization."""
    parser = Parser("benchmarks.constant_sampling", __doc__)
    parser.add_argument("--device", choices=DEVICES, default="auto")
    parser.add_argument("--lines", type=parse_positive_int, default=1, help="lines per batch")
    parser.add_argument("--steps", type=parse_positive_int, default=FAST_STEP_COUNT, help="second-order solver steps")
    add_recipe_options(parser)
    options = parser.parse_args(arguments)
    device, recipe = choose_device(options.device), load_benchmark_recipe(options.recipe, options.text, options.set)
    lines = [
        line for line in sample_benchmark_texts(recipe, 10 * options.lines) if set(line) <= set(VIETNAMESE_ALPHABET)
    ]
    words, style = " ".join(lines[: options.lines]).split(), build_samplers(recipe)[1].sample_reference(0)
    model = build_random_model(ConstantConfig(alphabet=VIETNAMESE_ALPHABET)).to(device)
    print(f"{len(words)} words on {device}: {' '.join(words)}", flush=True)
    durations: list[float] = []

    def time_variant(name: str, function: Callable[[], Any]) -> Any:
        for _ in range(TIMING_RUN_COUNTS[device.type]):
            start_time = time.perf_counter()
            result = function()
        durations.append(time.perf_counter() - start_time)
        print(f"{name}: {durations[-1] / len(words):.3g} s per word, {durations[0] / durations[-1]:.2f}x", flush=True)
        return result

    def generate_padded(sample_latents: Callable[..., Tensor]) -> np.ndarray:
        return model.vae.decode(sample_latents(model, words, style)).cpu().numpy()

    def generate_in_buckets(steps: int | None = None) -> object:
        return model.generate(build_requests(model, words, style), steps)

    model.generate(build_requests(model, ["a"], style))  # warm-up
    baseline = time_variant("baseline", partial(generate_padded, sample_baseline))
    fused = time_variant("+ one batch, cached keys and values, fused attention", partial(generate_padded, sample_fused))
    print(f"  largest difference from the baseline: {255 * np.abs(baseline - fused).max():.3f} of 255 gray levels")
    time_variant("+ width buckets", generate_in_buckets)
    if model.prepare_for_inference(device).uses_bfloat16:
        time_variant("+ bfloat16", generate_in_buckets)
    time_variant(f"+ {options.steps} second-order steps", partial(generate_in_buckets, options.steps))


if __name__ == "__main__":
    sys.exit(run_command(run_benchmark))
