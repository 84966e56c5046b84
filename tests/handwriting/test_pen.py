import unicodedata
from itertools import pairwise

import cv2
import numpy as np
import pytest

from handwriting.image.ops import BASELINE, INK_THRESHOLD, X_HEIGHT
from handwriting.pen.config import PenConfig
from handwriting.pen.generator import Pen
from handwriting.pen.layout import layout_letters
from handwriting.text.sampler import TextSampler
from handwriting.types import GenerationStats, LineRequest
from handwriting.unicode import TONES
from tests.utils import ACCENTED_LETTERS, build_recipe, write_font

CROSS = [(50, 300, 550, 380), (260, 0, 340, 700)]
TALL_TEXT = "Ể Ễ Ổ Ỗ gậy ỵ (j)"


def count_components(line):
    return cv2.connectedComponents((line.ink_mask >= INK_THRESHOLD).astype(np.uint8))[0] - 1


def get_border_pixels(ink_mask):
    return np.concatenate([ink_mask[0], ink_mask[-1], ink_mask[:, 0], ink_mask[:, -1]])


@pytest.fixture(scope="module")
def custom_font_pen(tmp_path_factory):
    glyphs = {"十": CROSS, "ب": CROSS, "口": [], "e": [], "ệ": []}
    font_path = write_font(tmp_path_factory.mktemp("fonts") / "test.TTF", glyphs)
    return Pen(PenConfig(fonts=(font_path.parent,), font_share=1))


def test_generate_matches_render_line(pen):
    requests = [LineRequest("một ngày", 1), LineRequest("đẹp", 2)]
    for request, line in zip(requests, pen.generate(requests).lines, strict=True):
        assert np.array_equal(line.ink_mask, pen.render_line(request.text, request.seed).ink_mask)


def test_generate_counts_attempted_words(pen):
    assert pen.generate([LineRequest("một ngày", 1), LineRequest("đẹp", 2)]).stats == GenerationStats(attempted=3)


def test_render_line_draws_every_character_of_default_alphabet(pen):
    for character in build_recipe().text.characters - {" "}:
        assert pen.supports_character(character)
        assert all(count_components(pen.render_line(character, seed)) for seed in range(4)), character


def test_render_line_draws_accents_missing_from_font():
    pen = Pen(PenConfig(font_share=1, looseness=(0, 0)))  # only one packaged font has ủ
    for seed in range(30):
        assert count_components(pen.render_line("ủ", seed)) > count_components(pen.render_line("u", seed))


def test_render_line_separates_tone_mark_from_base(pen):
    letters = sorted(letter for letter in ACCENTED_LETTERS if unicodedata.normalize("NFD", letter)[-1] in TONES)
    for seed, letter in enumerate(letters * 3):
        assert count_components(pen.render_line(letter, seed)) >= 2, (letter, seed)


def test_render_line_does_not_crop_ink(pen):
    for seed in range(60):
        ink_mask = pen.render_line(TALL_TEXT, seed).ink_mask
        assert len(ink_mask) == 64
        assert get_border_pixels(ink_mask).max() < 128


def test_render_line_draws_same_pixels_for_nfc_and_nfd_corpus(pen, tmp_path):
    """The pen takes NFC text only, so this covers the normalization between a text file and the pen."""
    lines = []
    for form in ("NFC", "NFD"):
        (path := tmp_path / f"{form}.txt").write_text(unicodedata.normalize(form, "Nguyễn"), encoding="utf-8")
        sampler = TextSampler(build_recipe(f"text.files=['{path}']").text, 0, pen.supports_character)
        lines.append(pen.render_line(sampler.sample_line(0), 3))
    assert [line.text for line in lines] == ["Nguyễn", "Nguyễn"]
    assert np.array_equal(lines[0].ink_mask, lines[1].ink_mask)


def test_supports_text_rejects_combining_marks(pen):
    assert not pen.supports_text(unicodedata.normalize("NFD", "Nguyễn"))


def test_render_on_canvas_does_not_crop_ink(pen):
    rng = np.random.default_rng(0)
    for seed in range(60):
        ink_mask = pen.render_on_canvas(TALL_TEXT, pen.sample_style(seed), rng).ink_mask
        assert len(ink_mask) == 64
        assert get_border_pixels(ink_mask).max() == 0


def test_render_on_canvas_returns_letter_spans_that_match_ink(pen):
    for seed in range(20):
        aligned = pen.render_on_canvas("o o o", pen.sample_style(seed), np.random.default_rng(seed))
        middle_row, spans = aligned.ink_mask[BASELINE - X_HEIGHT // 2], aligned.letter_spans.round().astype(int)
        assert len(spans) == 5
        assert all(middle_row[left : right + 1].max() > 100 for left, right in spans[::2])
        assert all(middle_row[(left + right) // 2] < 155 for left, right in spans[1::2])


@pytest.mark.parametrize("pair", ["cl", "ci", "ol", "rn", "bu", "Ia", "HI"])
def test_layout_letters_separates_ambiguous_pairs(pen, pair):
    for seed in range(200):
        style = pen.sample_style(seed)
        first, second = layout_letters(pair, style, np.random.default_rng(seed))
        assert second.left - first.right > style.stroke_width, seed


def test_layout_letters_makes_space_wider_than_letter_gaps(pen):
    for seed in range(300):
        letters = layout_letters("thành phố", pen.sample_style(seed), np.random.default_rng(seed))
        gaps = [second.left - first.right for first, second in pairwise(letters)]
        assert gaps.pop(4) > 1.3 * max(gaps), seed


def test_render_line_uses_glyph_from_custom_font(custom_font_pen):
    assert custom_font_pen.supports_text("十 Việt")
    assert count_components(custom_font_pen.render_line("十", 0)) == 1


def test_render_line_ignores_empty_font_glyph(custom_font_pen):
    assert all(count_components(custom_font_pen.render_line("ệ", seed)) >= 3 for seed in range(20))


@pytest.mark.parametrize("character", ["口", "人", "ب"], ids=["empty glyph", "unmapped", "complex script"])
def test_supports_character_rejects_unusable_font_glyph(custom_font_pen, character):
    assert not custom_font_pen.supports_character(character)
