"""Line generation with a word model: estimate the reference's style parameters, join upright words, and warp them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, override

from handwriting.style.parameters import StyleParameters
from handwriting.style.transform import StyleTransform, fit_style_parameters
from handwriting.types import InkMask, StyleReference
from models.checkpoint import get_bundled_checkpoint
from models.generator_model import GeneratorModel
from models.inference.line_generator import JoinedLine, LineGenerator, LineState, PreparedReference
from models.inference.paper_lines import WORD_CONTRAST_LUT, concatenate_words, crop_line, verify_words
from models.inference.verification import VerificationResult, Verifier
from models.style_estimator.model import EstimatedStyle, StyleEstimator

_MIN_WORD_GAP = 0.6  # x-heights; closer words could be read as one


def _join_and_warp(parameters: StyleParameters, line: LineState[Any], ink_masks: list[InkMask]) -> JoinedLine:
    transform, letter_gap = StyleTransform.from_parameters(parameters), parameters["letter_gap"]
    # The pen measures a word gap between letter bodies, but accents and tails extend into it.
    word_gap = max(_MIN_WORD_GAP, parameters["word_gap"] - 0.2) / transform.x_scale
    word_gap = max(word_gap, _MIN_WORD_GAP + letter_gap) + letter_gap
    image, pixels = concatenate_words(line, ink_masks, word_gap, letter_gap, is_normalized=True)
    return crop_line(transform.apply(image), line.segments, [transform.map_columns(*indices) for indices in pixels])


def _join_line(parameters: StyleParameters, line: LineState[Any], ink_masks: list[InkMask]) -> JoinedLine:
    """Join with the estimated `parameters`, and then again with those corrected to match the reference."""
    image, _ = _join_and_warp(parameters, line, ink_masks)
    return _join_and_warp(fit_style_parameters(parameters, image, line.style.ink_mask), line, ink_masks)


class WordLineGenerator[Encoding](LineGenerator[EstimatedStyle, Encoding]):
    """Generates lines with a word model and the bundled style estimator."""

    contrast_lut = WORD_CONTRAST_LUT

    def __init__(
        self, model: GeneratorModel[Any, EstimatedStyle, Encoding], verifier: Verifier, attempts: int, steps: int | None
    ) -> None:
        super().__init__(model, verifier, attempts, steps)
        self._estimator = StyleEstimator.load(get_bundled_checkpoint(StyleEstimator.model_type)).to(self._device)

    @override
    def _prepare_references(self, styles: Sequence[StyleReference]) -> list[PreparedReference[Encoding]]:
        estimates = [EstimatedStyle(style.ink_mask, self._estimator.estimate(style.ink_mask)) for style in styles]
        return [
            PreparedReference(encoding, 0, self.model.config.longest_part, partial(_join_line, estimate.parameters))
            for encoding, estimate in zip(self.model.encode_references(estimates), estimates, strict=True)
        ]

    @override
    def _verify_images(self, ink_masks: Sequence[InkMask | None], texts: Sequence[str]) -> list[VerificationResult]:
        return verify_words(self.verifier, ink_masks, texts, is_normalized=True)
