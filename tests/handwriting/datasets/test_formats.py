import csv
import io
import json
import os
import pickle
import shutil
import time
import unicodedata

import lmdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from handwriting.datasets.labeled_line import inline_cached_images
from handwriting.datasets.loading import load_labeled_lines
from handwriting.datasets.splits import load_split
from handwriting.utils.errors import UserError
from tests.handwriting.synthetic_data import load_labels_and_digests, write_dataset

TEXTS = ['Số 5, "ấp" 2', "007", "=1+1; <b>", "hôm nay"]


@pytest.fixture
def scans(tmp_path):
    """A directory of images without a label file, and the expected labels and digests."""
    directory = write_dataset(tmp_path / "scans", TEXTS)
    expected = load_labels_and_digests(directory)
    (directory / "labels.tsv").unlink()
    return directory, expected


def format_csv(rows, **dialect):
    csv.writer(stream := io.StringIO(), **dialect).writerows(rows)
    return stream.getvalue()


ROWS = [(f"{index}.png", text) for index, text in enumerate(TEXTS)]
LABEL_FILES = {
    "train.txt": "".join(f"{name}\t{text}\n" for name, text in ROWS),
    "sizes.txt": "".join(f"{name}\t{text}\t200\t64\n" for name, text in ROWS),
    "spaces.txt": "".join(f"{name} {text}\n" for name, text in ROWS),
    "bare.csv": format_csv(ROWS),
    "reversed.csv": format_csv(row[::-1] for row in ROWS),
    "Excel.CSV": "\ufeffsep=;\r\n"
    + format_csv([("Label", "Image Path", ""), *((text, f".\\{name.upper()}") for name, text in ROWS)], delimiter=";"),
    "ids.csv": format_csv([("file_name", "transcription"), *enumerate(TEXTS)], quoting=csv.QUOTE_ALL),
    "labels.json": json.dumps(dict(ROWS)),
    "records.json": json.dumps([{"image": name, "label": text} for name, text in ROWS]),
    "metadata.jsonl": "\n\n".join(json.dumps({"file_name": name, "text": text}) for name, text in ROWS),
}


@pytest.mark.parametrize("name", LABEL_FILES)
def test_load_labeled_lines_reads_each_label_file_format(scans, name):
    directory, expected = scans
    (directory / name).write_bytes(unicodedata.normalize("NFD", LABEL_FILES[name]).encode())
    (directory / "README.txt").write_text("Scanned in May.")
    assert load_labels_and_digests(directory) == load_labels_and_digests(directory / name) == expected
    # The label file may also be in the parent directory.
    assert load_labels_and_digests(shutil.move(directory / name, directory.parent / name)) == expected


@pytest.mark.parametrize("suffix", [".gt.txt", ".txt"])
def test_load_labeled_lines_reads_sidecars(scans, suffix):
    directory, expected = scans
    for index, text in enumerate(TEXTS):
        (directory / f"{index}{suffix}").write_bytes(f"\ufeff{text}\r\n".encode())
    assert load_labels_and_digests(directory) == load_labels_and_digests(directory.parent) == expected


def test_load_split_uses_predefined_splits_of_constant_format(scans):
    directory, expected = scans
    root = directory.rename(directory.with_name("images")).parent
    (root / "transcriptions").mkdir()
    for split_name, rows in (("train", ROWS[:3]), ("test", ROWS[3:])):
        records = {str(index): {"image": name, "s_id": index, "label": text} for index, (name, text) in enumerate(rows)}
        (root / "transcriptions" / f"{split_name}.json").write_text(json.dumps(records))
    split = load_split(root, root)
    assert [(line.text, line.digest) for line in (*split.train, *split.test)] == expected
    assert [line.writer for line in split.train] == ["0", "1", "2"]


def test_load_labeled_lines_reads_iam_with_writers(scans):
    directory, expected = scans
    root = directory.with_name("iam")
    (root / "ascii").mkdir(parents=True)
    (root / "lines/a01/a01-000u").mkdir(parents=True)
    shutil.copy(directory / "3.png", root / "lines/a01/a01-000u/a01-000u-00.png")
    (root / "ascii/lines.txt").write_text("# notes\na01-000u-00 err 154 19 408 746 1663 91 hôm|nay\n", encoding="utf-8")
    (root / "ascii/forms.txt").write_text("# notes\na01-000u 017 2 prt 7 5 52 36\n")
    assert load_labels_and_digests(root) == expected[3:]
    assert load_labeled_lines(root)[0].writer == "017"


def write_lmdb(image_directory, first_id):
    path = image_directory.with_name("database")
    with lmdb.open(str(path)) as database, database.begin(write=True) as transaction:
        for sample_id, (name, text) in enumerate(ROWS, first_id):
            transaction.put(b"image-%09d" % sample_id, (image_directory / name).read_bytes())
            transaction.put(b"label-%09d" % sample_id, text.encode())
        transaction.put(b"num-samples", b"%d" % (3 + first_id))  # VietOCR stores one too few
    return path


@pytest.mark.parametrize("first_id", [0, 1])
def test_load_labeled_lines_reads_zero_and_one_based_lmdb(scans, first_id):
    directory, expected = scans
    assert load_labels_and_digests(write_lmdb(directory, first_id)) == expected


def test_load_labeled_lines_rejects_truncated_lmdb(scans):
    path = write_lmdb(scans[0], 1)
    os.truncate(path / "data.mdb", (path / "data.mdb").stat().st_size - 1000)
    with pytest.raises(UserError, match=r"not a valid LMDB file \(it is truncated"):
        load_labeled_lines(path)


def test_inline_cached_images_makes_parquet_lines_independent_of_cache(scans):
    directory, expected = scans
    rows = [{"image": {"bytes": (directory / name).read_bytes(), "path": name}, "text": text} for name, text in ROWS]
    pq.write_table(pa.Table.from_pylist(rows), table := directory.with_name("train.parquet"))
    lines = load_labeled_lines(table)
    pickled = pickle.dumps(inline_cached_images(lines))
    lines[0].encoded.file.unlink()
    assert [(line.text, line.digest) for line in pickle.loads(pickled)] == expected


def format_alto(lines):
    body = "".join(
        f'<TextLine ID="l{top}" HPOS="20" VPOS="{2 * top}" WIDTH="{2 * width}" HEIGHT="128">'
        + "<SP/>".join(f'<String CONTENT="{word}"/>' for word in text.split())
        + "</TextLine>"
        for text, top, width in lines
    )
    return (
        '<alto xmlns="http://www.loc.gov/standards/alto/ns-v3#"><Description><sourceImageInformation><fileName>'
        "C:\\scans\\p.png</fileName></sourceImageInformation></Description>"
        f'<Page WIDTH="1600" HEIGHT="600">{body}</Page></alto>'
    )


def format_page_xml(lines):
    body = "".join(
        f'<TextLine id="l{top}"><Coords points="10,{top} {10 + width},{top} {10 + width},{top + 64} 10,{top + 64}"/>'
        f"<Word><TextEquiv><Unicode>word</Unicode></TextEquiv></Word><TextEquiv><Unicode>{text}</Unicode></TextEquiv></TextLine>"
        for text, top, width in lines
    )
    return (
        f'<PcGts xmlns="urn:page"><Page imageFilename="p.png" imageWidth="800" imageHeight="300">{body}</Page></PcGts>'
    )


@pytest.mark.parametrize("format_xml", [format_alto, format_page_xml])
def test_load_labeled_lines_crops_lines_from_page(pen, tmp_path, format_xml):
    page = np.full((300, 800), 255, np.uint8)
    ink_masks = {text: pen.render_line(text, 1).ink_mask for text in ("ba lô", "xe đạp cũ")}
    lines = [(text, top, ink_mask.shape[1]) for (text, ink_mask), top in zip(ink_masks.items(), (20, 120), strict=True)]
    for text, top, width in lines:
        page[top : top + 64, 10 : 10 + width] -= ink_masks[text]
    Image.fromarray(page).save(tmp_path / "p.png")
    (tmp_path / "xml").mkdir()
    (tmp_path / "xml/1.xml").write_text(format_xml(lines), encoding="utf-8")
    (tmp_path / "mets.xml").write_text("<mets/>")
    crops = {line.text: 255 - line.load_image() for line in load_labeled_lines(tmp_path)}
    assert list(crops) == list(ink_masks)
    assert all(crops[text].sum() == ink_mask.sum() and len(crops[text]) < 80 for text, ink_mask in ink_masks.items())


class CodeExecutionProbe:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "0.png,Số 3, Hà Nội\n1.png,Số 4, Huế\n".encode(), "cannot tell which"),
        ("a.csv", "file,text\n0.png,Số 3, Hà Nội\n".encode(), "row 2: a separator splits"),
        ("a.txt", "0.png\tcafé 3\n".encode("cp1252"), "save it as UTF-8"),
        ("a.tsv", b"0.png\t" + b"a" * 1_000_000, "line 1: over 100,000"),
        ("a.json", b'{"0.png": "' + b"a" * 1_000_000 + b'"}', "over 1,000 characters"),
        ("a.json", b'{"0.png": "a", "0.png": "b"}', "occurs twice"),
        ("a.tsv", b"8.png\ta\n9.png\tb\n", "row 1: there is no image"),
        ("a.xml", b'<!DOCTYPE a [<!ENTITY x "y">]><alto>&x;</alto>', "XML entities"),
        ("labels.pkl", pickle.dumps(CodeExecutionProbe()), "pickle can run code"),
        ("a.parquet", b"PAR1", "not a valid Parquet"),
        ("a.csv", b"file,writer\n0.png,an\n", "its header has no columns"),
        ("a.tsv", b"0.png\tan\tone line\n1.png\tan\tanother\n", "cannot tell which"),
        ("a.tsv", b'0.png\t"one\ntwo"\n1.png\tthree\n', "row 1: a line break"),
        ("a.csv", b'0.png,"I go\n1.png,there."\n', "a line break"),
        ("a.tsv", b"0.png\tone\n0.png\ttwo\n", "a different label"),
        ("a.txt", b"0.png - one\n1.png - two\n", "cannot tell whether"),
        ("a.txt", b'0.png\t[{"transcription": "a"}]\n', "is a record"),
    ],
    ids=range(17),
)
def test_load_labeled_lines_rejects_invalid_file_quickly(scans, monkeypatch, name, content, cause):
    monkeypatch.chdir(directory := scans[0])
    (directory / name).write_bytes(content)
    start_time = time.process_time()
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        load_labeled_lines(directory)
    assert time.process_time() - start_time < 5
    assert not (directory / "ran").exists()


def test_load_labeled_lines_rejects_ambiguous_image_directory(scans):
    directory, _ = scans
    shutil.copytree(directory, directory.with_name("others"))
    (table := directory.with_name("list.csv")).write_text(LABEL_FILES["bare.csv"], encoding="utf-8")
    with pytest.raises(UserError, match="could be those in"):
        load_labeled_lines(table)


@pytest.mark.parametrize(
    ("train", "test", "label_files"),
    [
        ("Train", "Test", ["Train/labels.csv", "Test/labels.csv"]),
        ("data/training", "data/val", ["data/training/a.csv", "data/val/a.csv"]),
        ("train", "test/images", ["devanagari_train.txt", "devanagari_test.csv"]),
        ("train", "test", ["metadata.csv", "metadata.csv"]),
    ],
)
def test_load_labeled_lines_separates_predefined_splits(scans, train, test, label_files):
    directory, expected = scans
    (root := directory.with_name("set")).mkdir()
    (root / "README.txt").write_text("Each line is a .png file, such as 0.png here.")
    for subdirectory, table, rows in zip((train, test), label_files, (ROWS[:2], ROWS[2:]), strict=True):
        (root / subdirectory).mkdir(parents=True)
        prefix = f"{subdirectory}/" if label_files[0] == label_files[1] else ""
        for index, (name, text) in enumerate(rows):
            shutil.copy(directory / name, root / subdirectory / f"{index}.png")  # both splits use the same names
            with (root / table).open("a", encoding="utf-8") as stream:
                stream.write(format_csv([(f"{prefix}{index}.png", text)]))
    assert (load_labels_and_digests(root), load_labels_and_digests(root, "test")) == (expected[:2], expected[2:])
