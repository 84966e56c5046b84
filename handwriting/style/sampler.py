"""Sample the style reference for each sample index, from real lines or from the pen."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache

from handwriting.datasets.labeled_line import LabeledLine, compute_pixel_digest
from handwriting.image.normalization import deskew, extract_line_ink
from handwriting.image.ops import has_writing
from handwriting.pen.config import PenConfig
from handwriting.pen.generator import Pen
from handwriting.types import StyleReference
from handwriting.unicode import wrap_text
from handwriting.utils.errors import UserError
from handwriting.utils.rng import choose_random, create_rng, sample_seed

_MAX_ATTEMPTS = 20
_MAX_REFERENCE_LENGTH = 36
_PADDING_TEXT = "young dogs help me bring the pail"  # digits or capitals alone would show little of a style
_REFERENCE_PEN = PenConfig(
    looseness=(0, 0.4), stroke_width=(0.11, 0.18), ascender=(1.7, 2.8), descender=(0.8, 1.8), word_gap=(0.9, 2.2)
)


def get_style_name(line: LabeledLine) -> str:
    """Return a name based on the image digest, because file names and writer ids can identify people."""
    return f"real-{line.digest}"


@lru_cache(maxsize=256)
def build_style_reference(line: LabeledLine) -> StyleReference:
    """Load the image of `line`, verify its digest and extract its ink mask."""
    if compute_pixel_digest(image := line.load_image()) != line.digest:
        raise UserError(f"{line.source}: changed while the run was using it; restore it, or use another --out")
    return StyleReference(get_style_name(line), extract_line_ink(image), line.text)


class RealStyleSampler:
    """Samples references from real lines, uniformly over writers."""

    def __init__(self, lines: Sequence[LabeledLine], seed: int) -> None:
        lines_by_writer: dict[str, list[LabeledLine]] = defaultdict(list)
        for line in lines:
            lines_by_writer[line.writer or line.digest].append(line)
        self._writer_groups, self._seed = list(lines_by_writer.values()), seed

    def sample_reference(self, index: int) -> StyleReference:
        """Return the reference for sample `index`, skipping blank images."""
        rng = create_rng(self._seed, "style", index)
        for _ in range(_MAX_ATTEMPTS):
            line = choose_random(rng, choose_random(rng, self._writer_groups))
            if has_writing((reference := build_style_reference(line)).ink_mask):
                return reference
        raise UserError(f"{line.source}: this and most other style references are blank; use images of handwriting")


class PenStyleSampler:
    """Renders references with the pen. Each starts with the first words of `get_text(index)`."""

    def __init__(self, get_text: Callable[[int], str], seed: int) -> None:
        self._get_text, self._seed = get_text, seed

    @cached_property
    def _pen(self) -> Pen:
        return Pen(_REFERENCE_PEN)

    def sample_reference(self, index: int) -> StyleReference:
        """Return the reference for sample `index`."""
        words = "".join(filter(self._pen.supports_character, self._get_text(index))).split()
        text = wrap_text(" ".join([*words[:3], _PADDING_TEXT]), _MAX_REFERENCE_LENGTH)[0]
        line = self._pen.render_line(text, sample_seed(create_rng(self._seed, "style", index)))
        return StyleReference(line.style, deskew(line.ink_mask), text)
