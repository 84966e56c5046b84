from functools import cache

import cv2
import numpy as np
import pytest

from benchmarks.forms import TUNED_FRAMES, render_forms
from handwriting.image.compositing import estimate_ink_color
from handwriting.image.forms import isolate_writing
from handwriting.image.normalization import extract_ink, normalize_image
from handwriting.image.ops import HEIGHT, has_writing, resize, resize_to_height, to_grayscale, trim_sides
from handwriting.pen.config import CAREFUL_PEN
from handwriting.pen.generator import Pen
from models.recognizer.ctc import CtcConfig, CtcRecognizer

TEXT = "Số 12 đường Nguyễn Huệ, Quận Bình Thạnh"
PAPER_COLOR, INK_COLOR = np.array([235, 230, 220]), np.array([40, 50, 160])


@cache
def render_line(seed, text=TEXT):
    coverage = resize_to_height(Pen(CAREFUL_PEN).render_line(text, seed).ink_mask, HEIGHT - 4)
    coverage = np.pad(coverage, ((2, 2), (8, 8)))[..., None] / 255
    return (PAPER_COLOR + coverage * (INK_COLOR - PAPER_COLOR)).astype(np.uint8)


def pad_with_paper(image, rows, columns):
    return cv2.copyMakeBorder(image, *rows, *columns, cv2.BORDER_CONSTANT, value=PAPER_COLOR.tolist())


def assert_same_writing(actual, expected, tolerance=0.1):
    """Compare two ink masks by width, and by the correlation of their blurred images."""
    actual, expected = trim_sides(actual, 0), trim_sides(expected, 0)
    assert actual.shape[1] == pytest.approx(expected.shape[1], rel=tolerance)
    first, second = (cv2.GaussianBlur(resize(mask, 400, 32), (0, 0), 2).ravel() for mask in (actual, expected))
    assert np.corrcoef(first, second)[0, 1] > 0.85


def assert_same_normalization(actual, expected):
    assert_same_writing(normalize_image(actual).ink_mask, normalize_image(expected).ink_mask)


@pytest.fixture(scope="module")
def crnn():
    return CtcRecognizer(CtcConfig(symbols="a", channels=(2, 2, 2), hidden=2, height=40, levels=True))


@pytest.mark.parametrize("frame_name", TUNED_FRAMES)
def test_preprocessing_ignores_frame(frame_name, crnn):
    lines = [render_line(seed) for seed in range(2)]
    for line, form in zip(lines, render_forms(lines, TUNED_FRAMES[frame_name]), strict=True):
        assert_same_normalization(form, line)
        assert_same_writing(crnn.preprocess(form), crnn.preprocess(line))


@pytest.mark.parametrize("scale", [0.6, 2, 4])
@pytest.mark.parametrize("frame_name", ["box", "dotted baseline", "comb", "table with neighbors"])
def test_normalize_image_ignores_frame_at_any_resolution(frame_name, scale):
    _, form = render_forms([render_line(0), render_line(1)], TUNED_FRAMES[frame_name])
    assert_same_normalization(resize_to_height(form, scale * len(form)), render_line(1))


@pytest.mark.parametrize("text", ["Huế", "12/05/1987"])
@pytest.mark.parametrize("tail", [10, 900])
def test_normalize_image_ignores_box_around_short_text(text, tail):
    form = pad_with_paper(line := render_line(0, text), (14, 14), (20, tail + 10))
    cv2.rectangle(form, (8, 7), (form.shape[1] - 8, len(form) - 8), (0, 0, 0), 2)
    assert_same_normalization(form, line)


@pytest.mark.parametrize("depths", [(6, 6), (2, 24), (25, 30)])
def test_normalize_image_ignores_dark_surroundings(depths):
    photo = pad_with_paper(line := render_line(0), (35, 10), (20, 20))
    width = photo.shape[1]
    cv2.fillPoly(photo, [np.array([(0, 0), (0, depths[0]), (width, depths[1]), (width, 0)])], (50, 40, 30))
    assert_same_normalization(photo, line)


def test_normalize_image_ignores_writing_in_adjacent_cell():
    form = np.hstack(
        [pad_with_paper(render_line(0), (14, 14), (0, 20)), pad_with_paper(render_line(1), (14, 14), (8, 0))]
    )
    edge = render_line(0).shape[1] + 16
    form[[7, -8]] = form[:, edge] = 0
    form = np.ascontiguousarray(form[:, : edge + 40])
    form[40:50, -6:] = INK_COLOR
    assert_same_normalization(form, render_line(0))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("text", [TEXT, "có", "mặc", "TTT LLL EEE", "minimum mummum", "1111 - 1111"])
def test_isolate_writing_returns_unframed_line_unchanged(text, seed):
    assert isolate_writing(line := render_line(seed, text)) is line


@pytest.mark.parametrize("start", range(100, 300, 25))
def test_isolate_writing_keeps_letters_at_the_end_of_a_rule(start):
    form = pad_with_paper(line := render_line(0), (4, 12), (0, 0))
    form[-6, start:] = 0
    assert int(extract_ink(isolate_writing(form)).sum()) == pytest.approx(int(extract_ink(line).sum()), rel=0.02)


def test_isolate_writing_restores_stroke_that_crosses_a_rule():
    form = pad_with_paper(render_line(0), (0, 0), (0, 30))
    form[15:60, -20:-17] = INK_COLOR
    form[44:46] = 0
    ink_mask = trim_sides(extract_ink(isolate_writing(form)), 0)
    assert np.count_nonzero(ink_mask[:, -3:].max(axis=1) > 128) == pytest.approx(45, abs=1)


def test_isolate_writing_preserves_colors():
    [form] = render_forms([render_line(0)], TUNED_FRAMES["comb"])
    assert np.median(isolate_writing(form), axis=(0, 1)) == pytest.approx(PAPER_COLOR, abs=5)
    assert estimate_ink_color(form) == pytest.approx(estimate_ink_color(render_line(0)), abs=0.1)


@pytest.mark.parametrize("frame_name", ["box", "dashed box", "comb", "comb ticks", "dotted baseline"])
def test_normalize_image_returns_no_ink_for_empty_field(frame_name):
    [form] = render_forms([np.full((HEIGHT, 600, 3), 230, np.uint8)], TUNED_FRAMES[frame_name])
    assert not has_writing(normalize_image(form).ink_mask)


@pytest.mark.parametrize("seed", range(40))
def test_isolate_writing_accepts_random_lines_and_noise(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(1, 200), rng.integers(1, 700)
    image = rng.normal(rng.uniform(0, 255), rng.choice([0, 3, 40]), (height, width, 3)).clip(0, 255).astype(np.uint8)
    for _ in range(rng.integers(12)):
        x, y = rng.integers(width, size=2), rng.integers(height) + rng.integers(-9, 10, 2)
        x, y = (x, y) if rng.random() < 0.7 else (x[[0, 0]], rng.integers(height, size=2))
        cv2.line(image, (int(x[0]), int(y[0])), (int(x[1]), int(y[1])), (0, 0, 0), int(rng.integers(1, 6)))
    for source in (image, to_grayscale(image)):
        result = isolate_writing(source)
        assert (result.dtype, result.ndim) == (np.uint8, source.ndim)
        assert result.size
