import shutil
import unicodedata

import pytest
from PIL import Image

from handwriting.datasets.loading import load_labeled_lines
from handwriting.datasets.shards import write_samples
from handwriting.datasets.splits import load_style_lines
from handwriting.types import Sample
from handwriting.utils.errors import UserError
from tests.handwriting.synthetic_data import load_labels, make_line, write_dataset, write_files

LABELS = ["Số 25 Trần Phú", "hôm nay trời đẹp", "Nguyễn Thị Hương"]


def summarize_lines(directory):
    return [(line.text, line.writer, line.digest) for line in load_labeled_lines(directory)]


@pytest.mark.parametrize(
    "transform",
    [
        lambda table: "\ufeff" + table.replace("\n", "\r\n"),
        lambda table: table.replace("\t", ";"),
        lambda table: table.replace("\t", ","),
        lambda table: unicodedata.normalize("NFD", table),
        lambda table: table.replace("\n", "\t\n\t\t\n"),
        lambda table: table.replace("file\ttext\twriter", "My scans\n\nFile\t TEXT\tWriter"),
    ],
    ids=["bom-crlf", "semicolons", "commas", "nfd", "empty-cells", "title"],
)
def test_load_labeled_lines_accepts_table_variants(tmp_path, transform):
    expected = summarize_lines(write_dataset(tmp_path, LABELS))
    write_files(tmp_path, {"labels.tsv": transform((tmp_path / "labels.tsv").read_text(encoding="utf-8"))})
    assert summarize_lines(tmp_path) == expected


def test_load_labeled_lines_preserves_handwritten_quotation_marks(tmp_path):
    labels = ['"Đi thôi', 'nói: "không"', '"A" và "B"', '"Vâng"']
    assert load_labels(write_dataset(tmp_path, labels)) == labels


def test_load_labeled_lines_removes_spreadsheet_quoting(tmp_path):
    table = 'file\ttext\n0.png\t"nói: ""không"""\n1.png\t"Số 5, ấp 2"\n'
    write_files(tmp_path, {"0.png": None, "1.png": None, "labels.tsv": table})
    assert load_labels(tmp_path) == ['nói: "không"', "Số 5, ấp 2"]


def test_load_labeled_lines_rejects_tab_inside_label(tmp_path):
    with (write_dataset(tmp_path, "ab") / "labels.tsv").open("a") as table:
        table.write('0.png\t"a\tb"')
    with pytest.raises(UserError, match=r"row 4.*splits the label"):
        load_labeled_lines(tmp_path)


def test_load_labeled_lines_reads_run_directory(tmp_path):
    samples = [
        Sample(index, label, make_line(index).encoded, "pen", f"pen-{index}", 160, 40)
        for index, label in enumerate(LABELS)
    ]
    write_files(tmp_path, {"manifest.json": '{"run_id": "1"}', "index.parquet": "PAR1", "charset.txt": "a\n"})
    for shard_index, shard_samples in enumerate((samples[:2], samples[2:])):
        with (tmp_path / f"train-{shard_index:06d}.tar").open("wb") as stream:
            write_samples(stream, shard_samples)
    assert summarize_lines(tmp_path) == [
        (sample.text, sample.style, make_line(sample.index).digest) for sample in samples
    ]


def test_load_style_lines_returns_all_unlabeled_images(tmp_path):
    names = [f"{index}.png" for index in range(10)]
    lines = load_style_lines(write_files(tmp_path, dict.fromkeys(names)), exclude_test_split=True)
    assert [line.name for line in lines] == names


def test_load_labeled_lines_rejects_only_unlabeled_images(tmp_path):
    with pytest.raises(UserError, match=r"no labels.*--styles"):
        load_labeled_lines(write_files(tmp_path, {"0.png": None}))


@pytest.fixture(scope="module")
def invalid_rows_directory(tmp_path_factory):
    """A dataset with valid rows 2 to 4, followed by four invalid rows and an unlabeled one."""
    directory = write_dataset(tmp_path_factory.mktemp("invalid_rows"), LABELS)
    shutil.copy(directory / "1.png", directory / "long.png")
    Image.new("1", (6000, 6000)).save(directory / "huge.png")
    with (directory / "labels.tsv").open("a") as table:
        table.write(f"missing.png\ta\n0.png\t\nlabels.tsv\ta\nhuge.png\ta\nlong.png\t{'a' * 1001}\n")
    return directory


def test_load_labeled_lines_logs_invalid_rows_and_raises(invalid_rows_directory, caplog):
    with pytest.raises(UserError, match="the 4 rows above, or add --skip-bad-rows"):
        load_labeled_lines(invalid_rows_directory)
    assert caplog.text.count("\n  ") == 4


def test_load_labeled_lines_logs_and_skips_invalid_rows_on_request(invalid_rows_directory, caplog):
    assert load_labels(invalid_rows_directory, skip_bad_rows=True) == LABELS
    for row_number, cause in enumerate(
        ["no image missing.png", "no label", "unreadable", "megapixels", "over 1,000"], 5
    ):
        assert any(f"row {row_number}" in line and cause in line for line in caplog.text.splitlines())
