"""The training task of the compact VAE. `models.vae.auxiliary` has that of the paper's VAE."""

import torch

from handwriting.image.ops import to_grayscale
from handwriting.types import InkMask
from handwriting.utils.rng import create_rng
from models.batching import convert_to_ink_mask, stack_ink
from models.data.line_store import LineStore
from models.data.lines import load_real_lines
from models.data.sources import LineSource
from models.device import get_device
from models.optimization import OptimizationConfig
from models.training.task import Task, TaskConfig
from models.vae.model import BASE_VAE, COLUMN_PIXELS, COMPACT_VAE, Vae

_PRESETS = {"compact": COMPACT_VAE, "base": BASE_VAE}


@torch.inference_mode()
def render_reconstructions(vae: Vae, inputs: list[InkMask]) -> list[InkMask]:
    """Return each of `inputs` followed by its reconstruction."""
    decoded = vae.decode(vae.encode(stack_ink(inputs, COLUMN_PIXELS, get_device(vae))))
    pairs = zip(map(to_grayscale, inputs), convert_to_ink_mask(decoded[:, 0]), strict=True)
    return [row for pair in pairs for row in pair]


def build_vae_task(config: TaskConfig) -> Task:
    """Return the task of `models.train emuru-vae` for the compact and base presets."""
    vae = Vae.load(config.init_checkpoint) if config.init_checkpoint else Vae.from_config(_PRESETS[config.preset])
    sources = [LineSource(config.load_synthetic_lines(config.get_alphabet()), 1 - config.real_fraction, is_real=False)]
    total_weight = sum(dataset.weight for dataset in config.real_datasets)
    for dataset in config.real_datasets:
        weight = config.real_fraction * dataset.weight / total_weight
        sources.append(LineSource(load_real_lines(dataset.lines), weight, is_real=True))
    store = LineStore(sources, config.device)
    sample_inputs = list(convert_to_ink_mask(store.sample_windows(6, create_rng(0, "samples"))[:, 0]))
    batch_size = config.choose_batch_size(cpu=12, cuda=256)
    return Task(
        vae,
        OptimizationConfig(batch_size, config.choose_learning_rate(3e-3), weight_decay=0.01),
        render_samples=lambda: render_reconstructions(vae, sample_inputs),
        sample_batch=store.sample_windows,
    )
