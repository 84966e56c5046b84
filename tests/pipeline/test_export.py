"""Check exports against the conditions under which trainers drop data. `benchmarks.trainers` runs the real trainers."""

import hashlib
import io
import json
import logging
import math
from collections import Counter, defaultdict
from functools import cache

import lmdb
import numpy as np
import pytest
import yaml
from PIL import Image

from handwriting.datasets.loading import load_labeled_lines
from handwriting.datasets.splits import load_split
from handwriting.utils.errors import UserError
from models.checkpoint import get_bundled_checkpoint
from models.recognizer.ctc import CtcRecognizer
from ocr_eval.metrics import compute_cer
from pipeline.export import export
from pipeline.exporters.examples import count_ctc_frames
from pipeline.exporters.word_boxes import find_word_boxes
from pipeline.exporters.writers import WRITERS, PaddleOcrWriter
from tests.utils import generate_in_process, read_run_samples, write_labeled_dataset

LINE_COUNT = 70  # fills two of VietOCR's batches
LONG_LINE = "Số 25 đường Trần Phú, xã Vĩnh Hảo, huyện Tuy Phong, Bình Thuận"
VIETOCR_VOCABULARY_SHA256 = "3eb873363bf52a39067ad7b737291ec725f64265fea38d2bd82a5310f668fe11"  # its config/base.yml
PADDLE_CONFIG = """
Global: {character_dict_path: dicts/pretrained.txt, max_text_length: &length 25, epoch_num: 7}
Architecture: {Backbone: {name: BACKBONE}, Head: {head_list: [{NRTRHead: {max_text_length: *length}}]}}
Train: {dataset: {transforms: [{RecConAug: {image_shape: [48, 320, 3]}}]}, sampler: {scales: [[320, 48]]}}
Eval: {dataset: {transforms: [{RecResizeImg: {image_shape: [3, 48, 320]}}]}}
"""
PADDLE_DICTIONARY = "".join(f"{character}\n" for character in sorted(set(LONG_LINE + "z") - {" "}, reverse=True))
POOLING_BACKBONE = "PPLCNetV3"
VARIABLE_WIDTH_BACKBONE = "MobileNetV1Enhance"


@pytest.fixture(scope="module")
def pen_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    words = LONG_LINE.split()
    texts = [" ".join(words[start:end]) for start in range(5) for end in range(start + 1, len(words) + 1)]
    (directory / "text.txt").write_text("\n".join(texts), encoding="utf-8")
    return generate_in_process(directory / "out", "--count", LINE_COUNT, "--text", directory / "text.txt")


@pytest.fixture(scope="module")
def run_labels(pen_run):
    return [sample.text for sample in read_run_samples(pen_run)]


@pytest.fixture(scope="module")
def real_options(tmp_path_factory):
    training_directory = write_labeled_dataset(tmp_path_factory.mktemp("train"), 3, writers=0, texts=[LONG_LINE])
    test_directory = write_labeled_dataset(tmp_path_factory.mktemp("test"), 2, 50, writers=0, texts=[LONG_LINE])
    return ["--real", training_directory, "--real-test", test_directory]


@pytest.fixture(scope="module")
def get_export(pen_run, tmp_path_factory):
    """Return a function that exports `pen_run`. Tests share the results, so they must not modify them."""

    @cache
    def create_export(format_name, *options, name="export"):
        return run_export(pen_run, format_name, tmp_path_factory.mktemp(format_name) / name, *options)

    return create_export


@pytest.fixture(scope="module")
def paddle_configs(tmp_path_factory):
    """Return the path of a PaddleOCR config for each backbone name, laid out as in PaddleOCR's repository."""
    root = tmp_path_factory.mktemp("PaddleOCR")
    (root / "configs").mkdir()
    (root / "dicts").mkdir()
    (root / "dicts/pretrained.txt").write_text(PADDLE_DICTIONARY, encoding="utf-8")
    paths = {name: root / f"configs/{name}.yml" for name in (POOLING_BACKBONE, "PPHGNetV2_B4", VARIABLE_WIDTH_BACKBONE)}
    for backbone, path in paths.items():
        path.write_text(PADDLE_CONFIG.replace("BACKBONE", backbone))
    return paths


@pytest.fixture(scope="module")
def cropped_words(default_run, tmp_path_factory):
    """Return the word crops of a run with all three generators."""
    return load_labeled_lines(run_export(default_run[0], "doctr", tmp_path_factory.mktemp("words")))


@pytest.fixture
def load_hugging_face_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return lambda directory: datasets.load_dataset(str(directory), cache_dir=str(tmp_path / "cache"))


def run_export(run_directory, format_name, output_directory, *options):
    export(list(map(str, [run_directory, "--format", format_name, "--out", output_directory, *options])))
    return output_directory


def read_lines(path):
    return path.read_bytes().decode().removesuffix("\n").split("\n")


def read_rows(path, separator="\t"):
    return [line.split(separator, 1) for line in read_lines(path)]


def read_yaml(path):
    return yaml.safe_load(path.read_text(encoding="utf-8"))


def read_lmdb(directory):
    with lmdb.open(str(directory), readonly=True, lock=False) as database, database.begin() as transaction:
        return {key.decode(): value for key, value in transaction.cursor()}


def test_count_ctc_frames_adds_blank_between_equal_characters():
    assert [count_ctc_frames(text) for text in ("a", "1999", "abab")] == [1, 6, 4]


@pytest.mark.parametrize("format_name", sorted(WRITERS.keys() - {"doctr", "paddleocr"}))
def test_export_loads_as_dataset_with_run_labels(get_export, run_labels, format_name):
    assert [line.text for line in load_labeled_lines(get_export(format_name))] == run_labels


def test_export_rejects_non_empty_directory(pen_run, tmp_path):
    (tmp_path / "labels.txt").write_text("user data")
    with pytest.raises(UserError, match=r"already contains labels\.txt"):
        run_export(pen_run, "paddleocr", tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"labels.txt": "user data"}


def test_export_leaves_no_files_after_failure(pen_run, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(PaddleOcrWriter, "_write_trainer_files", raise_disk_full)
    with pytest.raises(UserError, match="No space left"):
        run_export(pen_run, "paddleocr", tmp_path)
    assert {path.name for path in tmp_path.iterdir()} <= {".lock"}


def test_export_rejects_real_lines_inside_run_directory(pen_run, real_options):
    with pytest.raises(UserError, match="would be shared with the shards"):
        run_export(pen_run, "lmdb", pen_run / "export", *real_options)
    assert not (pen_run / "export").exists()


def test_export_uses_held_out_real_lines_only_for_validation(get_export, real_directory):
    directory, split = get_export("vietocr", "--real", real_directory), load_split(real_directory, None)
    real_labels = {name: label for name, label in read_rows(directory / "train/labels.txt") if "real" in name}
    assert list(real_labels.values()) == [line.text for line in split.train]
    assert [line.text for line in load_labeled_lines(directory / "val")] == [line.text for line in split.test]


@pytest.mark.parametrize(("format_name", "frames_per_height"), [("pylaia", 8), ("gt-txt", 15)])
def test_export_stretches_line_with_too_few_ctc_frames(get_export, tmp_path, format_name, frames_per_height):
    write_labeled_dataset(tmp_path, 1, writers=0, texts=[LONG_LINE])
    Image.open(tmp_path / "0.png").resize((240, 64)).save(tmp_path / "0.png")
    [path] = (get_export(format_name, "--real-test", tmp_path) / "val").rglob("real*.*g")
    width, height = Image.open(path).size
    assert width * frames_per_height // height >= count_ctc_frames(LONG_LINE)


def test_hugging_face_loads_shards_with_labels_and_word_boxes(load_hugging_face_dataset, pen_run, run_labels):
    dataset = load_hugging_face_dataset(pen_run)
    assert list(dataset) == ["train"]
    assert list(dataset["train"]["txt"]) == run_labels
    assert [" ".join(word["text"] for word in row["words"]) for row in dataset["train"]["json"]] == run_labels
    assert dataset["train"][-1]["jpg"].height == 64


def test_hugging_face_loads_parquet_export(load_hugging_face_dataset, get_export, pen_run, run_labels):
    dataset, last_sample = load_hugging_face_dataset(get_export("parquet")), read_run_samples(pen_run)[-1]
    assert list(dataset) == ["train"]
    assert list(dataset["train"]["text"]) == run_labels
    assert dataset["train"][-1]["image"].size == (last_sample.width, last_sample.height)


@pytest.mark.parametrize(("format_name", "database", "first_index"), [("lmdb", "", 1), ("vietocr", "train_inkmill", 0)])
def test_lmdb_indices_start_where_trainer_expects(get_export, run_labels, format_name, database, first_index):
    records = read_lmdb(get_export(format_name) / database)
    indices = range(first_index, first_index + int(records["num-samples"]))
    assert [records[f"label-{index:09d}"].decode() for index in indices] == run_labels


def test_parseq_config_supports_one_device_and_small_dataset(get_export, real_options):
    config = read_yaml(get_export("lmdb", *real_options, name="dữ liệu (1)") / "experiment/inkmill.yaml")
    assert config["trainer"] == {"accelerator": "auto", "devices": 1, "val_check_interval": 1.0}
    assert set(LONG_LINE) <= set(config["model"]["charset_train"])


def test_parseq_command_supports_path_with_special_characters(get_export, real_options):
    directory = get_export("lmdb", *real_options, name="dữ liệu (1)")
    assert read_yaml(directory / "experiment/inkmill.yaml")["data"]["root_dir"] == str(directory)
    assert f"python train.py --config-dir '{directory}' +experiment=inkmill" in read_lines(directory / "README.md")


def test_pylaia_tokens_spell_labels_with_known_symbols(get_export, run_labels):
    symbols = [symbol for symbol, _ in read_rows(get_export("pylaia") / "syms.txt", " ")]
    token_lists = [tokens.split() for _, tokens in read_rows(get_export("pylaia") / "train.txt", " ")]
    assert ["".join(tokens).replace("<space>", " ") for tokens in token_lists] == run_labels
    assert symbols[0] == "<ctc>"
    assert {token for tokens in token_lists for token in tokens} <= set(symbols)


def test_pylaia_images_have_run_height(get_export, real_options):
    assert {Image.open(path).height for path in get_export("pylaia", *real_options).rglob("*.jpg")} == {64}


def test_pylaia_ids_differ_between_splits(get_export, real_options):
    directory = get_export("pylaia", *real_options)
    training_ids, validation_ids = (
        {key for key, _ in read_rows(directory / f"{name}/{name}.txt", " ")} for name in ("train", "val")
    )
    assert (len(training_ids), len(validation_ids), training_ids & validation_ids) == (LINE_COUNT + 3, 2, set())


@pytest.mark.parametrize("backbone", [None, POOLING_BACKBONE, "PPHGNetV2_B4"])
def test_paddleocr_segments_fit_pooling_backbone_and_cover_lines(get_export, run_labels, paddle_configs, backbone):
    options = ["--config", paddle_configs[backbone]] if backbone else []
    labels_by_line = defaultdict(list)
    for segment in load_labeled_lines(get_export("paddleocr", *options)):
        assert count_ctc_frames(segment.text) <= 40
        labels_by_line[segment.name.partition("_")[0]].append(segment.text)
    assert [" ".join(labels) for labels in labels_by_line.values()] == run_labels


def test_paddleocr_crops_real_lines_only_for_training(get_export, real_options, paddle_configs):
    directory = get_export("paddleocr", *real_options, "--config", paddle_configs[POOLING_BACKBONE])
    real_labels = [label for name, label in read_rows(directory / "train/labels.txt") if "real" in name]
    assert real_labels
    assert all(count_ctc_frames(label) <= 40 and label in LONG_LINE for label in real_labels)
    assert [label for _, label in read_rows(directory / "val/labels.txt")] == [LONG_LINE] * 2


def test_paddleocr_config_widens_only_validation_for_pooling_backbone(get_export, real_options, paddle_configs):
    config = read_yaml(
        get_export("paddleocr", *real_options, "--config", paddle_configs[POOLING_BACKBONE]) / "config.yml"
    )
    assert config["Train"]["sampler"]["scales"] == [[320, 48]]
    assert config["Train"]["dataset"]["transforms"][0]["RecConAug"] == {
        "image_shape": [48, 320, 3],
        "max_text_length": 20,
    }
    assert config["Eval"]["dataset"]["transforms"][0]["RecResizeImg"]["image_shape"][2] > 8 * len(LONG_LINE)


def test_paddleocr_keeps_complete_lines_for_variable_width_backbone(get_export, run_labels, paddle_configs):
    directory = get_export("paddleocr", "--config", paddle_configs[VARIABLE_WIDTH_BACKBONE])
    assert [label for _, label in read_rows(directory / "labels.txt")] == run_labels


def test_paddleocr_config_updates_every_length_and_width(get_export, run_labels, paddle_configs):
    config = read_yaml(get_export("paddleocr", "--config", paddle_configs[VARIABLE_WIDTH_BACKBONE]) / "config.yml")
    max_length = config["Architecture"]["Head"]["head_list"][0]["NRTRHead"]["max_text_length"]
    assert config["Global"]["max_text_length"] == max_length > max(map(len, run_labels)) + 1
    assert config["Train"]["dataset"]["transforms"][0]["RecConAug"]["image_shape"][1] >= 8 * max_length
    assert config["Train"]["sampler"]["scales"][0][0] >= 8 * max_length
    assert config["Global"]["epoch_num"] == 7


def test_paddleocr_keeps_dictionary_that_covers_labels(get_export, paddle_configs):
    directory = get_export("paddleocr", "--config", paddle_configs[VARIABLE_WIDTH_BACKBONE])
    assert (directory / "dict.txt").read_text(encoding="utf-8") == PADDLE_DICTIONARY


def test_paddleocr_new_dictionary_covers_labels(get_export, run_labels):
    assert set("".join(run_labels)) <= {" ", *read_lines(get_export("paddleocr") / "dict.txt")}


def test_vietocr_config_names_label_file_of_each_split(get_export, real_directory):
    directory = get_export("vietocr", "--real", real_directory)
    dataset = read_yaml(directory / "config.yml")["dataset"]
    assert dataset["data_root"] == str(directory)
    assert (dataset["train_annotation"], dataset["valid_annotation"]) == ("train/labels.txt", "val/labels.txt")


def test_vietocr_vocabulary_appends_new_characters_to_pretrained(get_export, tmp_path):
    pretrained_vocabulary = read_yaml(get_export("vietocr") / "config.yml")["vocab"]
    assert hashlib.sha256(pretrained_vocabulary.encode()).hexdigest() == VIETOCR_VOCABULARY_SHA256
    directory = get_export("vietocr", "--real-test", write_labeled_dataset(tmp_path, 1, texts=["trời 25°C"]))
    assert read_yaml(directory / "config.yml")["vocab"] == pretrained_vocabulary + "°"


def test_vietocr_width_buckets_fill_batch(get_export):
    records, bucket_sizes = read_lmdb(get_export("vietocr") / "train_inkmill"), Counter()
    max_width = read_yaml(get_export("vietocr") / "config.yml")["dataset"]["image_max_width"]
    for index in range(int(records["num-samples"])):
        width, height = Image.open(io.BytesIO(records[f"image-{index:09d}"])).size
        assert np.frombuffer(records[f"dim-{index:09d}"], np.int32).tolist() == [height, width]
        bucket_sizes[min(max(math.ceil(int(32 * width / height) / 10) * 10, 32), max_width)] += 1
    assert (bucket_sizes.total(), len(bucket_sizes)) == (LINE_COUNT, 2)
    assert min(bucket_sizes.values()) >= 32


def test_doctr_crops_real_lines_and_logs_dropped_words(get_export, tmp_path, caplog):
    write_labeled_dataset(tmp_path, 4, writers=0, texts=[LONG_LINE] * 3 + ["abcdefgh" * 5])
    with caplog.at_level(logging.INFO, "pipeline"):
        directory = get_export("doctr", "--real-test", tmp_path)
    labels = json.loads((directory / "val/labels.json").read_text())
    word_count = 3 * len(LONG_LINE.split()) + 1
    assert set(labels) == {path.name for path in (directory / "val/images").iterdir()}
    assert set(labels.values()) <= set(LONG_LINE.split())
    assert len(labels) > word_count / 2
    assert f"dropped {word_count - len(labels)} of {word_count} words" in caplog.text


@pytest.mark.integration
def test_doctr_keeps_almost_all_synthetic_words(cropped_words, default_run):
    assert len(cropped_words) > 0.95 * sum(len(sample.words) for sample in read_run_samples(default_run[0]))


@pytest.mark.integration
@pytest.mark.parametrize("generator", ["pen", "emuru", "constant"])
def test_doctr_word_crops_are_recognized_as_their_labels(cropped_words, default_run, generator):
    line_keys = {sample.key for sample in read_run_samples(default_run[0]) if sample.generator == generator}
    words = [word for word in cropped_words if word.name.partition("_")[0] in line_keys][:80]
    predictions = CtcRecognizer.load(get_bundled_checkpoint("recognizer")).predict_images(
        [word.load_image() for word in words]
    )
    assert compute_cer([word.text for word in words], predictions) < 15  # percent; mismatched labels give over 100


def test_find_word_boxes_matches_pen_word_spans(pen):
    line = pen.render_line("hôm nay trời đẹp", 3)
    boxes = find_word_boxes(np.dstack([255 - line.ink_mask] * 3), line.text)
    assert [box.text for box in boxes] == line.text.split()
    assert [box.box[::2] for box in boxes] == [pytest.approx(word[1:], abs=8) for word in line.words]


def test_find_word_boxes_rejects_wrong_label(pen):
    line = pen.render_line("hôm nay trời đẹp", 3)
    assert find_word_boxes(np.dstack([255 - line.ink_mask] * 3), "Quảng Ngãi 1975 số 8") == []
