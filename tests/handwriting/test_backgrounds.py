import cv2
import numpy as np
import pytest

from handwriting.adaptation.backgrounds import describe_templates, fit_backgrounds
from handwriting.augment.augmenter import Augmenter, augment_geometry
from handwriting.augment.background import draw_background, sample_background
from handwriting.augment.background_measurement import measure_background, resolve_backgrounds
from handwriting.augment.config import AugmentConfig, BackgroundTemplate, RuleConfig
from handwriting.image.ops import find_ink_span, to_grayscale
from handwriting.utils.errors import UserError

PAPER = (235, 225, 200)
RED = (200, 40, 40)
SHAPE = (64, 800)


def render_mask(pen, seed):
    ink_mask = cv2.resize(pen.render_line("Nguyễn Thị Lệ, số 47 Trần Phú", seed).ink_mask, (500, 44))
    return np.pad(ink_mask, ((10, 10), (40, 260)))


def create_scan(ink_mask, layout=""):
    """Return a noisy JPEG scan of `ink_mask`, with mirrored bleed-through, on a form of type `layout`."""
    image = np.full((*SHAPE, 3), PAPER, np.uint8)
    if layout in ("frame", "comb"):
        cv2.rectangle(image, (8, 5), (790, 58), RED)
    if layout == "comb":
        image[5:58, 8:790:46] = RED
    if layout == "dots":
        image[48:50, np.arange(800) % 7 < 2] = 40
    absorption = 0.75 * ink_mask / 255 + 0.06 * cv2.blur(ink_mask[:, ::-1], (3, 3)) / 255
    image = image * (1 - absorption[..., None]) + np.random.default_rng(0).normal(0, 2, (*SHAPE, 1))
    return cv2.imdecode(cv2.imencode(".jpg", image.clip(0, 255).astype(np.uint8), [1, 80])[1], cv2.IMREAD_COLOR)


def draw_blank_background(template, seed):
    rng, config = np.random.default_rng(seed), AugmentConfig(background_templates=[template])
    return draw_background(np.zeros(SHAPE, np.uint8), rng, sample_background(config, 64, rng), config)


def correlate_with_ink(image, ink_mask):
    """Return the highest correlation, at any shift, of the amplified detail in `image` with the ink or its outline."""

    def extract_detail(pixels):
        pixels = pixels.astype(np.float32)
        detail = pixels - cv2.GaussianBlur(pixels, (0, 0), 4)
        detail = np.tanh(detail[12:52] / 2)  # saturates, so that a single gray level counts
        return detail - detail.mean(axis=1, keepdims=True)  # any horizontal rule correlates with any line of text

    detail, outline = extract_detail(to_grayscale(image)), cv2.dilate(ink_mask, np.ones((5, 5), np.uint8))
    patterns = [extract_detail(mask)[2:-2, 40:540] for mask in (ink_mask, ink_mask[:, ::-1], outline)]
    return max(np.abs(cv2.matchTemplate(detail, pattern, cv2.TM_CCOEFF_NORMED)).max() for pattern in patterns)


@pytest.mark.parametrize("layout", ["", "frame", "dots"])
def test_draw_background_has_no_trace_of_measured_ink(pen, layout):
    for seed in range(3):
        scan = create_scan(ink_mask := render_mask(pen, seed), layout)
        template = measure_background(scan)
        assert template.grain[0] > 0
        assert correlate_with_ink(draw_blank_background(template, seed), ink_mask) < 0.1
        # The same measure detects a ghost of 2% contrast, and the traces that inpainting leaves.
        ghost = (draw_blank_background(template, seed) * (1 - 0.02 * ink_mask[..., None] / 255)).astype(np.uint8)
        inpainted = cv2.inpaint(scan, (ink_mask > 32).astype(np.uint8), 3, cv2.INPAINT_TELEA)
        assert min(correlate_with_ink(image, ink_mask) for image in (ghost, inpainted)) > 0.15


def test_measure_background_finds_paper_and_margins_without_rules(pen):
    for seed in range(8):
        template = measure_background(create_scan(ink_mask := render_mask(pen, seed)))
        left, right = find_ink_span(ink_mask, axis=1)
        np.testing.assert_allclose(template.paper, PAPER, atol=3)
        np.testing.assert_allclose(template.margins, (left / 64, (800 - right) / 64), atol=0.4)
        assert not (template.rules or template.has_frame or template.dividers)


def test_measure_background_finds_frame_dividers_and_dots(pen):
    frame, comb, dots = (
        measure_background(create_scan(render_mask(pen, 0), name)) for name in ("frame", "comb", "dots")
    )
    lines = [*frame.rules, frame.left_side, frame.right_side]
    np.testing.assert_allclose([64 * line.position for line in lines], (5.5, 58.5, 8.5, 9.5), atol=1)
    assert all(line.color[0] > line.color[1] + 20 for line in lines)
    assert frame.margins[1] == pytest.approx(260 / 64, abs=0.25)
    assert frame.dividers is None
    assert 64 * comb.dividers.position == pytest.approx(46, abs=1)
    assert [64 * rule.dash[0] for rule in dots.rules] == [pytest.approx(7, abs=0.2)]


@pytest.mark.parametrize("shape", [(1, 1), (3, 500), (500, 3), (64, 97), (64, 13)])
def test_measure_background_returns_valid_template_for_degenerate_images(shape):
    for image in (np.zeros((*shape, 3)), np.random.default_rng(0).integers(0, 256, (*shape, 3))):
        template = measure_background(image.astype(np.uint8))
        assert BackgroundTemplate.model_validate(template.model_dump()) == template


def sample_template(rng):
    def sample_rule(max_position):
        dash = (rng.uniform(0.05, 0.4), 0.4) if rng.random() < 0.4 else None
        position, thickness, rise = rng.uniform((0, 0.01, -0.08), (max_position, 0.06, 0.08))
        return RuleConfig(position=position, thickness=thickness, color=[rng.integers(250)] * 3, rise=rise, dash=dash)

    vertical_lines = {key: sample_rule(2) for key in ("left_side", "right_side", "dividers") if rng.random() < 0.5}
    rules = [sample_rule(1) for _ in range(rng.integers(5))]
    return BackgroundTemplate(paper=[rng.integers(256)] * 3, margins=(0, 0), rules=rules, **vertical_lines)


@pytest.mark.parametrize("height", [48, 64, 128])
def test_draw_background_adds_only_faint_lines_over_text(pen, height):
    line = pen.render_line("Ể gậy - lữ", 0)
    for seed in range(100):
        config = AugmentConfig(background_templates=[sample_template(rng := np.random.default_rng(seed))])
        background = sample_background(config, height, rng)
        assert background.text_area.bottom - background.text_area.top >= 0.625 * height - 2
        ink_mask, _ = augment_geometry(config, height, line, rng, background.text_area)
        blank, written = (
            to_grayscale(draw_background(mask, np.random.default_rng(seed), background, config)).astype(int)
            for mask in (np.zeros_like(ink_mask), np.full_like(ink_mask, 255))
        )
        region = blank[slice(*find_ink_span(ink_mask, 0)), slice(*find_ink_span(ink_mask, 1))]
        contrast = blank.max() - written.max()
        assert contrast >= 75
        assert np.percentile(blank.max() - region, 99) < 0.45 * contrast, seed  # two faint lines may cross


def test_augmenter_renders_line_independently_of_its_batch(pen):
    templates = [sample_template(np.random.default_rng(seed)).model_copy(update={"grain": (3, 3)}) for seed in range(4)]
    augmenter = Augmenter(AugmentConfig(background_templates=templates, background_share=0.7), 64)
    line = pen.render_line("mo " * 85, 0)  # wider than the grain table
    for seed, (image, _) in enumerate(augmenter.augment_lines([line] * 6, range(6))):
        np.testing.assert_array_equal(image, augmenter.render_image(line, seed))


def test_fit_backgrounds_keeps_fractions_of_frames_rules_and_tails():
    framed = BackgroundTemplate(left_side=RuleConfig(position=0.1), margins=(0, 5))
    ruled = BackgroundTemplate(rules=[RuleConfig(position=0.8)])
    overrides = fit_backgrounds([framed, ruled, ruled, BackgroundTemplate()] * 50, use_templates=True)
    assert (overrides["borders"], overrides["rules"]) == (0.25, 0.5)
    assert describe_templates(overrides["background_templates"]) == "64 (25% framed, 50% ruled, 25% with a blank tail)"


def test_resolve_backgrounds_finds_boxes_on_page(tmp_path):
    page = np.full((1536, 1000, 3), PAPER, np.uint8)
    for top in range(200, 700, 140):
        cv2.putText(page, "Name: John Smith", (60, top - 10), cv2.FONT_HERSHEY_SIMPLEX, 0.8, (0, 0, 0), 2)
        cv2.rectangle(page, (60, top), (900, top + 70), RED, 2)
    cv2.imwrite(tmp_path / "form.png", page[..., ::-1])
    templates = resolve_backgrounds(AugmentConfig(backgrounds=[tmp_path])).background_templates
    assert len(templates) == 4
    assert all(len(item.rules) == 2 and item.left_side and item.right_side for item in templates)
    assert {template.paper for template in templates} == {PAPER}


@pytest.mark.parametrize(
    ("name", "message"), [("missing", "no such file"), ("empty", "contains no image"), ("bad.png", "unreadable image")]
)
def test_resolve_backgrounds_rejects_invalid_paths(tmp_path, name, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "bad.png").write_text("text")
    with pytest.raises(UserError, match=f"{name}: {message}"):
        resolve_backgrounds(AugmentConfig(backgrounds=[tmp_path / name]))
