import datetime
import json

import numpy as np
import openpyxl
import pytest
from PIL import Image

from handwriting.datasets.loading import load_labeled_lines
from handwriting.utils.errors import UserError
from tests.handwriting.synthetic_data import load_labels, write_files

IMAGES = dict.fromkeys(("images/l0.png", "images/l1.png"))
LABELS = ["green door", "blue river, north"]


def format_rows(row_format, header="", labels=LABELS):
    return header + "".join(row_format.format(index, label) + "\n" for index, label in enumerate(labels))


def build_task(index, *texts):
    results = [{"type": "textarea", "from_name": "transcription", "value": {"text": [text]}} for text in texts]
    data = {"image": f"/data/upload/1/0a1b2c3{index}-l{index}.png"}
    return {"data": data, "annotations": [{"result": [result]} for result in results]}


TOKENS = [" ".join("<space>" if letter == " " else letter for letter in label) for label in LABELS]
LABEL_FILES = {
    "easyocr.csv": format_rows("l{}.png,{}", "filename,words\n"),
    "quoted-easyocr.csv": format_rows('l{}.png,"{}"', "filename,words\n"),
    "writer-first.tsv": format_rows("l{0}.png\twriter_0{0}\t{1}"),
    "writer-id-list.txt": format_rows("00{0},l{0} {1}"),
    "pylaia.txt": format_rows("l{} {}", labels=TOKENS),
    "pylaia-suffix.txt": format_rows("images/l{}.png {}", labels=TOKENS),
    "windows.txt": format_rows("E:\\work\\ocr\\images\\l{}.png {}"),
    "colab.tsv": format_rows("/content/drive/My Drive/scans/l{}.png\t{}"),
    "relative.tsv": format_rows("data/raw/images/l{}.png\t{}"),
    "url.tsv": format_rows("https://example.com/a%20b/l{}.png?key=1\t{}", "image\ttext\n"),
    "studio.csv": format_rows('1,/data/local-files/?d=scans/l{}.png,"{}"', "annotator,image,transcription\n"),
    "studio.json": json.dumps([build_task(index, label, label) for index, label in enumerate(LABELS)]),
    "roboflow.jsonl": format_rows('{{"image": "l{}.png", "prefix": "<OCR>", "suffix": "{}"}}'),
    "unicode-text.txt": format_rows("l{}.png\t{}\r", "file\ttext\r\n").encode("utf-16"),
    "equal-columns.tsv": format_rows("l{0}.png\t{1}\t{1}\t", "file\ttext\tlabel\tgt\n"),
}


@pytest.mark.parametrize("name", LABEL_FILES)
def test_load_labeled_lines_reads_other_tools_label_files(tmp_path, name):
    lines = load_labeled_lines(write_files(tmp_path, IMAGES | {name: LABEL_FILES[name]}))
    assert [(line.encoded.file.name, line.text) for line in lines] == [("l0.png", LABELS[0]), ("l1.png", LABELS[1])]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "file,ground_truth,text\nl0.png,Huế,Hne\n", "'text' or in 'ground_truth'.*a.csv#ground_truth"),
        ("a.jsonl", '{"file": "l0.png", "text": "Hne", "corrected_text": "Huế"}', "'text' or in 'corrected_text'"),
        ("a.csv", "file,text,notes\nl0.png,Số 25, Huế\nl1.png,Huế,\n", "row 2.*'Số 25' or 'Số 25, Huế'"),
        ("a.csv", "file,text,notes\nl0.png,1,5 kg\nl1.png,Huế\n", "row 2.*'1' or '1,5 kg'"),
        ("a.tsv", "l0.png\tnguyen\tHà\nl1.png\ttran\tlà\n", "cannot tell which.*'nguyen' or 'Hà'"),
        ("a.txt", "l0.png a b c\nl1.png d e\n", "could be handwritten or could separate tokens"),
        ("a.csv", "file,text\nl0.png,Nguy?n\nl1.png,Hu?\n", "encoding error.*legacy code page"),
        ("a.csv", "file,text\nl0.png,Tráº§n\nl1.png,An\n", "encoding error.*UTF-8 was opened"),
        ("a.json", json.dumps([build_task(0, "one", "two")]), "annotations disagree"),
        ("a.tsv", "C:\\a\\l0.png\tone\nC:\\b\\l0.png\ttwo\n", "no image.*or several match"),
        ("a.xlsx", "not a workbook", "not a readable workbook"),
    ],
)
def test_load_labeled_lines_rejects_ambiguous_or_corrupt_file_despite_skip_bad_rows(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        load_labeled_lines(write_files(tmp_path, IMAGES | {name: content}) / name, skip_bad_rows=True)


def test_load_labeled_lines_reads_and_logs_selected_column(tmp_path, caplog):
    caplog.set_level("INFO", "handwriting")
    write_files(tmp_path, IMAGES | {"a.csv": "file,ground_truth,text\nl0.png,Huế,Hne\n"})
    assert load_labels(tmp_path / "a.csv#ground_truth") == ["Huế"]
    expected = f"""Read 1 rows from {tmp_path / "a.csv"} (image: 'file', label: 'ground_truth'); l0.png is "Huế\""""
    assert caplog.messages == [expected]


def test_load_labeled_lines_rejects_unknown_selected_column(tmp_path):
    write_files(tmp_path, IMAGES | {"a.csv": "file,text\nl0.png,Huế\n"})
    with pytest.raises(UserError, match="'truth'; check the name"):
        load_labels(tmp_path / "a.csv#truth")


@pytest.mark.parametrize("label", ["Ai đó? Tôi", "XÃ MÊ LINH", "NÃO É", "a.php?id=1", "?", "nan", "empty", "Þórður"])
def test_load_labeled_lines_keeps_labels_that_only_resemble_defects(tmp_path, label):
    assert load_labels(write_files(tmp_path, {"0.png": None, "0.gt.txt": label})) == [label]


@pytest.mark.parametrize("label", ["UNREADABLE", "EMPTY", "###", "TEMPORARY", "to [illegible] me", "<unk>", "NaN"])
def test_load_labeled_lines_skips_and_logs_placeholders(tmp_path, caplog, label):
    write_files(tmp_path, IMAGES | {"a.csv": f"FILENAME,IDENTITY\nl0.png,{label}\nl1.png,ANNA\n"})
    assert load_labels(tmp_path) == ["ANNA"]
    assert f"'{label}' is a placeholder" in caplog.text


def test_load_labeled_lines_replaces_and_logs_homoglyphs(tmp_path, caplog):
    caplog.set_level("INFO", "handwriting")
    write_files(tmp_path, IMAGES | {"a.tsv": "l0.png\t\u00d0à Lạt\nl1.png\tH\u043ea\n"})
    assert load_labels(tmp_path) == ["\u0110à Lạt", "Hoa"]
    assert "\u00d0 (U+00D0) as \u0110 (U+0110)" in caplog.text


def test_load_labeled_lines_pairs_names_that_differ_only_in_case(tmp_path):
    files = {"An.png": None, "An.gt.txt": "An", "an.png": None, "an.gt.txt": "an", "B.png": None, "b.gt.txt": "b"}
    lines = load_labeled_lines(write_files(tmp_path, files))
    assert {line.name: line.text for line in lines} == {"An.png": "An", "an.png": "an", "B.png": "b"}


def test_load_labeled_lines_resolves_lexicon_indices(tmp_path):
    files = {"1/7_DOOR_0.jpg": None, "1/8_Mill_1.jpg": None, "lexicon.txt": "door\nmill\n"}
    write_files(tmp_path, files | {"annotation.txt": "./1/7_DOOR_0.jpg 0\n./1/8_Mill_1.jpg 1\n"})
    assert load_labels(tmp_path) == ["DOOR", "Mill"]


def test_load_labeled_lines_rejects_ambiguous_lexicon_indices(tmp_path):
    write_files(tmp_path, IMAGES | {"lexicon.txt": "door\nmill\n", "annotation.txt": "l0.png 0\nl1.png 1\n"})
    with pytest.raises(UserError, match=r"the labels or indices into lexicon\.txt"):
        load_labels(tmp_path)


def test_load_labeled_lines_matches_foreign_paths_by_longest_suffix(tmp_path):
    table = "D:\\x\\b\\0.png\tb\nD:\\x\\a\\0.png\ta\nD:\\x\\gone\\1.png\tgone\nD:\\x\\a\\1.png\ta\n"
    write_files(tmp_path, dict.fromkeys(("a/0.png", "a/1.png", "b/0.png")) | {"labels.tsv": table})
    lines = load_labeled_lines(tmp_path, skip_bad_rows=True)
    assert [(line.encoded.file.parent.name, line.text) for line in lines] == [("b", "b"), ("a", "a"), ("a", "a")]


def test_load_labeled_lines_joins_batches(tmp_path):
    files = {f"batch{index}/0.png": None for index in (1, 2, 3)} | {"batch3/0.gt.txt": "three"}
    write_files(tmp_path, files | {"batch1/labels.tsv": "0.png\tone\n", "batch2/list.csv": "0.png,two\n"})
    lines = load_labeled_lines(tmp_path)
    assert [line.text for line in lines] == ["one", "two", "three"]
    assert len({line.digest for line in lines}) == 3


def write_workbook(directory, **cells):
    workbook = openpyxl.Workbook()
    for row in (["Scans"], [], [None, "File", "Text"], [None, "l0.png", '"007", Huế'], [None, "l1.png", 25]):
        workbook.active.append(row)
    for coordinate, value in cells.items():
        workbook.active[coordinate] = value
    workbook.save(write_files(directory, IMAGES) / "scans.xlsx")
    return directory


def test_load_labeled_lines_reads_workbook(tmp_path):
    assert load_labels(write_workbook(tmp_path)) == ['"007", Huế', "25"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"C5": datetime.date(2026, 7, 25)}, "row 5: the label is stored as a date"),
        ({"C3": "Writer"}, "its header has no columns"),
    ],
)
def test_load_labeled_lines_rejects_invalid_workbook(tmp_path, cells, message):
    with pytest.raises(UserError, match=message):
        load_labels(write_workbook(tmp_path, **cells))


def test_load_labeled_lines_reads_each_file_once_through_symbolic_links(tmp_path):
    root = write_files(tmp_path / "data", {"b/0.png": None, "b/0.gt.txt": "once"})
    write_files(tmp_path, {"other/0.png": None, "other/0.gt.txt": "outside"})
    for name, target in (("a", root / "b"), ("b/loop", root), ("b/again", root), ("up", tmp_path)):
        (root / name).symlink_to(target)
    assert [(line.name, line.text) for line in load_labeled_lines(root)] == [("b/0.png", "once")]


def write_page(path, angle=0, **options):
    """The line spans x 40 to 240 and y 20 to 60 before the page is rotated. Only its top left has ink."""
    page = np.full((200, 400), 255, np.uint8)
    page[25:38, 45:90] = 0
    Image.fromarray(page).rotate(angle, expand=True).save(path, **options)


def assert_upright(line):
    image = line.load_image()
    rows, columns = np.nonzero(image < 128)
    assert image.shape == pytest.approx((46, 206), abs=3)
    assert rows.max() < 25
    assert columns.max() < 60
    assert len(rows) == pytest.approx(13 * 45, rel=0.15)


def format_alto(content='<String CONTENT="a"/>', box=(40, 20, 200, 40), block="", unit="pixel"):
    return (
        f"<alto><MeasurementUnit>{unit}</MeasurementUnit><fileName>p.png</fileName><Page><TextBlock {block}>"
        '<TextLine HPOS="{}" VPOS="{}" WIDTH="{}" HEIGHT="{}">'.format(*box)
        + f"{content}</TextLine></TextBlock></Page></alto>"
    )


def format_page(points, baseline="", page="", region=""):
    return (
        f'<PcGts><Page imageFilename="p.png" {page}><TextRegion {region}><TextLine><Coords points="{points}"/>'
        f'<Baseline points="{baseline}"/><TextEquiv><Unicode>a</Unicode></TextEquiv>'
        "</TextLine></TextRegion></Page></PcGts>"
    )


VERTICAL_OUTLINE = "20,160 60,160 60,360 20,360"
PPOCR_BOX = {"transcription": "a", "points": [[40, 20], [240, 20], [240, 60], [40, 60]]}
REGION = {"x": 10, "y": 10, "width": 50, "height": 20}
ROTATED_REGION = {"x": 10, "y": 90, "width": 100, "height": 10, "rotation": 270}
ROTATED_RESULT = {"type": "textarea", "original_width": 200, "original_height": 400}
ROTATED_TASK = {
    "data": {"ocr": "/data/upload/1/p.png"},
    "annotations": [{"result": [ROTATED_RESULT | {"value": ROTATED_REGION | {"text": ["a"]}}]}],
}


@pytest.mark.parametrize(
    ("name", "angle", "content"),
    [
        ("p.xml", 90, format_alto(box=(20, 160, 40, 200), block='ROTATION="90"')),
        ("p.xml", 0, format_alto(box=(80, 40, 400, 80), unit="mm10")),
        ("p.xml", 90, format_page(VERTICAL_OUTLINE, page='orientation="90"')),
        ("p.xml", 90, format_page(VERTICAL_OUTLINE, "50,160 50,360", region='orientation="90"')),
        ("p.xml", 0, format_page("40,20 240,20 240,60 40,60", "240,50 40,50")),
        ("p.xml", 180, format_page("160,140 360,140 360,180 160,180", "360,150 160,150")),
        ("Label.txt", 0, f"scans/p.png\t{json.dumps([PPOCR_BOX, PPOCR_BOX | {'difficult': True}])}\n"),
        ("min.json", 0, json.dumps([{"ocr": "/data/upload/1/p.png", "bbox": [REGION], "transcription": "a"}])),
        ("full.json", 90, json.dumps([ROTATED_TASK])),
    ],
    ids=range(9),
)
def test_load_labeled_lines_crops_upright_lines_from_pages(tmp_path, name, angle, content):
    write_page(tmp_path / "p.png", angle, dpi=(127, 127))
    [line] = load_labeled_lines(write_files(tmp_path, {name: content}))
    assert line.text == "a"
    assert_upright(line)


def test_load_labeled_lines_rejects_physical_units_without_a_scale(tmp_path):
    write_page(tmp_path / "p.png")
    with pytest.raises(UserError, match="in mm10, but the Page has no size"):
        load_labeled_lines(write_files(tmp_path, {"p.xml": format_alto(unit="mm10")}))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('<String CONTENT="of"/><SP/><String CONTENT="hand"/><String CONTENT="-"/>', "of hand-"),
        ('<String CONTENT="hand"/><HYP CONTENT="&#173;"/>', "hand-"),
        ('<String CONTENT="of"/><String CONTENT="hand"/>', "of hand"),
        ('<String CONTENT="你"/><String CONTENT="好"/>', "你好"),
    ],
)
def test_load_labeled_lines_joins_alto_strings(tmp_path, content, expected):
    write_page(tmp_path / "p.png")
    assert load_labels(write_files(tmp_path, {"p.xml": format_alto(content)})) == [expected]
