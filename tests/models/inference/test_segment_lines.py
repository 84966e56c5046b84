"""Segment models: exemplars, concatenation, retries and the range of letter widths."""

import numpy as np
import pytest
import torch

from handwriting.image.normalization import deskew, normalize_line
from handwriting.image.ops import resize
from handwriting.pen.generator import Pen
from handwriting.types import LineRequest, StyleReference
from models.checkpoint import get_bundled_checkpoint
from models.generator_model import MAX_SEGMENT_LENGTH, ReferenceLine
from models.inference.loading import create_line_generator
from models.inference.segment_lines import concatenate_segments
from models.inference.segmentation import TextSegment, split_line
from models.recognizer.ctc import CtcRecognizer
from models.writer_encoder import WriterEncoder
from tests.models.generator_utils import build_requests
from tests.torch_utils import DEVICES, build_segment_model
from tests.utils import LEGIBLE_PEN

PEN = Pen(LEGIBLE_PEN)
STYLE = StyleReference("pen", deskew(PEN.render_line("hôm nay trời đẹp nên chúng tôi đi bộ", 0).ink_mask), "")


@pytest.fixture(scope="module")
def models():
    return build_segment_model("emuru"), CtcRecognizer.load(get_bundled_checkpoint("recognizer"))


def create_pen_backed_generator(models, monkeypatch, should_fail=lambda _: False, attempts=8):
    """Return a line generator whose model is replaced by the pen, and the list of texts that it is asked for."""
    (model, recognizer), requested = models, []

    def generate_with_pen(requests, steps):
        texts = [request.text for request in requests]
        requested.extend(texts)
        return [
            None if should_fail(text) else normalize_line(deskew(PEN.render_line(text, 1).ink_mask)).ink_mask
            for text in texts
        ]

    monkeypatch.setattr(model, "generate", generate_with_pen)
    return create_line_generator(model, recognizer, confidence=None, attempts=attempts), requested


@torch.inference_mode()
def test_sample_exemplars_uses_only_matching_letters_and_marks():
    torch.manual_seed(0)
    encoder, ink_mask = WriterEncoder("abéeó", 32, 8), normalize_line(STYLE.ink_mask).ink_mask
    characters = torch.tensor([[1, 2, 4, 5]])  # a, b, e, ó

    def sample_exemplars(centers):
        writer = encoder.encode_line(ReferenceLine(ink_mask, "aé", np.array(centers)))
        return encoder.sample_exemplars([writer], characters, [np.random.default_rng(0)], [1])[0]

    first, second = sample_exemplars([20.0, 60]), sample_exemplars([20.0, 140])
    assert first.any(dim=1).tolist() == [True, False, True, True]
    assert (first != second).any(dim=1).tolist() == [False, False, True, True]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["emuru", "constant"])
def test_segment_model_output_does_not_depend_on_the_batch(name, device):
    model = build_segment_model(name).to(device)
    if name == "emuru":
        model.network.t5_to_end.bias.data -= 3  # so that a segment has some columns before it ends
    else:
        model.network.unet.conv_out.reset_parameters()  # it starts at zero
    [single] = model.generate(build_requests(model, ["ba"]))
    _, batched = model.generate(build_requests(model, ["Nguyễn Trãi", "ba"]))
    assert single.shape == batched.shape
    assert np.abs(single[:, :8].astype(int) - batched[:, :8]).mean() < 1


@pytest.mark.parametrize("slant", [-0.3, 0.8])
def test_concatenate_segments_returns_spans_that_contain_each_word(slant):
    word = np.pad(np.full((30, 30), 255, np.uint8), ((20, 14), (1, 1)))
    segments = [
        TextSegment("a b", starts_word=True),
        TextSegment("c", starts_word=True),
        TextSegment("d", starts_word=False),
    ]
    two_words = np.hstack([word, np.zeros((64, 20), np.uint8), word])
    line, spans = concatenate_segments(segments, [two_words, word, word], [[42], [], []]).restore_style(slant, 1.5)
    assert [span.text for span in spans] == ["a", "b", "cd"]
    is_inked = line[len(line) // 2] > 127
    runs = np.flatnonzero(np.diff(is_inked, prepend=False, append=False)).reshape(-1, 2)
    assert (runs[1:, 0] - runs[:-1, 1]).tolist() == pytest.approx([33, 15, 3], abs=1)  # kept, widened, inside a word
    for span, (left, right) in zip([*spans, spans[-1]], runs, strict=True):
        assert span.left <= left < right <= span.right
    assert spans[0].left <= np.flatnonzero(line.max(axis=0) > 127)[0]


def test_split_line_respects_both_limits():
    rng = np.random.default_rng(0)
    for _ in range(100):
        text = " ".join("x" * length for length in rng.integers(1, 30, 6))
        assert all(len(segment.text) <= (12 if " " in segment.text else 16) for segment in split_line(text, 12, 16))


@pytest.mark.parametrize("max_run_length", [0, 8])
def test_split_line_and_split_in_half_preserve_text(max_run_length):
    rng = np.random.default_rng(0)
    for _ in range(50):
        text = " ".join("".join(rng.choice(list("xxx.,"), length)) for length in rng.integers(1, 25, 6))
        segments = split_line(text, max_run_length, 8)
        halves = [
            half for segment in segments for half in (segment.split_in_half() if segment.can_split else [segment])
        ]
        assert "".join(f" {half.text}" if half.starts_word else half.text for half in halves) == f" {text}"


@pytest.mark.parametrize(("text", "attempts"), [("Oai", 30), ("xã Thanh Oai", 12)])
def test_line_generator_resegments_failing_word(models, monkeypatch, text, attempts):
    generator, requested = create_pen_backed_generator(
        models, monkeypatch, {"Oai", "xã Thanh Oai"}.__contains__, attempts
    )
    [line] = generator.generate([LineRequest(text, 0, STYLE)]).lines
    assert [word.text for word in line.words] == text.split()
    assert len(set(requested)) > 1


def test_line_generator_reports_text_that_always_fails(models, monkeypatch):
    generator, _ = create_pen_backed_generator(models, monkeypatch, lambda text: "O" in text)
    lines, stats = generator.generate([LineRequest("xã Thanh Oai", 0, STYLE)])
    assert lines == [None]
    assert any("O" in text for text in stats.failed_texts)


def test_line_generator_stretches_segments_for_wide_reference(models, monkeypatch):
    (generator, requested), text = (
        create_pen_backed_generator(models, monkeypatch),
        "xã Donaudampfschifffahrtsgesellschaft",
    )
    wide = StyleReference("wide", resize(STYLE.ink_mask, 2.2 * STYLE.ink_mask.shape[1], len(STYLE.ink_mask)), "")
    normal, stretched = generator.generate([LineRequest(text, 0, style) for style in (STYLE, wide)]).lines
    assert stretched.ink_mask.shape[1] > 1.4 * normal.ink_mask.shape[1]
    assert max(map(len, requested)) <= MAX_SEGMENT_LENGTH
