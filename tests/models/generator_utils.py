"""Inputs that the tests of both generators share."""

import numpy as np

from handwriting.image.normalization import normalize_line
from handwriting.style.parameters import PARAMETER_RANGES, decode_style_parameters
from handwriting.style.sampler import PenStyleSampler
from models.generator_model import ReferenceLine, TextRequest
from models.style_estimator.model import EstimatedStyle

STYLE = PenStyleSampler(lambda _: "một ngày đẹp trời ở quê nhà", seed=0).sample_reference(0)


def build_requests(model, texts):
    """Return a request for each of `texts`, all with the same seed and reference, for a model of any variant."""
    styles = {
        "segment": ReferenceLine(normalize_line(STYLE.ink_mask).ink_mask, "", np.zeros(0)),
        "word": EstimatedStyle(
            STYLE.ink_mask, decode_style_parameters(np.zeros(len(PARAMETER_RANGES)), tuple(PARAMETER_RANGES))
        ),
        "paper": STYLE,
    }
    [reference] = model.encode_references([styles[model.variant]])
    return [TextRequest(text, reference, np.random.default_rng(0)) for text in texts]
