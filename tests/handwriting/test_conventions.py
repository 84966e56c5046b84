import re

import numpy as np
import pytest

from handwriting.adaptation.conventions import fit_case, fit_mark_frequencies, fit_mark_spacing, fit_spelling
from handwriting.text.addresses import find_units, rewrite_titles
from handwriting.text.config import PunctuationConfig, TitleConfig
from handwriting.text.conventions import count_tone_placements, insert_marks, move_tones, rewrite_punctuation
from handwriting.text.sampler import TextSampler
from handwriting.unicode import clean_text, strip_marks
from handwriting.utils.errors import UserError
from tests.utils import build_recipe

ADDRESS = "12H Lê Lợi, Xã Hòa Lộc, Huyện Hậu Lộc, Thanh Hoá"
LEVELS = ("ward", "district", "province", "municipality")
CONFIG = build_recipe().text


def sample_lines(config, line_count=150, seed=0):
    return list(map(TextSampler(config, seed, lambda _: True).sample_line, range(line_count)))


def apply_fit(fit, labels, generated):
    config = type(CONFIG).model_validate(CONFIG.model_dump() | fit(labels, generated, CONFIG))
    return sample_lines(config)


@pytest.fixture(scope="module")
def generated():
    return sample_lines(build_recipe("text.case={upper: 0, lower: 0, title: 0}").text, 400, seed=1)


def test_move_tones_changes_only_open_diphthongs():
    first, second = "Hòa THỦY khỏe Thụy quý quả hoàn Huỳnh ngoài hoa", "Hoà THUỶ khoẻ Thuỵ quý quả hoàn Huỳnh ngoài hoa"
    assert move_tones(first, to_second_vowel=True) == second
    assert move_tones(second, to_second_vowel=False) == first
    assert (count_tone_placements(first), count_tone_placements(second)) == ((4, 0), (0, 4))


@pytest.mark.parametrize(
    ("rules", "text", "expected"),
    [
        ({"space_before": {",": 1, ".": 1}}, "a, 1,5 b...", "a , 1,5 b ..."),
        ({"space_after": {",": 0}}, "a, b, c", "a,b,c"),
        ({"space_after": {"“": 1}, "space_before": {"”": 1, ",": 1}}, 'a "b", c', 'a " b " , c'),
        ({"keep": {"(": 0, ",": 0, "-": 0, "'": 0}}, "(a), b-c - d'e", "a b c de"),
        ({"keep": {".": 0}}, "...", "..."),
        ({"replace": {",": "-"}, "space_before": {"-": 1}}, "a, b", "a - b"),
    ],
)
def test_rewrite_punctuation_applies_rules(rules, text, expected):
    assert rewrite_punctuation(text, PunctuationConfig(**rules), np.random.default_rng(0), use_spaces=True) == expected


def test_rewrite_punctuation_keeps_letters_and_returns_clean_text():
    rng, marks = np.random.default_rng(0), list(',.()"-')
    for _ in range(500):
        text = clean_text("".join(rng.choice([*"ab1  ", *marks], 12)))
        rules = {key: {mark: rng.random() for mark in marks} for key in ("keep", "space_before", "space_after")}
        result = rewrite_punctuation(text, PunctuationConfig(**rules), rng, use_spaces=True)
        assert result == clean_text(result)
        assert re.findall(r"\w", result) == re.findall(r"\w", text)


def test_insert_marks_encloses_words_in_paired_marks():
    assert insert_marks("a b,", {"(": 1}, np.random.default_rng(0)) == "(a) b,"


@pytest.mark.parametrize(
    ("text", "titles", "expected"),
    [
        (ADDRESS, {"omitted": 1}, "12H Lê Lợi, Hòa Lộc, Hậu Lộc, Thanh Hoá"),
        (ADDRESS, {"abbreviated": 1}, "12H Lê Lợi, X. Hòa Lộc, H. Hậu Lộc, T. Thanh Hoá"),
        ("p.02 Q6 TP Hồ Chí Minh", {}, "Phường 02 Quận 6 Thành phố Hồ Chí Minh"),
        ("Phường 2, Quận 6, TP. Hồ Chí Minh", {"omitted": 1}, "Phường 2, Quận 6, Hồ Chí Minh"),
        ("Hà Nội, ngày 12-6-1990", {}, "Hà Nội, ngày 12-6-1990"),
    ],
)
def test_rewrite_titles_changes_only_titles_of_units(text, titles, expected):
    assert rewrite_titles(text, dict.fromkeys(LEVELS, TitleConfig(**titles)), 0.5) == expected


def test_fit_spelling_follows_omitted_titles_and_tone_placement(generated):
    lines = apply_fit(fit_spelling, ["Hoà Lộc Hậu Lộc Thanh Hoá"] * 5, generated)
    units = [unit for line in lines for unit in find_units(line) if unit.level != "municipality"]
    assert {unit.form for unit in units if not unit.is_numbered} == {"omitted"}
    first_count, second_count = count_tone_placements(" ".join(lines))
    assert first_count == 0 < second_count


@pytest.mark.parametrize("convert", [str.upper, str.lower])
def test_fit_case_follows_labels(generated, convert):
    lines = apply_fit(fit_case, list(map(convert, generated[:60])), generated)
    assert np.mean([line == convert(line) for line in lines]) > 0.93


def test_fit_case_adds_no_conversion_for_matching_labels(generated):
    assert sum(fit_case(generated, generated, CONFIG)["case"].values()) == 0


def test_fit_mark_frequencies_removes_marks_that_labels_lack(generated):
    labels = [re.sub(r"[^\w ]", "", line) for line in generated[:30]]
    assert (
        np.mean([bool(re.search(r"[^\w ]", line)) for line in apply_fit(fit_mark_frequencies, labels, generated)])
        < 0.03
    )


def test_fit_mark_frequencies_adopts_separator_and_new_marks_of_alphabet(generated):
    labels = [f"{line.replace(',', ' -')} * §" for line in generated[:60]]
    text = "".join(apply_fit(fit_mark_frequencies, labels, generated))
    assert {",", "*", "§", "-"}.intersection(text) == {"*", "-"}


def test_fit_mark_spacing_follows_tokenized_labels(generated):
    labels = [re.sub(r"(?<!\d)([,.])", r" \1", strip_marks(line)) for line in generated[:30]]
    text = "\n".join(apply_fit(fit_mark_spacing, labels, generated))
    assert text.count(" ,") > 3 * len(re.findall(r"\S,", text))


def test_text_sampler_never_rewrites_user_files(tmp_path):
    (path := tmp_path / "text.txt").write_text(ADDRESS, encoding="utf-8")
    rules = ['text.punctuation.keep={",": 0}', "text.tone_on_second_vowel=1", "text.address_titles.ward.omitted=1"]
    assert sample_lines(build_recipe(f"text.files=['{path}']", *rules).text, 2) == [ADDRESS] * 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("text.punctuation.keep={word: 0}", "one punctuation mark"),
        ('text.punctuation.insert={"§": 0.1}', "alphabet lacks"),
        ("text.address_titles.ward={omitted: 0.7, abbreviated: 0.7}", "at most 1"),
    ],
)
def test_text_config_rejects_invalid_conventions(override, message):
    with pytest.raises(UserError, match=message):
        build_recipe(override)
