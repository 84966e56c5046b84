import cv2
import numpy as np
import pytest

from handwriting.pen.config import CAREFUL_PEN
from handwriting.pen.generator import Pen
from handwriting.unicode import EUROPEAN_LETTERS


def test_pen_writes_every_european_letter(pen):
    assert [letter for letter in EUROPEAN_LETTERS if not pen.supports_character(letter)] == []
    assert pen.render_line(EUROPEAN_LETTERS, 0).ink_mask.any()


@pytest.mark.parametrize("letter", "ďľť")
def test_pen_places_caron_beside_tall_letter(letter):
    pen = Pen(CAREFUL_PEN.model_copy(update={"slant": (0, 0), "font_share": 0}))
    for seed in range(5):
        ink_mask = pen.render_line(letter, seed).ink_mask
        boxes = cv2.connectedComponentsWithStats((ink_mask > 64).astype(np.uint8))[2][1:]
        mark, body = boxes[boxes[:, cv2.CC_STAT_AREA].argmin()], boxes[boxes[:, cv2.CC_STAT_AREA].argmax()]
        assert mark[cv2.CC_STAT_TOP] + mark[cv2.CC_STAT_HEIGHT] > body[cv2.CC_STAT_TOP]
        assert mark[cv2.CC_STAT_HEIGHT] > mark[cv2.CC_STAT_WIDTH]
