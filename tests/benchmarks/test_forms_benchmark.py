import pytest
from PIL import Image

from benchmarks.forms import CONTROLS, HELD_OUT_FRAMES, TUNED_FRAMES, main
from handwriting.utils.errors import UserError
from tests.utils import SENTENCES


def test_main_prints_a_row_for_each_frame_type(tmp_path, capsys, pen):
    (directory := tmp_path / "test").mkdir()
    Image.fromarray(255 - pen.render_line(SENTENCES[0], 0).ink_mask).save(directory / "line.png")
    (directory / "labels.tsv").write_text(f"file\ttext\nline.png\t{SENTENCES[0]}\n", encoding="utf-8")
    main(["--data", str(tmp_path)])
    names = [row.split("|")[1].strip() for row in capsys.readouterr().out.splitlines() if row.startswith("|")]
    assert names[2:] == [*CONTROLS, *TUNED_FRAMES, *HELD_OUT_FRAMES]


def test_main_rejects_data_without_split(tmp_path):
    with pytest.raises(UserError, match="contains test/"):
        main(["--data", str(tmp_path)])
