"""Scoring and decoding with the CTC recognizers."""

import unicodedata

import numpy as np
import pytest
import torch

from models.checkpoint import get_bundled_checkpoint
from models.recognizer.ctc import CtcConfig, CtcRecognizer, collect_symbols
from tests.utils import SENTENCES


@pytest.mark.parametrize("name", ["reader", "recognizer"])
def test_score_does_not_depend_on_batch(name, pen):
    recognizer = CtcRecognizer.load(get_bundled_checkpoint(name))
    ink_masks = [recognizer.preprocess(255 - pen.render_line(text, 0).ink_mask) for text in SENTENCES]
    with torch.inference_mode():
        batched, frame_counts = recognizer.score(ink_masks)
        for index, (ink_mask, count) in enumerate(zip(ink_masks, frame_counts, strict=True)):
            single, _ = recognizer.score([ink_mask])
            torch.testing.assert_close(batched[:count, index], single[:count, 0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("alphabet", ["", "abcdeđấạ "])
def test_decode_symbols_stays_within_alphabet(alphabet):
    recognizer = CtcRecognizer.from_config(CtcConfig(symbols=collect_symbols(["abcdeđấạ"]), alphabet=alphabet))
    sequences = np.random.default_rng(0).integers(1, len(recognizer.vocabulary), (200, 30))
    characters = set("".join(map(recognizer.decode_symbols, sequences)))
    assert {"đ", "ạ"} <= characters
    assert characters <= set(alphabet) if alphabet else not any(map(unicodedata.combining, characters))
