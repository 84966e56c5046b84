"""Emuru's config and presets."""

from typing import Literal

from models.generator_model import GeneratorConfig
from models.optimization import OptimizationConfig
from models.vae.model import BASE_VAE, COMPACT_VAE, EMURU_VAE, VaeConfig


class EmuruConfig(GeneratorConfig):
    """Sizes and sampling defaults. The default values are the paper's, and field names are stored in checkpoints."""

    vae: VaeConfig = EMURU_VAE
    tokens: Literal["bytes", "parts"] = "bytes"  # see `Tokenizer`
    width: int = 1024
    feed_forward: int = 4096
    heads: int = 16
    head_width: int = 64
    encoder_layers: int = 24
    decoder_layers: int = 24
    dropout: float = 0.1
    input_noise: float = 0.1  # standard deviation, added to the teacher-forced columns

    # The paper variant does not use the following fields.
    separate_reference: bool = False  # true in the other variants, which encode the reference without its text
    alignment_weight: float = 0  # of the loss that directs cross-attention to the current character
    flow_width: int = 0  # of the flow head
    flow_steps: int = 4
    temperature: float = 0.6
    text_dropout: float = 0  # the fraction of a word model's training targets whose characters are masked
    guidance: float = 1  # the classifier-free guidance scale; 1 disables guidance
    guides_style: bool = False  # whether the unconditional branch drops the style as well as the text


_COMPACT = EmuruConfig(
    vae=COMPACT_VAE,
    tokens="parts",
    writer_width=128,
    longest_part=12,
    width=192,
    feed_forward=576,
    heads=4,
    head_width=48,
    encoder_layers=2,
    decoder_layers=4,
    dropout=0,
    input_noise=0.2,
    separate_reference=True,
    alignment_weight=0.05,
    flow_width=256,
    flow_steps=5,
    temperature=0.8,
    guidance=2,
    guides_style=True,
)
_BASE_CHANGES = {
    "vae": BASE_VAE,
    "writer_width": 256,
    "width": 384,
    "feed_forward": 1024,
    "heads": 6,
    "head_width": 64,
    "decoder_layers": 6,
    "flow_width": 448,
    "dropout": 0.05,
}
# T5 does not scale its attention logits, so the query projections need a lower learning rate.
_OPTIMIZATION = OptimizationConfig(
    batch_size=16, learning_rate=2e-3, weight_decay=0.05, learning_rate_factors=(("Attention.q.weight", 1 / 8),)
)
PRESETS = {
    "paper": (EmuruConfig(), OptimizationConfig(batch_size=8, learning_rate=1e-4, use_muon=False, weight_decay=0.01)),
    "compact": (_COMPACT, _OPTIMIZATION),
    "base": (_COMPACT.model_copy(update=_BASE_CHANGES), _OPTIMIZATION),
}
