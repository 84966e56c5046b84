"""`Scribe` and the `models.write` command."""

from functools import cache

import numpy as np
import pytest
from PIL import Image

from handwriting.augment.augmenter import Augmenter
from handwriting.augment.config import AugmentConfig
from handwriting.image.normalization import extract_line_ink
from handwriting.pen.config import PenConfig
from handwriting.pen.generator import Pen
from handwriting.utils.cli import run_command
from handwriting.utils.errors import UserError
from models.checkpoint import get_bundled_checkpoint
from models.recognizer.ctc import CtcRecognizer
from models.scribe import Scribe
from models.style_estimator.model import StyleEstimator
from models.write import write
from ocr_eval.metrics import count_errors

REFERENCE_TEXT = "hôm nay trời đẹp nên chúng tôi đi bộ quanh hồ"


@cache
def render_style_image(**parameters):
    """Return a pen line with the given style `parameters`, in colored ink on tinted, ruled paper."""
    line = Pen(PenConfig(**{name: (value, value) for name, value in parameters.items()})).render_line(REFERENCE_TEXT, 3)
    config = AugmentConfig(tinted_paper=1, rules=1, lighting=1, coloured_ink=1, neighbours=0)
    return Image.fromarray(Augmenter(config, 96).render_image(line, seed=2))


@pytest.fixture(scope="module")
def recognizer():
    return CtcRecognizer.load(get_bundled_checkpoint("reader"))


@pytest.fixture(scope="module", params=["emuru", "constant"])
def scribe(request):
    return Scribe(request.param)


@pytest.mark.parametrize(
    "text",
    ["Số 25 đường Nguyễn Trãi", "The quick brown fox, 1984", "Où est la leçon de Noël", "Größe der Straßenbäume"],
)
def test_write_is_legible_in_four_languages(scribe, recognizer, text):
    predictions = recognizer.predict_images(
        [np.asarray(scribe.write(text, render_style_image(), seed=seed)) for seed in range(3)]
    )
    assert np.median([count_errors(text, prediction).character_edits for prediction in predictions]) <= 2


@pytest.mark.parametrize(
    ("parameter", "low", "high"),
    [("slant", -0.15, 0.45), ("letter_width", 0.8, 1.5), ("word_gap", 0.9, 2.6), ("ascender", 1.7, 2.9)],
)
def test_write_follows_style_parameters_of_reference(scribe, parameter, low, high):
    estimator = StyleEstimator.load(get_bundled_checkpoint("gauge"))
    lines = (
        scribe.write("những người bạn thân của tôi đang học lớp ba", render_style_image(**{parameter: value}), seed=0)
        for value in (low, high)
    )
    first, second = (estimator.estimate(extract_line_ink(np.asarray(line)))[parameter] for line in lines)
    assert second - first > 0.4 * (high - low)


def test_write_finishes_short_word_that_often_fails(scribe, recognizer):
    [prediction] = recognizer.predict_images([np.asarray(scribe.write("Thanh Oai", render_style_image(), seed=0))])
    assert count_errors("Thanh Oai", prediction).character_edits <= 1


def test_write_is_reproducible_only_with_seed(scribe):
    first, repeated, *unseeded = (
        scribe.write("hôm nay", render_style_image(), seed=seed).tobytes() for seed in (1, 1, None, None)
    )
    assert first == repeated
    assert len({first, *unseeded}) == 3


def test_write_wraps_long_text(scribe):
    single, wrapped = (
        scribe.write("một hai ba bốn " * count, render_style_image(), seed=0, line_length=30) for count in (2, 6)
    )
    assert wrapped.height - 12 == pytest.approx(3 * (single.height - 12), rel=0.15)


def test_write_accepts_path_image_or_array(scribe, tmp_path):
    image = render_style_image()
    image.save(tmp_path / "style.png")
    styles = image, tmp_path / "style.png", str(tmp_path / "style.png"), np.asarray(image)
    assert len({scribe.write("ba", style, seed=0).tobytes() for style in styles}) == 1


@pytest.mark.parametrize(
    "convert", [lambda gray: gray, lambda gray: gray[..., None], lambda gray: gray / 255], ids=["2d", "3d", "float"]
)
def test_write_accepts_grayscale_array(scribe, recognizer, convert):
    image = scribe.write("hôm nay", convert(np.asarray(render_style_image().convert("L"))), seed=0)
    [prediction] = recognizer.predict_images([np.asarray(image)])
    assert count_errors("hôm nay", prediction).character_edits <= 1


@pytest.mark.parametrize("array", [np.zeros(9), np.zeros((0, 9)), np.zeros((3, 9, 9), np.uint8), np.zeros((9, 9, 3))])
def test_write_rejects_array_that_is_not_an_image(scribe, array):
    with pytest.raises(UserError, match="style: array of shape"):
        scribe.write("ba", array)


def test_write_command_replaces_only_the_box_on_a_page(recognizer, tmp_path):
    page = np.full((300, 900, 3), (240, 230, 200), np.uint8)
    page[130:133, 700:780] = page[20:23, 100:200] = 30  # old strokes, inside the box and outside it
    Image.fromarray(page).save(tmp_path / "page.png")
    render_style_image().save(tmp_path / "style.jpg")
    files = f"--style {tmp_path}/style.jpg --page {tmp_path}/page.png --out {tmp_path}/new/out.png"
    write([*files.split(), "--text", "Trần Phú", "--box", "50", "100", "850", "170", "--erase", "--seed", "0"])
    result = np.asarray(Image.open(tmp_path / "new/out.png"))
    changed = (result != page).any(axis=2)
    assert changed.sum() == changed[100:170, 50:850].sum()
    assert result[131, 740].min() > 180
    [prediction] = recognizer.predict_images([result[100:170, 50:850]])
    assert prediction == "Trần Phú"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--style missing.png", "missing.png: unreadable image"),
        ("--style blank.png", "shows no writing"),
        ("--text Москва", "cannot write М"),
        ("--text \u200b", "the text is empty"),
        ("--out style.png", "would be overwritten"),
        ("--out blank.png", "already exists"),
        ("--steps 3", "only constant has steps"),
        ("--out out.txt", "not an image file name"),
        ("--box 0 0 9 9", "require a page"),
        ("--page blank.png --box 0 0 999 9", "not inside the 200x60 page"),
        ("--page blank.png --box 0 0 9 9", "too small to read"),
    ],
)
def test_write_command_reports_invalid_input_in_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    render_style_image().save("style.png")
    Image.new("L", (200, 60), 230).save("blank.png")
    assert run_command(write, f"--style style.png --text ba --out out.png {arguments}".split(" ")) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out.png").exists()


def test_write_requires_style_text_for_original_emuru(original_emuru):
    with pytest.raises(UserError, match="--style-text"):
        Scribe(checkpoint=original_emuru).write("one", render_style_image())
