import re
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest

from handwriting.adaptation.appearance import measure_appearance
from handwriting.augment.augmenter import Augmenter
from handwriting.augment.config import AugmentConfig
from handwriting.datasets.labeled_line import LabeledLine
from handwriting.pen.config import PenConfig
from handwriting.pen.generator import Pen
from handwriting.recipe_file import read_recipe_file
from handwriting.utils.errors import UserError
from pipeline.adaptation import adapt_recipe, describe_changes
from pipeline.arguments import parse_arguments
from pipeline.job import build_text_sampler
from pipeline.output import OutputDirectory
from pipeline.preparation import prepare_run
from pipeline.recipe import load_recipe
from tests.pipeline.utils import prepare_from_arguments, write_corpus
from tests.utils import (
    PLUS_GLYPH,
    build_recipe,
    generate_in_process,
    read_run_samples,
    write_font,
    write_labeled_dataset,
)

EUROPEAN_TEXT = "Mały pająk śpi, țară őszi ďábel"


def create_labeled_line(image, text):
    return LabeledLine("scan", "scan", text, "", cv2.imencode(".png", image[..., ::-1])[1].tobytes())


def measure_generated_lines(recipe):
    pen, augmenter = Pen(recipe.pen, recipe.height), Augmenter(recipe.augment, recipe.height)
    texts = map(build_text_sampler(recipe).sample_line, range(60))
    return [
        measure_appearance(augmenter.render_image(pen.render_line(text, seed), seed), text)
        for seed, text in enumerate(texts)
    ]


@pytest.fixture(scope="module")
def real_lines():
    """Dates in slanted, wide writing, green on pink, 96 pixels high."""
    pen = Pen(PenConfig(slant=(0.55, 0.65), letter_width=(1.5, 1.7)), 96)
    config = AugmentConfig(papers=[(250, 205, 215)], inks=[(0, 110, 30)], tinted_paper=1, coloured_ink=1, lighting=0)
    texts = [f"Ngày {day} tháng 7 năm 1888" for day in range(1, 31)]
    return [
        create_labeled_line(Augmenter(config, 96).render_image(pen.render_line(text, seed), seed), text)
        for seed, text in enumerate(texts)
    ]


@pytest.fixture(scope="module")
def adapted_recipe(real_lines):
    return adapt_recipe(build_recipe(), {}, real_lines)[0]


def test_adapt_recipe_matches_appearance_of_real_lines(adapted_recipe):
    before, after = measure_generated_lines(build_recipe()), measure_generated_lines(adapted_recipe)
    assert adapted_recipe.height == 96
    assert np.median([line.slant for line in after]) > np.median([line.slant for line in before]) + 0.25
    assert np.median([line.pitch for line in after]) > 1.08 * np.median([line.pitch for line in before])
    assert np.mean([line.ink_color.argmax() == 1 for line in after]) > 0.7
    assert np.mean([line.paper_color[0] > line.paper_color[1] + 20 for line in after]) > 0.7


def test_adapt_recipe_matches_text_of_real_lines_without_copying_it(adapted_recipe):
    texts = list(map(build_text_sampler(adapted_recipe).sample_line, range(60)))
    assert np.mean([bool(re.search(r"(?i)ngày|\d+\W\d+\W\d{4}", text)) for text in texts]) > 0.7
    assert max(map(len, texts)) <= 28
    assert "1888" not in adapted_recipe.model_dump_json()


def test_adapt_recipe_keeps_user_overrides(real_lines):
    overrides = ["pen.slant=[0, 0.1]", "height=48", "text.max_length=70", "augment.inks=[[0, 0, 99]]"]
    overrides += ["augment.rules=0.9", "text.case.upper=0.9", "text.punctuation.keep={}"]
    adapted, _ = adapt_recipe(
        build_recipe(*overrides), read_recipe_file("vietnamese", overrides).user_overrides, real_lines
    )
    assert (adapted.pen.slant, adapted.height, adapted.text.max_length) == ((0, 0.1), 48, 70)
    assert (adapted.augment.inks, adapted.augment.rules) == (((0, 0, 99),), 0.9)
    assert not adapted.augment.background_templates  # they would override `rules`
    assert (adapted.text.case, adapted.text.punctuation.keep) == (build_recipe(*overrides).text.case, {})
    assert adapted.pen.letter_width != build_recipe().pen.letter_width


def test_adapt_recipe_changes_nothing_when_disabled(real_lines):
    recipe = build_recipe("adapt.appearance=false", "adapt.text=false")
    assert adapt_recipe(recipe, {}, real_lines) == (recipe, [])


@pytest.mark.parametrize("intensities", [(255, 255), (0, 0), (60, 30), (250, 235), (10, 250)])
def test_adapt_recipe_keeps_contrast_for_blank_faint_or_inverted_scans(pen, intensities):
    scan = np.interp(pen.render_line("Trần Phú", 0).ink_mask, (0, 255), intensities).astype(np.uint8)
    lines = [create_labeled_line(np.dstack([scan] * 3), "Trần Phú")]
    adapted, _ = adapt_recipe(build_recipe("adapt.text=false"), {}, lines)
    gray = Augmenter(adapted.augment, 64).render_image(pen.render_line("Trần Phú", 1), 1).mean(axis=2)
    assert np.median(gray) - gray.min() > 40


def test_adapt_recipe_uses_unlabeled_lines_for_appearance_only(real_lines):
    recipe = build_recipe()
    adapted, used_lines = adapt_recipe(recipe, {}, [replace(line, text="") for line in real_lines[:10]])
    assert (adapted.text, adapted.pen.letter_width) == (recipe.text, recipe.pen.letter_width)
    assert adapted.pen.slant[0] > recipe.pen.slant[0]
    assert len(adapted.augment.background_templates) == len(used_lines) == 10


def test_describe_changes_lists_each_changed_key_without_label_words(adapted_recipe):
    changes = dict(line.split(": ", 1) for line in describe_changes(build_recipe(), adapted_recipe))
    assert changes["height"] == "64 -> 96"
    assert changes["augment.background_templates"].startswith("none -> 30 (")
    assert "augment.blur" not in changes
    assert max(map(len, changes.values())) < 200


def test_prepare_run_drops_test_lines_and_their_copies_from_unlabeled(real_directory, tmp_path):
    directory = write_labeled_dataset(tmp_path / "unlabeled", 3, first_seed=100)
    (directory / "labels.tsv").unlink()
    test = write_labeled_dataset(tmp_path / "test", 2, first_seed=200)
    shutil.copy(test / "0.png", directory / "exact.png")
    cv2.imwrite(directory / "recompressed.jpg", cv2.imread(test / "1.png"))
    arguments = [
        "--recipe",
        "vietnamese",
        "--real",
        real_directory,
        "--real-test",
        test,
        "--set",
        "adapt.appearance=false",
    ]
    options = parse_arguments([*map(str, arguments), "adapt.text=false"], "pipeline.run")
    options.unlabeled = directory
    prepared = prepare_run(options)
    assert sorted(line.name for line in prepared.unlabeled_lines) == ["0.png", "1.png", "2.png"]
    expected = {line.digest for line in (*prepared.split.train, *prepared.unlabeled_lines)}
    assert {line.digest for line in prepared.job.style_lines} == expected
    assert expected <= set(prepared.manifest.real_images)


def test_prepare_run_identifies_backgrounds_by_content_not_path(tmp_path):
    manifests = []
    for name, intensity in (("first", 200), ("copy", 200), ("other", 220)):
        cv2.imwrite(path := tmp_path / f"{name}.png", np.full((64, 300), intensity, np.uint8))
        manifests.append(prepare_from_arguments("--generator", "pen", "--set", f"augment.backgrounds={path}").manifest)
    assert manifests[0].run_id == manifests[1].run_id != manifests[2].run_id
    assert str(tmp_path) not in manifests[0].model_dump_json()


def test_recipe_omits_unused_convention_and_background_keys():
    dumped = build_recipe().model_dump()  # the run id is a hash of this
    assert {"punctuation", "tone_on_second_vowel", "address_titles"}.isdisjoint(dumped["text"])
    assert not [key for key in dumped["augment"] if key.startswith("background")]


def test_prepare_run_adapts_only_to_training_split(real_directory, log):
    prepared = prepare_from_arguments("--generator", "pen", "--real", real_directory)
    assert "adapted to 16 real lines" in log.text
    assert set(prepared.manifest.real_images) == {line.digest for line in prepared.split.train}


def test_prepare_run_appends_run_id_if_default_directory_has_other_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ["--generator", "pen", "--text", write_corpus(tmp_path, "ba")]
    first = prepare_from_arguments(*options)
    with OutputDirectory(first.job.output_path).acquire(first.manifest):
        second = prepare_from_arguments(*options, "--seed", 1)
    assert first.job.output_path == tmp_path / "out/vietnamese"
    assert second.job.output_path == tmp_path / f"out/vietnamese-{second.job.run_id[:8]}"


def test_prepare_run_rejects_chinese_without_fonts():
    with pytest.raises(UserError, match=r"no available font supports .* --fonts"):
        prepare_from_arguments("--recipe", "chinese")


def test_run_generates_chinese_with_fonts(tmp_path):
    glyphs = {character: PLUS_GLYPH for character in load_recipe("chinese").text.alphabet if not character.isascii()}
    options = ["--recipe", "chinese", "--count", 20, "--fonts", write_font(tmp_path / "han.ttf", glyphs)]
    text = "".join(sample.text for sample in read_run_samples(generate_in_process(tmp_path / "out", *options)))
    assert sum("一" <= character <= "鿿" for character in text) > 0.6 * len(text)
    assert " " not in text


@pytest.mark.parametrize("word", ["مرحبا", "שלום", "नमन", "สวน"])
def test_prepare_run_rejects_shaped_or_right_to_left_scripts(tmp_path, word):
    for options in (["--text", write_corpus(tmp_path, word)], ["--set", f"text.extra_characters={word}"]):
        with pytest.raises(UserError, match=r"right.to.left"):
            prepare_from_arguments("--recipe", "english", *options)


def test_prepare_run_suggests_extra_characters_for_european_letters(tmp_path):
    corpus = write_corpus(tmp_path, EUROPEAN_TEXT)
    with pytest.raises(UserError, match=r"text\.extra_characters"):
        prepare_from_arguments("--recipe", "english", "--generator", "pen", "--text", corpus)


def test_run_generates_european_letters_without_additional_fonts(tmp_path):
    options = ["--text", write_corpus(tmp_path, EUROPEAN_TEXT), "--set", "text.extra_characters=łąśțăőďá"]
    directory = generate_in_process(tmp_path / "out", "--recipe", "english", "--count", 2, *options)
    assert [sample.text for sample in read_run_samples(directory)] == [EUROPEAN_TEXT] * 2
