from pathlib import Path
from string import ascii_letters

import matplotlib
import numpy as np
import pytest
from fontTools.pens.ttGlyphPen import TTGlyphPen
from fontTools.subset import Subsetter
from fontTools.ttLib import TTFont

from handwriting.pen.font_validation import SYMBOL_LETTERS
from handwriting.pen.fonts import Font, list_font_files
from handwriting.utils.errors import UserError
from tests.utils import write_font


def load_font_subset():
    font, subsetter = TTFont(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")), Subsetter()
    subsetter.populate(text=ascii_letters + "".join(SYMBOL_LETTERS.values()))
    subsetter.subset(font)
    return font


def write_pictogram_font(path):
    corners = np.random.default_rng(0).integers(0, 400, (52, 5, 2)).tolist()
    bars = [[(x, y, x + 150, y + 150) for x, y in points] for points in corners]
    write_font(path, dict(zip(ascii_letters, bars, strict=True)))


def write_greek_font(path):
    font = load_font_subset()
    for table in font["cmap"].tables:
        table.cmap |= {ord(latin): table.cmap[ord(greek)] for latin, greek in SYMBOL_LETTERS.items()}
    font.save(path)


def write_guide_line_font(path):
    font = load_font_subset()
    glyphs = font.getGlyphSet()
    for letter in ascii_letters:
        glyphs[letter].draw(pen := TTGlyphPen(glyphs))
        pen.moveTo((0, -60))
        for corner in ((0, -20), (glyphs[letter].width, -20), (glyphs[letter].width, -60)):
            pen.lineTo(corner)
        pen.closePath()
        font["glyf"][letter] = pen.glyph()
    font.save(path)


@pytest.mark.parametrize(
    ("write_invalid_font", "expected_reason"),
    [(write_pictogram_font, "do not look like"), (write_greek_font, "Greek"), (write_guide_line_font, "guide lines")],
)
def test_list_font_files_skips_invalid_font_with_warning(tmp_path, caplog, write_invalid_font, expected_reason):
    write_invalid_font(tmp_path / "invalid.ttf")
    load_font_subset().save(tmp_path / "valid.ttf")
    assert list_font_files([tmp_path]) == [*list_font_files([]), tmp_path / "valid.ttf"]
    [message] = [record.getMessage() for record in caplog.records if record.name.startswith("handwriting")]
    assert "invalid.ttf: skipped" in message
    assert expected_reason in message


def test_list_font_files_rejects_directory_without_fonts(tmp_path):
    with pytest.raises(UserError, match=r"contains no \.ttf"):
        list_font_files([tmp_path])


def test_list_font_files_rejects_corrupt_font(tmp_path):
    (tmp_path / "corrupt.ttf").write_text("not a font")
    with pytest.raises(UserError, match=r"corrupt\.ttf"):
        list_font_files([tmp_path])


def test_font_has_no_lowercase_glyphs_if_all_caps(tmp_path):
    cross = [(50, 300, 550, 380), (260, 0, 340, 700)]
    font = Font(write_font(tmp_path / "caps.ttf", dict.fromkeys("abdghnoABDGHNO", cross)))
    assert font.get_glyph("A") is not None
    assert font.get_glyph("a") is None
    assert font.get_glyph("o") is None
