import hashlib
import json

import pytest
from PIL import Image

from handwriting.datasets.split_names import parse_split_name
from handwriting.datasets.splits import check_no_overlap, load_split, split_lines
from handwriting.utils.errors import UserError
from tests.handwriting.synthetic_data import load_labels, make_line, write_dataset, write_files

IMAGES = dict.fromkeys(("0.png", "1.png", "2.png"))


def get_digests(lines):
    return {line.digest for line in lines}


@pytest.fixture(scope="module")
def lines():
    return [make_line(seed) for seed in range(600)]


@pytest.mark.parametrize(
    ("train", "test"),
    [("trainval", "test"), ("train", "holdout"), ("", "Test"), ("batch A", "held-out"), ("TrainSet", "test1")],
)
def test_load_labeled_lines_separates_rows_by_split_column(tmp_path, train, test):
    table = f"file,text,split\n0.png,a,{train}\n1.png,b,{test}\n2.png,c,{train}\n"
    write_files(tmp_path, IMAGES | {"labels.csv": table})
    assert (load_labels(tmp_path), load_labels(tmp_path, "test")) == (["a", "c"], ["b"])


def test_load_labeled_lines_skips_unknown_split_if_train_exists(tmp_path, caplog):
    write_files(tmp_path, IMAGES | {"labels.csv": "file,text,split\n0.png,a,train\n1.png,b,kiểm tra\n"})
    assert load_labels(tmp_path) == ["a"]
    assert "not the 'kiểm tra' rows" in caplog.text


def test_load_labeled_lines_rejects_missing_train_split(tmp_path):
    write_files(tmp_path, IMAGES | {"labels.csv": "file,text,split\n0.png,a,test\n"})
    with pytest.raises(UserError, match="has no train split"):
        load_labels(tmp_path)


@pytest.mark.parametrize(
    "labels",
    [
        {"images/0.gt.txt": "a", "test/0.gt.txt": "b"},
        {"labels.tsv": "images/0.png\ta\ntest/0.png\tb\n"},
        {"labels.tsv": "images/0.png\ta\n", "test/labels.tsv": "0.png\tb\n"},
        {"all.tsv": "images/0.png\ta\ntest/0.png\tb\n", "test.tsv": "test/0.png\tb\n"},
        {"labels.tsv": "D:\\dev\\images\\0.png\ta\nD:\\dev\\test\\0.png\tb\n"},
    ],
)
def test_load_labeled_lines_separates_test_directory_from_other_data(tmp_path, labels):
    write_files(tmp_path, {"images/0.png": None, "test/0.png": None} | labels)
    assert (load_labels(tmp_path), load_labels(tmp_path, "test")) == (["a"], ["b"])


@pytest.mark.parametrize(
    "labels",
    [
        {"a/0.gt.txt": "a", "b/0.gt.txt": "b", "train.txt": "a/0.png\n", "test.txt": "/old/b/0.png\n"},
        {"a/0.gt.txt": "a", "b/0.gt.txt": "b", "test.csv": "b/0.png,b\n"},
        {"labels.tsv": "a/0.png\ta\nb/0.png\tb\n", "val.txt": "b/0\n"},
        {"a/labels.tsv": "0.png\ta\n", "test.csv": "b/0.png,b\n"},
        {"labels.tsv": "a/0.png\ta\ttrain\nb/0.png\tb\ttest\n"},
    ],
)
def test_load_labeled_lines_follows_split_lists_and_unnamed_split_columns(tmp_path, labels):
    write_files(tmp_path, {"a/0.png": None, "b/0.png": None} | labels)
    assert (load_labels(tmp_path), load_labels(tmp_path, "test")) == (["a"], ["b"])


def test_load_labeled_lines_ignores_split_names_in_few_file_names(tmp_path):
    words = ["door", "mill", "river", "test", "train"]
    write_files(tmp_path, {f"{word}.png": None for word in words} | {f"{word}.gt.txt": word for word in words})
    assert load_labels(tmp_path) == words


@pytest.mark.parametrize("name", ["Testaments", "latest", "train_test_split", "valley"])
def test_parse_split_name_returns_empty_for_unrelated_or_ambiguous_name(name):
    assert parse_split_name(name) == ""


@pytest.mark.parametrize("writers", [("an", "binh"), ("binh", "an")])
def test_split_lines_splits_by_image_when_one_writer_dominates(writers):
    split = split_lines([make_line(seed, writers[seed == 0]) for seed in range(20)])
    assert 3 <= len(split.test) <= 5
    assert "split by image because no set of writers" in split.method


def test_split_lines_moves_no_image_when_lines_are_added(lines):
    for start in range(0, 480, 24):
        before, after = (split_lines(lines[start : start + count]) for count in (100, 120))
        assert get_digests(before.train) <= get_digests(after.train)
        assert get_digests(before.test) <= get_digests(after.test)


def test_split_lines_holds_out_about_one_fifth(lines):
    assert len(split_lines(lines).test) == pytest.approx(120, abs=30)


def test_split_lines_moves_no_writer_when_lines_are_added():
    lines = [make_line(seed, f"writer{seed // 3}") for seed in range(150)] + [make_line(150)]
    test_digests = get_digests(split_lines(lines).test)
    for count in range(100, 151, 10):
        split = split_lines(lines[:count])
        assert split.method == "split by writer"
        assert get_digests(split.test) == test_digests & get_digests(lines[:count])


def test_split_lines_excludes_seen_digests_from_test_split(lines):
    for start in range(0, 500, 100):
        subset = lines[start : start + 100]
        # The rule of 0.2.0: the lowest fifth by rank.
        ranked = sorted(get_digests(subset), key=lambda key: hashlib.sha256(b"inkmill split 1" + key.encode()).digest())
        test = split_lines(subset, seen_digests=ranked[20:]).test
        assert len(test) >= 10
        assert get_digests(test) <= set(ranked[:20])


def test_check_no_overlap_rejects_split_of_only_seen_lines(lines):
    with pytest.raises(UserError, match="also occurs in the shards"):
        check_no_overlap(split_lines(lines, get_digests(lines)).test, get_digests(lines), "the shards")


def test_load_split_separates_writers(tmp_path):
    split = load_split(write_dataset(tmp_path, ["label"] * 20), None)
    assert (len(split.train), len(split.test)) == (16, 4)
    assert {line.writer for line in split.train}.isdisjoint(line.writer for line in split.test)


def test_load_split_ignores_row_order(tmp_path):
    expected = get_digests(load_split(write_dataset(tmp_path, ["label"] * 20), None).test)
    header, *rows = (tmp_path / "labels.tsv").read_text().splitlines()
    (tmp_path / "labels.tsv").write_text("\n".join([header, *rows[::-1]]))
    assert get_digests(load_split(tmp_path, None).test) == expected


def test_split_lines_reports_possible_overlap_without_writers(lines):
    assert split_lines(lines[:10]).method == "split by image, so writers may overlap"


def test_load_split_rejects_converted_copy_of_training_image(tmp_path):
    train, test = write_dataset(tmp_path / "a", "abc"), write_dataset(tmp_path / "b", "def", first_seed=100)
    Image.open(train / "2.png").convert("RGB").save(test / "1.png", format="BMP")
    with pytest.raises(UserError, match=r"1\.png.*also occurs in the training data"):
        load_split(train, test)


def write_with_copies(root, copy_directory):
    write_files(
        root,
        {f"{index}.jpg": None for index in range(30)} | {f"{index}.gt.txt": f"line {index}" for index in range(30)},
    )
    for index in range(30):
        write_files(copy_directory, {f"{index} (1).gt.txt": f"Line {index}."})
        image = Image.open(root / f"{index}.jpg")
        (image.resize((240, 60)) if index % 2 else image).save(copy_directory / f"{index} (1).jpg", quality=40)


def test_load_split_keeps_near_duplicates_on_one_side(tmp_path):
    write_with_copies(tmp_path, tmp_path)
    split = load_split(tmp_path, None)
    train, test = ({line.text.split()[1].strip(".") for line in side} for side in (split.train, split.test))
    assert train.isdisjoint(test)
    assert 10 <= len(split.test) <= 15


def test_load_split_drops_training_copies_of_given_test_lines(tmp_path, caplog):
    write_with_copies(tmp_path / "a", tmp_path / "b")
    write_files(tmp_path / "b", {"new.png": None, "new.gt.txt": "new"}, first_seed=900)
    assert [line.text for line in load_split(tmp_path / "b", tmp_path / "a").train] == ["new"]
    assert caplog.text.count("near-duplicate of the test image") == 30


RUN = {"manifest.json": json.dumps({"run_id": "1"}), "train-000000.tar": "never opened", "index.parquet": "PAR1"}
EXPORT = {"README.md": "From inkmill run 1.", "charset.txt": "x\n", "9.png": None, "9.gt.txt": "synthetic"}
LIFT = {"lift.json": json.dumps({"format_version": 1, "test_names": ["0.png"]})}
TRAINING = {"curves.csv": "step,minutes\n1,1\n", "curves.png": None, "samples.png": None}


@pytest.mark.parametrize(
    ("directory", "output"),
    [("", RUN), ("out/", RUN), ("train/", EXPORT), ("a/b/", EXPORT), ("", LIFT), ("model/", TRAINING)],
)
def test_load_labeled_lines_skips_generated_files_inside_dataset(tmp_path, caplog, directory, output):
    write_files(tmp_path, {"0.png": None, "0.gt.txt": "real"} | {directory + name: output[name] for name in output})
    assert load_labels(tmp_path) == ["real"]
    assert all(record.levelname == "INFO" for record in caplog.records)


def test_load_labeled_lines_reads_export_passed_directly(tmp_path):
    assert load_labels(write_files(tmp_path, EXPORT)) == ["synthetic"]


def test_load_labeled_lines_rejects_directory_with_only_generated_files(tmp_path):
    write_files(tmp_path / "export", EXPORT)
    with pytest.raises(UserError, match="only inkmill's own output"):
        load_labels(tmp_path)
