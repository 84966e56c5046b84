import subprocess
import sys

import cv2
import numpy as np
import pytest

from handwriting.augment.augmenter import Augmenter, augment_geometry
from handwriting.augment.config import AugmentConfig
from handwriting.augment.transforms import add_borders, add_neighbor_lines, add_ruled_lines
from handwriting.image.ops import find_ink_span, to_grayscale
from handwriting.types import RenderedLine
from tests.utils import ROOT

ALL_EFFECTS = AugmentConfig(tilt=(-2, 2), fading=1, rules=1, borders=1, neighbours=1, lighting=1, blur=1, noise=1)


def warp_ink_mask(ink_mask, seed):
    config = AugmentConfig(fill=(0.68, 0.97), tilt=(-2, 2), drift=0.5)
    return augment_geometry(config, 64, RenderedLine("", ink_mask, "", ""), np.random.default_rng(seed))[0]


@pytest.fixture(scope="module")
def warped_lines(pen):
    lines = [pen.render_line("Ể gậy - lữ thứ 3, “jà” .", seed) for seed in range(60)]
    return [augment_geometry(ALL_EFFECTS, 64, line, np.random.default_rng(seed)) for seed, line in enumerate(lines)]


def test_augment_geometry_returns_word_boxes_in_label_order(warped_lines):
    for _, word_boxes in warped_lines:
        assert " ".join(word.text for word in word_boxes) == "Ể gậy - lữ thứ 3, “jà” ."
        centers = [(word.box[0] + word.box[2]) / 2 for word in word_boxes]
        assert centers == sorted(centers)


def test_augment_geometry_returns_word_boxes_that_cover_all_ink(warped_lines):
    for ink_mask, word_boxes in warped_lines:
        uncovered = ink_mask.copy()
        for _, (left, top, right, bottom) in word_boxes:
            uncovered[top:bottom, left:right] = 0
        assert uncovered.max() < 64


def test_augment_geometry_keeps_ink_in_corners():
    ink_mask = np.zeros((64, 900), np.uint8)
    ink_mask[:3, :3] = ink_mask[:3, -3:] = ink_mask[-3:, :3] = ink_mask[-3:, -3:] = 255
    for seed in range(50):
        assert cv2.connectedComponents((warp_ink_mask(ink_mask, seed) > 100).astype(np.uint8))[0] - 1 == 4


@pytest.mark.parametrize("height", [48, 64, 97])
def test_augmenter_returns_rgb_images_of_configured_height(pen, height):
    augmenter = Augmenter(ALL_EFFECTS, height)
    for seed in range(30):
        image = augmenter.render_image(pen.render_line("Ể gậy " * (seed % 9) + "a", seed), seed)
        assert (image.shape[0], image.shape[2]) == (height, 3)


def test_augmenter_widens_lines_too_narrow_for_ctc():
    line = RenderedLine("i" * 60, np.full((64, 100), 255, np.uint8), "pen", "")
    assert Augmenter(AugmentConfig(), 64).render_image(line, 0).shape[1] >= 60 * 10


def test_augmenter_keeps_small_dot_visible():
    ink_mask = np.zeros((64, 200), np.uint8)
    ink_mask[31:34, 99:102] = 230
    # Without added lines, the dot must have the highest contrast in the image.
    augmenter = Augmenter(ALL_EFFECTS.model_copy(update={"rules": 0, "borders": 0, "neighbours": 0}), 64)
    for seed in range(100):
        jpeg = augmenter.encode_jpeg(augmenter.render_image(RenderedLine(".", ink_mask, "pen", ""), seed), seed)
        gray = to_grayscale(cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB))
        contrast = cv2.medianBlur(gray, 15).astype(int) - gray
        assert contrast.max() > max(25, 5 * contrast.std()), seed


@pytest.mark.parametrize(
    ("transform", "max_intensity"), [(add_borders, 0), (add_neighbor_lines, 0), (add_ruled_lines, 80)]
)
def test_transforms_add_at_most_faint_ink_over_text(pen, transform, max_intensity):
    changed_count = 0
    for seed in range(40):
        ink_mask = warp_ink_mask(pen.render_line("Nguyễn Thị Lệ, ấp 3", seed).ink_mask, seed)
        difference = transform(ink_mask, np.random.default_rng(seed)).astype(int) - ink_mask
        text_region = difference[slice(*find_ink_span(ink_mask, 0)), slice(*find_ink_span(ink_mask, 1))]
        assert 0 <= text_region.min() <= text_region.max() <= max_intensity
        changed_count += difference.any()
    assert changed_count > 20


@pytest.mark.integration
def test_augmenter_import_neither_loads_torch_nor_sets_environment_variables():
    script = (
        "import os, sys, cv2; environment = dict(os.environ); import handwriting.augment.augmenter; "
        "assert os.environ == environment; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
