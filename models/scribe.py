"""The Python API of `models.write`: generates any text in the style of one image."""

import secrets
from itertools import batched
from pathlib import Path

import numpy as np
from PIL import Image

from handwriting.image.compositing import Box, composite_ink, composite_on_page, estimate_ink_color, stack_lines
from handwriting.image.io import ImageSource, invert_if_negative, is_page, load_image
from handwriting.image.normalization import extract_line_ink
from handwriting.image.ops import X_HEIGHT, has_writing, to_grayscale
from handwriting.pen.config import PenConfig
from handwriting.pen.generator import Pen
from handwriting.types import Generator, ImageArray, InkMask, LineRequest, StyleReference
from handwriting.unicode import clean_text, wrap_text
from handwriting.utils.errors import UserError
from handwriting.utils.rng import create_rng, sample_seed
from models.checkpoint import OTHER_LANGUAGES_HINT, TRAIN_COMMAND, find_checkpoint, get_bundled_checkpoint
from models.config import MAX_STEPS, ReadBackConfig
from models.registry import GENERATOR_CLASSES

GENERATOR_NAMES = (*GENERATOR_CLASSES, "pen")
MAX_LINE_LENGTH = 256
_MAX_ATTEMPTS = 60  # far more than in a pipeline run, because there is no fallback generator
_DEFAULT_INK_COLOR = np.full(3, 0.1)  # transmittance of red, green and blue
_MARGIN_PIXELS = 6
_MIN_LINE_HEIGHT_PIXELS = 12


def _load_reference(style: ImageSource, text: str) -> tuple[StyleReference, np.ndarray]:
    """Return the style reference in the image `style`, and its ink color."""
    image = np.asarray(invert_if_negative(load_image(style, "style")).convert("RGB"))
    name = style if isinstance(style, str | Path) else "style"
    if is_page(to_grayscale(image)):
        raise UserError(f"{name}: shows several lines; crop it to one")
    reference = StyleReference("style", extract_line_ink(image), clean_text(text))
    if not has_writing(reference.ink_mask):
        raise UserError(f"{name}: shows no writing; expected one line of handwriting")
    return reference, estimate_ink_color(image)


def _validate_box(box: Box | None, page: ImageArray) -> Box:
    """Return `box`, or by default the whole page."""
    height, width = page.shape[:2]
    left, top, right, bottom = box = box or (0, 0, width, height)
    if not (0 <= left < right <= width and 0 <= top < bottom <= height):
        raise UserError(f"box {box}: not inside the {width}x{height} page; expected left, top, right, bottom in pixels")
    return box


class Scribe:
    """Loads a generator once, and writes any number of texts. Invalid input raises `UserError`.

    Args:
        generator: "emuru", "constant" or "pen". The pen takes only the ink color from a style image.
        checkpoint: The generator's weights, as a path or a Hugging Face id. Default: the bundled weights.
        reader: The checkpoint of the recognizer that verifies the output. Default: a bundled one.
        device: "auto", "cpu" or "cuda".
        steps: The step count of CONSTANT's sampler. Default: that of its checkpoint.
    """

    def __init__(
        self,
        generator: str = "emuru",
        checkpoint: str | Path | None = None,
        reader: str | Path | None = None,
        device: str = "auto",
        steps: int | None = None,
    ) -> None:
        if generator not in GENERATOR_NAMES:
            raise UserError(f"generator '{generator}': expected one of {', '.join(GENERATOR_NAMES)}")
        if steps is not None and not (generator == "constant" and 1 <= steps <= MAX_STEPS):
            raise UserError(f"steps {steps}: only constant has steps, from 1 to {MAX_STEPS}")
        self._line_generator = None
        if generator == "pen":
            if checkpoint or reader:
                raise UserError("the pen has no checkpoint and is not verified; omit both, or choose another generator")
            self._generator: Generator = Pen(PenConfig())
            return
        # Imported late: the pen needs no torch.
        from models.device import choose_device
        from models.inference.loading import load_line_generator

        directory = find_checkpoint(checkpoint) if checkpoint else get_bundled_checkpoint(generator)
        read_back = ReadBackConfig(checkpoint=Path(reader) if reader else None, attempts=_MAX_ATTEMPTS)
        self._line_generator = load_line_generator(generator, directory, read_back, choose_device(device), steps)
        self._generator = self._line_generator

    def write(
        self,
        text: str,
        style: ImageSource | None = None,
        style_text: str = "",
        *,
        seed: int | None = None,
        line_length: int = 80,
        page: ImageSource | None = None,
        box: Box | None = None,
        erase: bool = False,
    ) -> Image.Image:
        """Return an RGB image of `text`, on a white background or on a copy of `page`.

        Args:
            text: The text, which may have several lines.
            style: One handwritten line: a path, a PIL image, or a grayscale, RGB or RGBA array. Optional for the pen.
            style_text: The transcription of `style`, which only the paper's Emuru needs.
            seed: Makes the result reproducible. By default, every call differs.
            line_length: The number of characters at which lines wrap.
            page: The image to write on, in any form that `style` accepts.
            box: Where to write on `page`: left, top, right and bottom in pixels. Default: the whole page.
            erase: Whether to remove the existing writing in `box` first.
        """
        if seed is not None and seed < 0:
            raise UserError(f"seed {seed}: expected a non-negative integer")
        if page is None and (box or erase):
            raise UserError("box and erase require a page")
        if style is None and self._generator.needs_style:
            raise UserError(f"{self._generator.name} needs a style image; pass one, or use the pen")
        reference, color = (None, _DEFAULT_INK_COLOR) if style is None else _load_reference(style, style_text)
        page_image = None if page is None else np.asarray(load_image(page, "page").convert("RGB"))
        if page_image is not None:
            box = _validate_box(box, page_image)
        lines = self._wrap_lines(text, line_length)
        ink_masks = self._generate_lines(lines, reference, secrets.randbits(31) if seed is None else seed)
        ink_mask = stack_lines(ink_masks, 0 if box else _MARGIN_PIXELS)
        if page_image is None or box is None:
            return Image.fromarray(composite_ink(np.full((*ink_mask.shape, 3), 255, np.uint8), ink_mask, color))
        left, top, right, bottom = box
        scaled_height = min(bottom - top, (right - left) * len(ink_mask) / ink_mask.shape[1])
        if scaled_height < _MIN_LINE_HEIGHT_PIXELS * len(lines):
            raise UserError(
                f"box {box}: the text would be too small to read; enlarge the box or change the line length"
            )
        return Image.fromarray(composite_on_page(page_image, ink_mask, color, box, erase=erase))

    def _wrap_lines(self, text: str, line_length: int) -> list[str]:
        """Return the wrapped lines of `text`, including empty ones, after checking its characters."""
        if not 1 <= line_length <= MAX_LINE_LENGTH:
            raise UserError(f"line length {line_length}: expected 1 to {MAX_LINE_LENGTH} characters")
        paragraphs = map(clean_text, text.strip().splitlines())
        lines = [
            line for paragraph in paragraphs for line in (wrap_text(paragraph, line_length) if paragraph else [""])
        ]
        if not any(lines):
            raise UserError("the text is empty; expected at least one visible character")
        characters = sorted({character for line in lines for character in line} - {" "})
        if unsupported := [character for character in characters if not self._generator.supports_character(character)]:
            listed = " ".join(unsupported[:20])
            if not self._line_generator:
                raise UserError(f"the pen cannot write {listed}; change the text")
            if not all(map(self._line_generator.can_generate, unsupported)):
                raise UserError(
                    f"these {self._generator.name} weights cannot write {listed}; change the text, "
                    f"{OTHER_LANGUAGES_HINT}"
                )
            raise UserError(
                f"the recognizer cannot verify {listed}; fine-tune it with "
                f"{TRAIN_COMMAND} reader --init bundled, and pass the result as --reader"
            )
        return lines

    def _generate_lines(self, lines: list[str], reference: StyleReference | None, seed: int) -> list[InkMask]:
        if reference and self._line_generator and not self._line_generator.supports_reference(reference):
            raise UserError(
                "these weights continue the style image, and need its transcription, which must be short and in "
                "their alphabet; pass it as --style-text"
            )
        # The pen's seed selects the writer, who must be the same for all lines.
        requests = [
            LineRequest(line, sample_seed(create_rng(seed, "line", index)) if self._line_generator else seed, reference)
            for index, line in enumerate(lines)
            if line
        ]
        ink_masks: list[InkMask] = []
        for batch in batched(requests, self._generator.batch_size, strict=False):
            rendered_lines, stats = self._generator.generate(batch)
            ink_masks += [rendered.ink_mask for rendered in rendered_lines if rendered]
            if stats.failed_texts:
                raise UserError(
                    f"'{stats.failed_texts[0]}' failed verification in all {_MAX_ATTEMPTS} attempts; "
                    "try another style image or seed"
                )
        remaining = iter(ink_masks)
        return [next(remaining) if line else np.zeros((3 * X_HEIGHT, 1), np.uint8) for line in lines]
