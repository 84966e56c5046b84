import tracemalloc
import unicodedata
from collections import Counter

import nltk.data
import pytest

from handwriting.adaptation.text import fit_text_config
from handwriting.text.sampler import TextSampler
from handwriting.text.vocabulary import compute_rarity_weights
from handwriting.unicode import clean_text
from handwriting.utils.errors import UserError
from handwriting.utils.rng import permute_index
from tests.utils import ACCENTED_LETTERS, SENTENCES, build_recipe

LONG_TEMPLATE_OVERRIDES = (
    "text.sources=[{kind: template, template: 'Tỉnh {name} hết'}]",
    "text.fields.name=[Huế, Bến Tre, Bà Rịa Vũng Tàu]",
    "text.case={upper: 0, lower: 0, title: 0}",
    "text.max_length=16",
)


def build_sampler(*overrides, seed=0):
    return TextSampler(build_recipe(*overrides).text, seed, lambda _: True)


def build_file_sampler(directory, content, *overrides):
    path = directory / "corpus.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return build_sampler(f"text.files=['{path}']", *overrides)


def sample_lines(sampler, line_count):
    return [sampler.sample_line(index) for index in range(line_count)]


@pytest.fixture(scope="module")
def default_characters():
    return set("".join(sample_lines(build_sampler(), 10_000)))


def test_sampler_covers_all_vietnamese_accented_letters(default_characters):
    assert len(ACCENTED_LETTERS & default_characters) == 134


def test_sampler_stays_within_alphabet(default_characters):
    assert default_characters <= build_recipe().text.characters


@pytest.mark.parametrize("max_length", [1, 7, 25])
def test_sampler_applies_max_length_after_case_mapping(max_length):
    source = "text.sources=[{kind: template, template: 'straße {address}'}]"  # ß becomes SS
    sampler = build_sampler(f"text.max_length={max_length}", source, "text.extra_characters=ß", "text.case.upper=0.5")
    assert all(0 < len(line) <= max_length and line == clean_text(line) for line in sample_lines(sampler, 1000))


def test_sampler_is_independent_of_call_order():
    sampler = build_sampler()
    assert [sampler.sample_line(index) for index in (2, 1, 0)] == sample_lines(build_sampler(), 3)[::-1]


def test_sampler_depends_on_seed():
    assert sample_lines(build_sampler(seed=1), 3) != sample_lines(build_sampler(), 3)


def test_sampler_returns_each_corpus_line_unchanged_once_per_epoch(tmp_path):
    sampler = build_file_sampler(tmp_path, "\n".join(SENTENCES), "text.case={upper: 1, lower: 0, title: 0}")
    lines = sample_lines(sampler, 10)
    assert Counter(lines[:5]) == Counter(lines[5:]) == Counter(SENTENCES)


def test_sampler_ignores_bom_nfd_and_blank_lines(tmp_path):
    expected_digest = build_file_sampler(tmp_path, "\n".join(SENTENCES)).digest
    sampler = build_file_sampler(tmp_path, "\ufeff" + unicodedata.normalize("NFD", " \r\n\r\n".join(SENTENCES)))
    assert sampler.digest == expected_digest
    assert sampler.stats.dropped == {"empty": 4}


def test_sampler_wraps_long_lines_without_losing_words(tmp_path):
    words = [f"từ{index}" for index in range(60)]
    sampler = build_file_sampler(tmp_path, " ".join(words))
    assert sampler.stats.wrapped == 1
    assert sorted(" ".join(sample_lines(sampler, sampler.stats.kept)).split()) == sorted(words)


def test_sampler_drops_and_reports_lines_outside_alphabet(tmp_path):
    sampler = build_file_sampler(tmp_path, "\n".join([*SENTENCES * 8, "30°C – “nóng”", "giá 5€"]))
    assert sampler.stats.dropped == {"unwritable": 1}
    assert sampler.stats.unwritable_examples == ["giá 5€"]
    assert set(sample_lines(sampler, 41)) == {*SENTENCES, "30°C – “nóng”"}


def test_sampler_replaces_and_counts_lookalikes(tmp_path):
    sampler = build_file_sampler(tmp_path, "\u00d0à Lạt")
    assert (sampler.sample_line(0), sampler.stats.lookalikes) == ("\u0110à Lạt", {"\u00d0": 1})


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("\n \n", "contains no text"),
        pytest.param("a " * 60_000, "line 1: .*100,000", id="line too long"),
        ("Привет мир", "р"),
        ("Việt".encode("utf-16"), "UTF-8"),
        ("ab".encode("utf-16-le"), "UTF-8"),
        ("An\nNguy?n V?n An\n", "line 2: has an encoding error"),
        ("An\nTráº§n PhÃº\n", "line 2: has an encoding error"),
    ],
)
def test_sampler_rejects_invalid_corpus(tmp_path, content, expected_message):
    with pytest.raises(UserError, match=f"corpus.txt.*{expected_message}"):
        build_file_sampler(tmp_path, content)


def test_sampler_splits_prose_into_sentences(tmp_path):
    (tmp_path / "prose.txt").write_text("Trời mưa to. Tôi ở\nnhà!\n\nHết", encoding="utf-8")
    sampler = build_sampler(f"text.sources=[{{kind: prose, files: ['{tmp_path}/prose.txt']}}]")
    assert {line.lower() for line in sample_lines(sampler, 50)} == {"trời mưa to.", "tôi ở nhà!", "hết"}


def test_sampler_reports_missing_nltk_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    assert build_sampler().stats.absent_corpora == ["udhr2"]


def test_sampler_uses_installed_nltk_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    digest_without_corpus = build_sampler().digest
    (tmp_path / "corpora/udhr2").mkdir(parents=True)
    (tmp_path / "corpora/udhr2/vie.txt").write_text("Một câu từ kho.", encoding="utf-8")
    sampler = build_sampler()
    assert "Một câu từ kho." in sample_lines(sampler, 500)
    assert sampler.digest != digest_without_corpus


@pytest.mark.parametrize(
    ("field", "expected_message"),
    [("{adress}", "adress"), ("{name}", "circular reference"), ("{faker.__class__}", "__class__")],
)
def test_sampler_rejects_invalid_template_field(field, expected_message):
    with pytest.raises(UserError, match=expected_message):
        build_sampler(f"text.fields.given=['{field}']")


def test_sampler_uses_turkish_case_mapping():
    source = "text.sources=[{kind: template, template: 'izmir Iğdır İstanbul'}]"
    case = "text.case={upper: 0.3, lower: 0.3, title: 0.4}"
    sampler = build_sampler("text.language=tr", "text.extra_characters=ğıĞİ", source, case)
    assert set(sample_lines(sampler, 40)) == {"İZMİR IĞDIR İSTANBUL", "izmir ığdır istanbul", "İzmir Iğdır İstanbul"}


def test_sampler_resamples_template_that_exceeds_max_length():
    assert set(sample_lines(build_sampler(*LONG_TEMPLATE_OVERRIDES), 60)) == {"Tỉnh Huế hết", "Tỉnh Bến Tre hết"}


def test_fit_text_config_keeps_max_length_above_template_length():
    config, sampler = build_recipe(*LONG_TEMPLATE_OVERRIDES).text, build_sampler(*LONG_TEMPLATE_OVERRIDES)
    assert fit_text_config(["An"], config, sampler)["max_length"] >= len("Tỉnh Bến Tre hết")


def test_corpus_uses_less_memory_than_file_size(tmp_path, monkeypatch):
    monkeypatch.setattr("handwriting.text.corpus._INSERT_BATCH_SIZE", 500)
    path = tmp_path / "large.txt"
    path.write_text("".join(f"{SENTENCES[0] * 3} {index}\n" for index in range(30_000)), encoding="utf-8")
    config = build_recipe(f"text.files=['{path}']").text
    build_file_sampler(tmp_path, SENTENCES[0])  # triggers the lazy imports before memory is traced
    tracemalloc.start()
    lines = sample_lines(TextSampler(config, 0, lambda _: True), 200)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert max(int(line.split()[-1]) for line in lines) > 28_000
    assert peak_bytes < path.stat().st_size


def test_corpus_rebuilds_index_when_file_changes(tmp_path):
    assert build_file_sampler(tmp_path, "một").sample_line(0) == "một"
    assert build_file_sampler(tmp_path, "hai").sample_line(0) == "hai"


def test_corpus_rebuilds_index_when_supported_characters_change(tmp_path):
    (tmp_path / "corpus.txt").write_text("hai\n" * 40 + "ba")
    config = build_recipe(f"text.files=['{tmp_path}/corpus.txt']").text
    for unsupported, expected_count in (("", 41), ("b", 40), ("", 41)):
        assert TextSampler(config, 0, unsupported.__ne__).stats.kept == expected_count


def test_compute_rarity_weights_favors_rare_letters():
    assert compute_rarity_weights(["an", "na", "ana", "nan", "aỵ"]).argmax() == 4


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_shuffled_position_gives_permutation_for_each_epoch(count):
    first, second = ([permute_index(index, count, 0, epoch) for index in range(count)] for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(count))
    assert count < 16 or sorted(first) != first != second
