import importlib.util
import warnings

import numpy as np
import pytest
from PIL import ExifTags, Image

from handwriting.datasets.labeled_line import LabeledLine
from handwriting.image.io import describe_line_defect, invert_if_negative, open_image
from handwriting.utils.cli import run_command
from tests.handwriting.synthetic_data import load_labels, write_files


@pytest.fixture(scope="module")
def line_image(pen):
    return 255 - pen.render_line("Số 25 đường Trần Phú, xã Vĩnh Hảo", 1).ink_mask


def save_with_exif_rotation(gray, path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(gray).rotate(90, expand=True).save(path, exif=exif)


SAVE_FUNCTIONS = {
    "exif-rotation": save_with_exif_rotation,
    "cmyk": lambda gray, path: Image.fromarray(gray).convert("CMYK").save(path, "TIFF"),
    "12-bit": lambda gray, path: Image.fromarray(gray.astype(np.uint16) * 16).save(path),
    "16-bit": lambda gray, path: Image.fromarray(gray.astype(np.uint16) * 257).save(path),
    "negative": lambda gray, path: Image.fromarray(255 - gray).save(path),
    "black-alpha": lambda gray, path: Image.fromarray(np.dstack([np.zeros_like(gray), 255 - gray])).save(path),
    "white-alpha": lambda gray, path: Image.fromarray(np.dstack([np.full_like(gray, 255), 255 - gray])).save(path),
}


@pytest.mark.parametrize("encoding", SAVE_FUNCTIONS)
def test_load_image_returns_same_pixels_for_each_encoding(tmp_path, line_image, encoding):
    SAVE_FUNCTIONS[encoding](line_image, path := tmp_path / "0.png")
    assert np.array_equal(LabeledLine("0.png", "0.png", "", "", path.read_bytes()).load_image(), line_image)


def test_import_leaves_warning_filters_unchanged():
    spec = importlib.util.find_spec("handwriting.image.io")
    with warnings.catch_warnings():
        warnings.resetwarnings()
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
        assert not warnings.filters


def test_run_command_reports_oversized_image_without_pillow_warning(capsys, recwarn):
    header = b"P4 10000 10000\n"  # above Pillow's warning threshold, below its error threshold
    assert run_command(lambda _: open_image(header, "huge.pbm"), []) == 1
    assert "exceeds the limit of 25 megapixels" in capsys.readouterr().err
    assert not recwarn


@pytest.mark.parametrize("white_area", [np.s_[:, :9], np.s_[:2], np.s_[-6:, 100:], np.s_[15:45, 200:240]])
def test_invert_if_negative_preserves_dim_photograph_with_white_area(line_image, white_area):
    dim_image = np.interp(line_image, (0, 255), (70, 120)).astype(np.uint8)
    dim_image[white_area] = 255
    assert np.array_equal(invert_if_negative(Image.fromarray(dim_image)), dim_image)


def test_describe_line_defect_accepts_faint_and_padded_lines(line_image):
    assert describe_line_defect(np.interp(line_image, (0, 255), (235, 250)).astype(np.uint8)) == ""
    assert describe_line_defect(np.pad(line_image, 400, constant_values=255)) == ""


def test_load_labeled_lines_skips_and_logs_blank_images_and_pages(tmp_path, line_image, caplog):
    paper = np.linspace(200, 230, 400) + np.random.default_rng(0).normal(0, 3, (64, 400))
    images = {"line": line_image, "white": np.full((64, 400), 255), "paper": paper, "page": np.tile(line_image, (8, 1))}
    for name, image in images.items():
        Image.fromarray(image.astype(np.uint8)).save(write_files(tmp_path, {f"{name}.gt.txt": name}) / f"{name}.png")
    assert load_labels(tmp_path) == ["line"]
    assert "white.png: shows no writing" in caplog.text
    assert "paper.png: shows no writing" in caplog.text
    assert "page.png: shows several lines" in caplog.text
