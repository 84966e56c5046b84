import numpy as np
import pytest

from handwriting.image.ops import INK_THRESHOLD
from handwriting.pen.generator import Pen
from handwriting.style.parameters import PARAMETER_RANGES, decode_style_parameters, get_style_parameters
from handwriting.style.transform import StyleTransform, fit_style_parameters
from tests.utils import LEGIBLE_PEN

PEN = Pen(LEGIBLE_PEN)


@pytest.fixture(scope="module")
def ink_mask():
    return PEN.render_on_canvas("gậy Ễ phố ỵ", PEN.sample_style(1), np.random.default_rng(1)).ink_mask


@pytest.fixture(scope="module")
def extreme_transforms():
    rng = np.random.default_rng(0)
    return [
        StyleTransform.from_parameters(
            decode_style_parameters(rng.choice([-1, 0, 1], len(PARAMETER_RANGES)), list(PARAMETER_RANGES))
        )
        for _ in range(40)
    ]


def test_style_transform_clips_no_ink(ink_mask, extreme_transforms):
    for transform in extreme_transforms:
        warped = transform.apply(ink_mask)
        assert max(edge.max() for edge in (warped[0], warped[-1], warped[:, 0], warped[:, -1])) < INK_THRESHOLD


def test_style_transform_round_trip_preserves_ink(ink_mask, extreme_transforms):
    for transform in extreme_transforms:
        assert int(transform.invert(transform.apply(ink_mask)).sum()) == pytest.approx(int(ink_mask.sum()), rel=0.08)


@pytest.mark.parametrize("seed", range(4))
def test_fit_style_parameters_corrects_slant_and_width(seed):
    writer, rng = PEN.sample_style(seed), np.random.default_rng(seed)
    texts = "hôm nay trời đẹp nên chúng tôi đi bộ quanh hồ", "những người bạn thân của tôi đang học lớp ba"
    line, reference = (PEN.render_on_canvas(text, writer, rng).ink_mask for text in texts)
    expected = {**get_style_parameters(writer), "slant": 0.1, "letter_width": 1.3, "bend": 0}
    estimated = expected | {"slant": -0.03, "letter_width": 1.05}
    line, reference = (
        StyleTransform.from_parameters(estimated).apply(line),
        StyleTransform.from_parameters(expected).apply(reference),
    )
    fitted = fit_style_parameters(estimated, line, reference)
    assert fitted["slant"] == pytest.approx(0.1, abs=0.07)
    assert fitted["letter_width"] == pytest.approx(1.3, abs=0.15)


def test_fit_style_parameters_ignores_blank_reference(ink_mask):
    parameters = {**get_style_parameters(PEN.sample_style(0)), "slant": -0.03, "letter_width": 1.05}
    assert fit_style_parameters(parameters, ink_mask, np.zeros_like(ink_mask)) == parameters
