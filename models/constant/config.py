"""CONSTANT's config and presets."""

from typing import Literal

from models.generator_model import SEGMENT_WIDTH, GeneratorConfig
from models.optimization import OptimizationConfig
from models.vae.model import BASE_VAE, COMPACT_VAE, VaeConfig

WIDTH_MULTIPLE = 16  # pixels, because the UNet halves the latent width once


class ConstantConfig(GeneratorConfig):
    """Sizes and sampling defaults. The default values are those of the paper's Vietnamese model.

    Field names are stored in checkpoints.
    """

    vae: VaeConfig = VaeConfig(architecture="stable-diffusion", channels=4)
    tokens: Literal["letters", "parts"] = "letters"  # see `Tokenizer`
    style_backbone: Literal["inception", "compact"] = "inception"
    style_width: int = 224  # pixels of the style encoder's input
    style_fill: Literal["paper", "repeat"] = "paper"  # whether a narrow reference is padded with background or tiled
    codes: int = 1024  # the codebook size; 0 disables quantization
    revives_codes: bool = False  # prevents codebook collapse
    context_width: int = 512
    content_layers: int = 3
    masks_padding: bool = False  # whether attention ignores the padding of the text
    unet_channels: tuple[int, int] = (512, 512)
    full_size_attention: bool = True  # whether the UNet also has attention at the full latent resolution
    process: Literal["diffusion", "flow"] = "diffusion"
    solver: Literal["first-order", "second-order"] = "first-order"  # DDIM or DPM-Solver++
    steps: int = 50
    guidance: float = 6  # the classifier-free guidance scale; 1 disables guidance
    guidance_rescale: float = 0.7
    guides_style: bool = True  # whether the unconditional branch drops the style as well as the text
    temperature: float = 1
    condition_dropout: float = 0.2
    samples_posterior: bool = True  # whether training targets are posterior samples rather than means
    balances_losses: bool = True  # whether the next two weights are relative to the gradient of the denoising loss
    style_contrast_weight: float = 0.1
    patch_contrast_weight: float = 0.1
    patch_width: int = 256

    letter_pixels: int = 32  # the width of every letter, in the paper variant
    draft_channels: int = 0  # of the layout map, in the other variants
    habit_emphasis: float = 1  # scales the style parameters, in the word variant


_COMPACT = ConstantConfig(
    vae=COMPACT_VAE,
    tokens="parts",
    writer_width=128,
    longest_part=15,
    style_backbone="compact",
    style_width=SEGMENT_WIDTH,
    style_fill="repeat",
    codes=256,
    revives_codes=True,
    context_width=96,
    content_layers=2,
    masks_padding=True,
    unet_channels=(64, 112),
    full_size_attention=False,
    process="flow",
    steps=5,
    guidance=2,
    guidance_rescale=0,
    samples_posterior=False,
    balances_losses=False,
    temperature=0.8,
    style_contrast_weight=0.02,
    patch_contrast_weight=0.002,
    patch_width=64,
    draft_channels=12,
)
_BASE_SIZES = {"writer_width": 256, "context_width": 192, "unet_channels": (96, 192), "draft_channels": 28}
# The content encoder does not scale its attention logits, so the query projections need a lower learning rate.
_OPTIMIZATION = OptimizationConfig(
    batch_size=16, learning_rate=2e-3, weight_decay=0.05, learning_rate_factors=(("linear_query.weight", 0.1),)
)
PRESETS = {
    "paper": (
        ConstantConfig(),
        OptimizationConfig(batch_size=8, learning_rate=1e-4, use_muon=False, weight_decay=0.01, ema_decay=0.9999),
    ),
    "compact": (_COMPACT, _OPTIMIZATION),
    "base": (_COMPACT.model_copy(update=_BASE_SIZES | {"vae": BASE_VAE}), _OPTIMIZATION),
}
