"""The training task of the CRNN that verifies the word models' output."""

from collections.abc import Iterator

import numpy as np

from handwriting.augment.augmenter import Augmenter
from handwriting.image.ops import HEIGHT
from handwriting.style.parameters import UPRIGHT_PEN, VARIED_PEN
from handwriting.utils.errors import UserError
from handwriting.utils.rng import choose_random, sample_seed
from models.checkpoint import TRAIN_COMMAND
from models.data.distortions import jitter_ink
from models.optimization import OptimizationConfig
from models.recognizer.base import LabeledImage
from models.recognizer.ctc import CrnnRecognizer, CtcConfig, CtcRecognizer, collect_symbols
from models.training.task import Task, TaskConfig

_OPTIMIZATION_CONFIG = OptimizationConfig(batch_size=24, learning_rate=3e-3)
_REAL_FRACTION = 0.15


def build_crnn_task(config: TaskConfig) -> Task:
    """Return the task of `models.train reader`: clean words, short augmented lines, and any real lines."""
    checkpoint = config.init_checkpoint
    base_model = CtcRecognizer.load(checkpoint) if checkpoint else CrnnRecognizer(CtcConfig(symbols=""))
    if not isinstance(base_model, CrnnRecognizer):
        raise UserError(f"{checkpoint}: is a convolutional recognizer; continue it with '{TRAIN_COMMAND} recognizer'")
    model = base_model.copy_with_config(symbols=collect_symbols([base_model.config.symbols, config.get_alphabet()]))
    pens = list(map(config.build_pen, (config.pen, VARIED_PEN, UPRIGHT_PEN, UPRIGHT_PEN)))
    augmenter = Augmenter(config.augment, HEIGHT)
    text_sampler = config.build_text_sampler(pens[0].supports_character)
    real_lines = config.real_lines

    def sample_examples(rng: np.random.Generator) -> Iterator[LabeledImage]:
        while True:
            pen, seed = choose_random(rng, pens), sample_seed(rng)
            if real_lines and rng.random() < _REAL_FRACTION:
                line = choose_random(rng, real_lines)
                yield jitter_ink(model.preprocess(line.load_image()), rng), line.text
            elif rng.random() < 0.8:
                text = " ".join(text_sampler.sample_words(rng, int(rng.integers(1, 3)), corruption_rate=0.75))
                ink_mask = model.preprocess(255 - pen.render_on_canvas(text, pen.sample_style(seed), rng).ink_mask)
                yield jitter_ink(ink_mask, rng) if rng.random() < 0.6 else ink_mask, text
            else:
                text = " ".join(text_sampler.sample_words(rng, int(rng.integers(1, 5)), corruption_rate=0.5))
                yield jitter_ink(model.preprocess(augmenter.render_image(pen.render_line(text, seed), seed)), rng), text

    return Task(
        model, _OPTIMIZATION_CONFIG, sample_examples, lambda example: example[0].shape[1], collate=model.collate
    )
