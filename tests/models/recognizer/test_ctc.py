"""The CTC recognizers, forced alignment and `models.read`."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image

from handwriting.image.normalization import deskew, normalize_line
from handwriting.pen.generator import Pen
from models.checkpoint import get_bundled_checkpoint
from models.read import read
from models.recognizer.alignment import MAX_ALIGNMENT_COST, align_lines
from models.recognizer.ctc import ConvolutionalRecognizer, CrnnRecognizer, CtcRecognizer
from tests.utils import LEGIBLE_PEN

PEN = Pen(LEGIBLE_PEN)


@pytest.fixture(scope="module")
def recognizers():
    return {name: CtcRecognizer.load(get_bundled_checkpoint(name)) for name in ("recognizer", "reader")}


@pytest.mark.parametrize(("name", "expected"), [("recognizer", ConvolutionalRecognizer), ("reader", CrnnRecognizer)])
def test_load_selects_the_class_by_config(recognizers, name, expected):
    assert type(recognizers[name]) is expected
    assert type(copy.deepcopy(recognizers[name])) is expected


@pytest.mark.parametrize("name", ["recognizer", "reader"])
@torch.no_grad()
def test_collate_pairs_each_line_with_its_label(recognizers, name):
    recognizer, texts = recognizers[name], ["Trần Phú 25", "hôm nay trời rất đẹp"]
    ink_masks = [recognizer.preprocess(255 - PEN.render_line(text, 0).ink_mask) for text in texts]
    matching_loss, swapped_loss = (
        recognizer.compute_losses(recognizer.collate(list(zip(ink_masks, labels, strict=True))))["ctc"]
        for labels in (texts, texts[::-1])
    )
    assert matching_loss < 0.5 < 2 < swapped_loss


def test_added_symbol_does_not_change_predictions(recognizers, pen):
    recognizer, image = recognizers["reader"], 255 - pen.render_line("Trần Phú 25", 0).ink_mask
    extended = recognizer.copy_with_config(symbols="^" + recognizer.config.symbols).eval()
    assert extended.predict_images([image]) == recognizer.predict_images([image]) == ["Trần Phú 25"]


@pytest.mark.parametrize("seed", range(3))
def test_align_lines_locates_the_pens_letters(recognizers, seed):
    text = "hôm nay trời rất đẹp"
    rendered = PEN.render_on_canvas(text, PEN.sample_style(seed), np.random.default_rng(0))
    [(centers, _)] = align_lines(recognizers["recognizer"], [rendered.ink_mask], [text])
    is_letter = np.array([character != " " for character in text])
    assert np.abs(centers - rendered.letter_spans.mean(axis=1))[is_letter].mean() < 4


def test_align_lines_gives_a_wrong_label_a_high_cost(recognizers):
    labels = ["Phường Bình Khê, Quảng Ngãi", "hôm nay trời rất đẹp"]
    ink_mask = normalize_line(deskew(PEN.render_line(labels[0], 0).ink_mask)).ink_mask
    correct, wrong = align_lines(recognizers["recognizer"], [ink_mask, ink_mask], labels)
    assert correct.cost < 1 < MAX_ALIGNMENT_COST < wrong.cost


@pytest.mark.parametrize("options", [[], ["--checkpoint", "bundled"]])
def test_read_uses_the_bundled_recognizer(options, tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(CrnnRecognizer, "score")  # the other bundled model
    path = tmp_path / "line.png"
    Image.fromarray(255 - PEN.render_line("hôm nay", 0).ink_mask).save(path)
    read([str(path), *options])
    assert capsys.readouterr().out == f"{path}\thôm nay\n"
