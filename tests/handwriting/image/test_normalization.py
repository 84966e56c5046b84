import cv2
import numpy as np
import pytest

from handwriting.image.compositing import estimate_ink_color
from handwriting.image.normalization import (
    deskew,
    deskew_and_scale,
    estimate_centerline,
    extract_line_ink,
    map_restored_columns,
    normalize_image,
    normalize_line,
    restore_line,
)
from handwriting.image.ops import BASELINE, HEIGHT, find_ink_span, fit_to_canvas, resize_to_height
from handwriting.pen.config import CAREFUL_PEN
from handwriting.pen.generator import Pen
from tests.utils import LEGIBLE_PEN

TEXT = "hôm nay trời đẹp nên chúng tôi đi bộ quanh hồ"
INK_COLOR = np.array([230, 80, 150])


def write_line(slant, seed):
    return Pen(CAREFUL_PEN.model_copy(update={"slant": (slant, slant)})).render_line(TEXT, seed).ink_mask


@pytest.mark.parametrize("seed", range(3))
def test_normalize_line_measures_and_removes_slant(seed):
    upright, slanted = (normalize_line(write_line(slant, seed)) for slant in (0, 0.5))
    assert slanted.slant - upright.slant == pytest.approx(0.5, abs=0.12)
    assert normalize_line(slanted.ink_mask).slant == pytest.approx(0, abs=0.08)


@pytest.mark.parametrize("height", [40, 150])
def test_normalize_image_does_not_depend_on_resolution_or_margins(height):
    ink_mask = write_line(0.2, 0)
    resized = np.pad(resize_to_height(ink_mask, height), ((height // 4, height // 2), (30, 200)))
    expected, actual = normalize_image(255 - ink_mask).ink_mask, normalize_image(255 - resized).ink_mask
    assert actual.shape[0] == 64
    assert actual.shape[1] == pytest.approx(expected.shape[1], rel=0.06)


@pytest.fixture(scope="module", params=[(1, 0.3), (2, 0), (3, -0.4)], ids=str)
def form_images(request):
    """A line in INK_COLOR, without and with a black frame of the given thickness and rotation."""
    thickness, degrees = request.param
    coverage = np.pad(write_line(0.1, 0), ((14, 14), (30, 500)))[..., None] / 255
    unframed = (255 - coverage * (255 - INK_COLOR)).astype(np.uint8)
    height, width = unframed.shape[:2]
    border = cv2.rectangle(np.full_like(unframed, 255), (6, 8), (width - 9, height - 9), (0, 0, 0), thickness)
    cv2.line(border, (width - 200, 8), (width - 200, height - 9), (0, 0, 0), thickness)
    rotation = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1)
    return unframed, np.minimum(unframed, cv2.warpAffine(border, rotation, (width, height), borderValue=(255,) * 3))


def test_normalize_image_ignores_form_frame(form_images):
    expected_width, actual_width = (normalize_image(image).ink_mask.shape[1] for image in form_images)
    assert actual_width == pytest.approx(expected_width, rel=0.04)


def test_estimate_ink_color_ignores_form_frame(form_images):
    assert 255 * estimate_ink_color(form_images[1]) == pytest.approx(INK_COLOR, abs=25)


def test_normalize_image_keeps_a_blank_image_blank():
    assert not normalize_image(np.full((30, 200), 240, np.uint8)).ink_mask.any()


@pytest.mark.parametrize("slant", [-0.4, 0, 0.9])
@pytest.mark.parametrize("row", [3, 35, 60])
def test_map_restored_columns_follows_restore_line(slant, row):
    ink_mask = np.asarray(cv2.circle(np.zeros((64, 100), np.uint8), (50, row), 2, 255, -1))
    [expected] = map_restored_columns(np.array([row]), np.array([50]), slant, 1.4)
    assert np.mean(find_ink_span(restore_line(ink_mask, slant, 1.4), axis=1)) == pytest.approx(expected, abs=1.5)


def write_on_canvas(seed, text="mua rau non cua nam va xem com o xa"):
    pen = Pen(LEGIBLE_PEN)
    return pen.render_on_canvas(text, pen.sample_style(seed), np.random.default_rng(seed)).ink_mask


def add_slope(ink_mask):
    return cv2.warpAffine(ink_mask, np.array([[1, 0, 0], [0.05, 1, 0]]), (ink_mask.shape[1], 100))


def measure_ink_height(ink_mask):
    top, bottom = find_ink_span(ink_mask, axis=0)
    return bottom - top


def measure_centerline_drop(ink_mask):
    left, right = (estimate_centerline(half)[0].mean() for half in np.array_split(ink_mask, 2, axis=1))
    return right - left


@pytest.mark.parametrize("seed", range(5))
def test_deskew_removes_slope(seed):
    sloped = add_slope(ink_mask := write_on_canvas(seed))
    assert measure_ink_height(deskew(sloped)) <= measure_ink_height(ink_mask) + 3 < measure_ink_height(sloped)


@pytest.mark.parametrize("seed", range(5))
def test_fit_to_canvas_puts_sloped_line_on_baseline(seed):
    ink_mask = fit_to_canvas(extract_line_ink(255 - add_slope(write_on_canvas(seed))))
    assert find_ink_span(ink_mask, axis=0)[1] == pytest.approx(BASELINE, abs=10)


@pytest.mark.parametrize("image", [np.zeros((1, 1)), np.full((64, 900), 255), np.zeros((500, 3)), np.eye(5, 900) * 255])
def test_fit_to_canvas_accepts_images_without_writing(image):
    assert len(fit_to_canvas(extract_line_ink(image.astype(np.uint8)))) == HEIGHT


@pytest.mark.parametrize("slope", [0, 0.004, -0.017, 0.025])
def test_extract_line_ink_removes_ruled_lines_and_tint(slope):
    ink_mask = np.pad(write_on_canvas(0, "Trần Thị Hương, phố Lý Thường Kiệt"), ((8, 8), (20, 20)))
    paper = np.full(ink_mask.shape, 215, np.uint8)
    for row in (14, 50):
        cv2.line(paper, (0, row), (ink_mask.shape[1], round(row + slope * ink_mask.shape[1])), (130,), 1, cv2.LINE_AA)
    paper[:, 10::45] = 160
    actual = extract_line_ink((paper * (1 - ink_mask / 290)).astype(np.uint8))
    expected = extract_line_ink(255 - ink_mask)
    actual = resize_to_height(actual, len(actual) * expected.shape[1] / actual.shape[1])  # cropping changes the scale
    assert int(actual.sum()) == pytest.approx(int(expected.sum()), rel=0.12)
    assert actual.shape == pytest.approx(expected.shape, abs=4)


@pytest.mark.parametrize("seed", range(10))
def test_deskew_and_scale_is_invariant_to_size_and_slope(pen, seed):
    ink_mask = pen.render_line("hôm nay trời đẹp quá, Nguyễn Thị Hương đi học", seed).ink_mask
    small = np.pad(resize_to_height(ink_mask, 48), ((0, 16), (0, 0)))
    sloped = np.stack([np.roll(column, 16 * x // small.shape[1]) for x, column in enumerate(small.T)], axis=1)
    expected, actual = deskew_and_scale(ink_mask, 40), deskew_and_scale(sloped, 40)
    assert actual.shape == pytest.approx(expected.shape, rel=0.08)
    assert abs(measure_centerline_drop(expected)) < 1.5
    assert abs(measure_centerline_drop(actual) - measure_centerline_drop(expected)) < 1.5  # 8 in the input


@pytest.mark.parametrize("shape", [(64, 1), (64, 9), (64, 900)])
@pytest.mark.parametrize("intensity", [0, 255])
def test_deskew_and_scale_bounds_size_of_uniform_image(shape, intensity):
    height, width = deskew_and_scale(np.full(shape, intensity, np.uint8), 40).shape
    assert height == 40
    assert 1 <= width <= 2 * shape[1]
