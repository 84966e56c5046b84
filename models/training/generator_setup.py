"""What the training tasks of Emuru and CONSTANT share: the initial model, segment batches and sample images."""

from dataclasses import replace
from functools import partial

from handwriting.image.normalization import extract_line_ink
from handwriting.style.sampler import PenStyleSampler
from handwriting.types import InkMask, LineRequest, StyleReference
from handwriting.unicode import wrap_text
from handwriting.utils.errors import UserError
from handwriting.utils.rng import create_rng
from models.checkpoint import find_stable_diffusion_vae, get_bundled_checkpoint
from models.data.segments import SegmentSampler
from models.generator_model import AnyGeneratorModel
from models.inference.loading import create_line_generator
from models.registry import build_generator_model, get_generator_presets, load_generator_model
from models.training.task import Task, TaskConfig
from models.vae.model import DiffusersVae, Vae

_DROPPED_FRACTION = 0.1  # of the real lines: wrong labels, and writing too illegible to imitate


def _convert_to_segment_model(word_model: AnyGeneratorModel) -> AnyGeneratorModel:
    """Return a compact model with a writer encoder that has every tensor of `word_model` whose shape matches."""
    preset, _ = word_model.presets["compact"]
    overrides = {"alphabet": word_model.config.alphabet, "vae": word_model.config.vae}
    model = build_generator_model(word_model.model_type, preset.model_copy(update=overrides))
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    matching = {name: tensor for name, tensor in word_model.state_dict().items() if shapes.get(name) == tensor.shape}
    model.load_state_dict(matching, strict=False)
    model.history = word_model.history
    return model


def build_initial_model(model_type: str, config: TaskConfig) -> AnyGeneratorModel:
    """Return the model of `config.init_checkpoint` with its alphabet extended, or a new one with a trained VAE."""
    if config.init_checkpoint:
        model = load_generator_model(model_type, config.init_checkpoint)
        if config.converts_to_segments and model.variant == "word":
            model = _convert_to_segment_model(model)
        alphabet = config.get_alphabet(model.config.alphabet)
        return model if alphabet == model.config.alphabet else model.copy_with_config(alphabet=alphabet)
    preset, _ = get_generator_presets(model_type)[config.preset]
    vae_checkpoint = config.component_checkpoints.get("emuru-vae")
    if preset.vae.architecture == "stable-diffusion":
        diffusers_vae = DiffusersVae(preset.vae)
        diffusers_vae.load_diffusers_weights(vae_checkpoint or find_stable_diffusion_vae(None))
        vae: Vae = diffusers_vae
    else:
        vae = Vae.load(vae_checkpoint or get_bundled_checkpoint("emuru-vae"))
    if (vae.config.architecture == "compact") != (preset.vae.architecture == "compact"):
        raise UserError(f"--preset {config.preset}: needs a VAE of that preset; pass one with --vae")
    model = build_generator_model(
        model_type, preset.model_copy(update={"alphabet": config.get_alphabet(), "vae": vae.config})
    )
    model.vae.load_state_dict(vae.state_dict())
    model.history = model.history.model_copy(update={"real_images": vae.history.real_images})
    return model


def render_samples(model: AnyGeneratorModel, config: TaskConfig) -> list[InkMask]:
    """Return a fixed set of style references, each followed by an unverified line if its generation finished."""
    count, max_length = (8, 40) if model.config.vae.architecture == "compact" else (2, 8)  # paper models are slow
    text_sampler = config.build_text_sampler(model.config.alphabet.__contains__)
    lines = (text_sampler.sample_line(create_rng(0, "samples", index)) for index in range(count))
    texts = [wrap_text(line, max_length)[0] for line in lines]
    styles = [PenStyleSampler(texts.__getitem__, seed=0).sample_reference(index) for index in range(count)]
    real_lines = config.real_lines
    real_style_count = count - 2 if real_lines else 0
    for index in range(real_style_count):
        line = real_lines[index * len(real_lines) // real_style_count]
        styles[index] = StyleReference(line.name, extract_line_ink(line.load_image()), line.text)
    requests = [LineRequest(text, index, styles[index]) for index, text in enumerate(reversed(texts))]
    generator = create_line_generator(model, config.build_aligner().recognizer, confidence=None, attempts=1)
    pairs = zip(styles, generator.generate(requests).lines, strict=True)
    return [row.ink_mask for pair in pairs for row in pair if row]


def build_segment_task(model: AnyGeneratorModel, config: TaskConfig) -> Task:
    """Return the task of a model with a writer encoder."""
    alphabet = model.config.alphabet
    sampler = SegmentSampler(
        config.build_sources(alphabet, _DROPPED_FRACTION, aligns_all=True), alphabet, config.device
    )
    _, defaults = model.presets["compact"]
    optimization_config = replace(
        defaults,
        batch_size=config.choose_batch_size(cpu=defaults.batch_size, cuda=384),
        learning_rate=config.choose_learning_rate(defaults.learning_rate),
    )
    render = partial(render_samples, model, config)
    return Task(model, optimization_config, render_samples=render, sample_batch=sampler.sample_batch)
