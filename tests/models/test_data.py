"""Training data: drawn diacritics, segments, words, font lines and the cache."""

import numpy as np
import pytest
import torch

from handwriting.datasets.loading import load_labeled_lines
from handwriting.image.normalization import deskew, normalize_line
from handwriting.pen.fonts import Font, list_font_files
from handwriting.pen.generator import Pen
from handwriting.unicode import EUROPEAN_LETTERS, strip_marks
from models.batching import convert_to_ink_mask
from models.checkpoint import get_bundled_checkpoint
from models.data import lines as line_cache
from models.data.diacritics import count_marked_letters, draw_diacritics
from models.data.font_lines import FontLineConfig, FontLineSampler
from models.data.line_store import LineStore
from models.data.lines import LineSet
from models.data.segments import SegmentSampler
from models.data.sources import LineSource, RealDataset
from models.data.text import LineTextSampler
from models.data.words import cut_into_words
from models.recognizer.alignment import align_lines
from models.recognizer.ctc import CtcRecognizer
from ocr_eval.metrics import compute_cer
from tests.torch_utils import build_task_config
from tests.utils import LEGIBLE_PEN, build_recipe, write_font, write_labeled_dataset

PEN = Pen(LEGIBLE_PEN)
UNMARKED_TEXT = "the old man came home under a warm sun and ate some bread"


@pytest.fixture(scope="module")
def recognizer():
    return CtcRecognizer.load(get_bundled_checkpoint("recognizer"))


def render_normalized_line(text, seed):
    return normalize_line(deskew(PEN.render_line(text, seed).ink_mask)).ink_mask


@pytest.mark.parametrize("marked_text", ["những người ở lại đều biết rõ điều ấy", "zażółć gęślą jaźń, őszi tűz, șțară"])
def test_draw_diacritics_adds_ink_only_at_the_letters_that_it_relabels(recognizer, marked_text):
    letters, _ = count_marked_letters([marked_text])
    marked_count = 0
    for seed in range(6):
        ink_mask, rng = render_normalized_line(UNMARKED_TEXT, seed), np.random.default_rng(seed)
        [(centers, _)] = align_lines(recognizer, [ink_mask], [UNMARKED_TEXT])
        marked, label = draw_diacritics(ink_mask, UNMARKED_TEXT, centers, letters, rng, rng)
        assert strip_marks(label) == UNMARKED_TEXT
        assert set(label) <= set(UNMARKED_TEXT + marked_text)
        relabeled = centers[[before != after for before, after in zip(UNMARKED_TEXT, label, strict=True)]]
        new_columns = np.flatnonzero((marked.astype(int) - ink_mask).max(axis=0) > 64)
        distances = np.abs(relabeled[:, None] - new_columns)
        assert distances.min(axis=1).max() < 16  # every relabeled letter has a mark; a horn is at its right
        assert distances.min(axis=0).max() < 28  # and every mark has a letter
        marked_count += len(relabeled)
    assert marked_count > 30


def test_line_text_sampler_covers_the_european_letters():
    alphabet = build_task_config("base").get_alphabet()
    sampler, rng = LineTextSampler([build_recipe().text], alphabet), np.random.default_rng(0)
    characters = set("".join(sampler.sample_line(rng) for _ in range(3000)))
    assert set(EUROPEAN_LETTERS) - {"Ð"} <= set(alphabet)
    assert set(filter(str.islower, EUROPEAN_LETTERS)) <= characters <= set(alphabet)


def test_segment_sampler_targets_match_their_labels(recognizer):
    ink_masks = [render_normalized_line(UNMARKED_TEXT, seed) for seed in range(8)]
    lines = LineSet.from_lines([(ink_mask, UNMARKED_TEXT, str(index)) for index, ink_mask in enumerate(ink_masks)])
    centers = {index: centers for index, (centers, _) in enumerate(align_lines(recognizer, ink_masks, lines.texts))}
    alphabet = "".join(sorted(set(UNMARKED_TEXT)))
    torch.manual_seed(0)
    sampler = SegmentSampler([LineSource(lines, 1, is_real=False, centers=centers)], alphabet, torch.device("cpu"))
    batch = sampler.sample_batch(24, np.random.default_rng(0))
    labels = ["".join(alphabet[index - 1] for index in row if index) for row in batch.characters.tolist()]
    assert all(f" {label} " in f" {UNMARKED_TEXT} " for label in labels)
    assert compute_cer(labels, recognizer.predict(list(convert_to_ink_mask(batch.targets[:, 0])))) < 12


@pytest.mark.parametrize("seed", range(3))
def test_segment_sampler_references_exclude_their_targets(seed):
    # Each word is one letter that occurs nowhere else, and the two writers share none.
    texts = [" ".join("abcdefghijklm"), " ".join("nopqrstuvwxyz")]
    ink_mask = np.tile(np.pad(np.full((64, 20), 255, np.uint8), ((0, 0), (20, 20))), 13)
    lines = LineSet.from_lines([(ink_mask, text, text) for text in texts])
    centers = dict.fromkeys(range(2), 30.0 + 30 * np.arange(25))
    alphabet = " abcdefghijklmnopqrstuvwxyz"
    torch.manual_seed(seed)
    sampler = SegmentSampler([LineSource(lines, 1, is_real=True, centers=centers)], alphabet, torch.device("cpu"))
    batch = sampler.sample_batch(32, np.random.default_rng(seed))
    for rows in zip(batch.characters.tolist(), batch.reference_characters.tolist(), strict=True):
        target, reference = ({alphabet[index - 1] for index in row if index > 1} for row in rows)
        assert reference
        assert not target & reference
        assert any(target | reference <= set(text) for text in texts)


def test_line_store_samples_sources_by_their_weights():
    ink_mask = np.full((64, 40), 255, np.uint8)
    sources = [
        LineSource(LineSet.from_lines([(ink_mask, text, "")] * count), weight, is_real=True)
        for text, count, weight in (("a", 50, 0.2), ("b", 2, 0.8))
    ]
    texts = LineStore(sources, torch.device("cpu")).sample_strip(60, np.random.default_rng(0)).texts
    assert texts.count("b") / len(texts) == pytest.approx(0.8, abs=0.08)


def test_build_sources_renders_lines_once(tmp_path, monkeypatch):
    lines = load_labeled_lines(write_labeled_dataset(tmp_path, 6, texts=[UNMARKED_TEXT]))
    config = build_task_config(real_datasets=[RealDataset(lines)])
    first = config.build_sources(config.get_alphabet(), 0, aligns_all=True)
    monkeypatch.setattr(line_cache, "_write_chunk", lambda *_: pytest.fail("rendered again"))
    monkeypatch.setattr(CtcRecognizer, "load", lambda *_: pytest.fail("aligned again"))
    second = config.build_sources(config.get_alphabet(), 0, aligns_all=True)
    assert [source.weight for source in second] == pytest.approx([0.5, 0.325, 0.175])  # synthetic, marked, real
    for expected, actual in zip(first, second, strict=True):
        assert np.array_equal(actual.lines.columns, expected.lines.columns)


@pytest.fixture(scope="module")
def crnn():
    return CtcRecognizer.load(get_bundled_checkpoint("reader"))


@pytest.mark.parametrize("seed", range(5))
def test_cut_into_words_returns_each_word(crnn, seed):
    text = "hôm nay trời rất đẹp"
    ink_mask = PEN.render_on_canvas(text, PEN.sample_style(seed), np.random.default_rng(0)).ink_mask
    predictions = crnn.predict_images([255 - word.ink_mask for word in cut_into_words(crnn, ink_mask, text)])
    assert list(map(strip_marks, predictions)) == strip_marks(text).split()


def test_cut_into_words_rejects_a_wrong_label(crnn):
    assert (
        cut_into_words(crnn, PEN.render_line("Phường Bình Khê, Quảng Ngãi", 0).ink_mask, "hôm nay trời rất đẹp") == []
    )


def test_font_line_sampler_skips_words_with_missing_glyphs(tmp_path):
    bar = [(50, 0, 450, 500)]
    font = Font(write_font(tmp_path / "font.ttf", {"o": bar, "ỏ": bar, "x": [(50, 0, 150, 500)], " ": []}))
    sampler, rng = FontLineSampler([font], ["ox", "ỏx", "on"], FontLineConfig((3, 3), 768, 1)), np.random.default_rng(0)
    assert {sampler.sample_line(rng).text for _ in range(5)} == {"ox ox ox"}  # ỏ is drawn as o, and n is missing


def test_font_line_sampler_drops_words_instead_of_cropping():
    fonts, rng = list(map(Font, list_font_files([]))), np.random.default_rng(0)
    sampler = FontLineSampler(fonts, ["quickly", "jumping"], FontLineConfig((20, 30), 768, 1))
    for line in (sampler.sample_line(rng) for _ in range(10)):
        assert line.image.shape == (64, 768, 3)
        assert not any(edge.any() for edge in (line.ink_mask[0], line.ink_mask[-1], line.ink_mask[:, -80:]))
        assert len(line.text.split()) < 20
