"""Measure a recognizer's CER on real lines in drawn form frames, and on the same lines without frames."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np

from handwriting.datasets.loading import load_labeled_lines
from handwriting.datasets.splits import shuffle_lines
from handwriting.image.normalization import estimate_centerline, extract_ink
from handwriting.image.ops import HEIGHT, remap, resize_to_height
from handwriting.types import ImageArray
from handwriting.utils.cli import Parser, parse_positive_int, run_command
from handwriting.utils.errors import UserError
from handwriting.utils.rng import create_rng
from models.checkpoint import get_bundled_checkpoint
from models.recognizer.ctc import CtcRecognizer
from ocr_eval.metrics import compute_cer
from ocr_eval.results import format_markdown_table

_PRINT_COLORS = ((15, 15, 15), (15, 15, 15), (70, 70, 70), (140, 140, 140), (200, 50, 50), (40, 130, 80), (50, 90, 190))
_CANVAS_MARGIN = 2 * HEIGHT


def _estimate_paper_color(line: ImageArray) -> np.ndarray:
    return np.asarray(np.median(line[::4, ::8], axis=(0, 1)).clip(1), np.float32)


class Form:
    """An RGB line on a larger sheet, with methods that print on the sheet. `left` to `bottom` bound the field."""

    def __init__(self, line: ImageArray, neighbor: ImageArray, rng: np.random.Generator) -> None:
        line, self._neighbor = resize_to_height(line, HEIGHT), resize_to_height(neighbor, HEIGHT)
        self.rng = rng
        tail = int(rng.uniform(0, 1) ** 2 * 8 * HEIGHT)
        shape = (HEIGHT + 2 * _CANVAS_MARGIN, line.shape[1] + tail + 2 * _CANVAS_MARGIN)
        self._sheet = cv2.merge([np.full(shape, intensity, np.uint8) for intensity in _estimate_paper_color(line)])
        self._coverage = np.zeros(shape, np.uint8)
        self._write_line(line, _CANVAS_MARGIN, _CANVAS_MARGIN)
        centerline, deviation = estimate_centerline(extract_ink(line))
        self.baseline = _CANVAS_MARGIN + round(float(np.median(centerline)) + 1.4 * deviation)
        self.left, self.top = _CANVAS_MARGIN - self.sample(3, 20), _CANVAS_MARGIN - self.sample(-4, 10)
        self.right = shape[1] - _CANVAS_MARGIN + self.sample(3, 20)
        self.bottom = _CANVAS_MARGIN + HEIGHT + self.sample(-6, 10)
        self.thickness = self.sample(1, 3)
        self.color = _PRINT_COLORS[rng.integers(len(_PRINT_COLORS))]

    def sample(self, low: int, high: int) -> int:
        """Return a random integer from `low` to `high`, inclusive."""
        return int(self.rng.integers(low, high + 1))

    def _write_line(self, line: ImageArray, x: int, y: int) -> None:
        region = self._sheet[y : y + len(line), x : x + line.shape[1]]
        region[:] = (region * (line[:, : region.shape[1]] / _estimate_paper_color(line))).clip(0, 255)

    def write_neighbors(self, gap: int) -> None:
        """Write another line above and below the field, `gap` pixels from it."""
        for y in (self.top - HEIGHT - gap, self.bottom + gap):
            self._write_line(self._neighbor, self.sample(0, 3 * HEIGHT), y)

    def draw_row(self, y: int, pattern: Sequence[int] = (1,), span: tuple[int, int] | None = None) -> None:
        """Print a horizontal line over `span`, by default the field. `pattern` is its repeating coverage."""
        left, right = span or (self.left, self.right + self.thickness)
        region = self._coverage[y : y + self.thickness, left:right]
        region |= 255 * np.resize(np.array(pattern, np.uint8), region.shape[1])

    def draw_column(self, x: int, pattern: Sequence[int] = (1,), span: tuple[int, int] | None = None) -> None:
        """Print a vertical line, as `draw_row` prints a horizontal one."""
        top, bottom = span or (self.top, self.bottom)
        region = self._coverage[top:bottom, x : x + self.thickness]
        region |= 255 * np.resize(np.array(pattern, np.uint8), len(region))[:, None]

    def draw_box(self, pattern: Sequence[int] = (1,)) -> None:
        """Print the four sides of the field."""
        for x, y in ((self.left, self.top), (self.right, self.bottom)):
            self.draw_row(y, pattern)
            self.draw_column(x, pattern)

    def draw_rounded_box(self, radius: int) -> None:
        """Print the sides of the field, with rounded corners."""
        inside = np.zeros_like(self._coverage)
        inside[self.top + radius : self.bottom - radius, self.left + radius : self.right - radius] = 1
        distance = cv2.distanceTransform(1 - inside, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
        self._coverage |= (255 * (self.thickness / 2 + 0.5 - np.abs(distance - radius)).clip(0, 1)).astype(np.uint8)

    def shade_field(self, transmittance: float) -> None:
        """Print a uniform tint inside the field."""
        region = self._sheet[self.top : self.bottom, self.left : self.right]
        region[:] = region * transmittance

    def crop(self, margins: tuple[int, int] = (4, 14), *, is_photo: bool = False) -> ImageArray:
        """Return the field with random `margins`, as a slightly rotated scan or as a photograph."""
        rng = self.rng
        palette = np.linspace((255, 255, 255), self.color, 256).astype(np.uint8)[:, None]
        sheet = cv2.multiply(self._sheet, cv2.applyColorMap(self._coverage, palette), scale=1 / 255)
        x = np.arange(self.left - self.sample(*margins), self.right + self.sample(*margins))
        position = np.linspace(-1, 1, len(x))
        rise = min(len(x) / 2 * rng.uniform(0, 0.026 if is_photo else 0.006), 18) * rng.choice((-1, 1))
        padding = round(abs(rise))
        y = np.arange(self.top - self.sample(*margins) - padding, self.bottom + self.sample(*margins) + padding)
        offsets = (y - y.mean())[:, None]
        source_x, source_y = x - 2 * rise / len(x) * offsets, y[:, None] + rise * position
        if is_photo:  # perspective, and a sheet that is not flat
            source_x += rng.uniform(-0.03, 0.03) * offsets
            source_y += rng.uniform(-0.05, 0.05) * offsets * position + rng.uniform(-3, 3) * position**2
        image = remap(np.asarray(sheet, np.uint8), source_x, source_y)
        if not is_photo:
            return image
        lighting = cv2.resize(rng.uniform(0.6, 1, (2, 4)), image.shape[1::-1])[..., None]
        photo = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.4, 0.9)) * lighting
        photo += rng.normal(0, rng.uniform(1, 4), lighting.shape)
        _, jpeg = cv2.imencode(".jpg", photo.clip(0, 255).astype(np.uint8), (cv2.IMWRITE_JPEG_QUALITY, 80))
        return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR), np.uint8)


def _render_box(form: Form, *, is_photo: bool = False) -> ImageArray:
    form.draw_box()
    return form.crop(is_photo=is_photo)


def _render_dashed_box(form: Form) -> ImageArray:
    form.draw_box([1] * form.sample(5, 12) + [0] * form.sample(3, 6))
    return form.crop()


def _render_baseline(form: Form, pattern: Sequence[int] = (1,), *, is_photo: bool = False) -> ImageArray:
    form.thickness = min(form.thickness, 2)
    form.draw_row(form.baseline + form.sample(-1, 6), pattern)
    return form.crop((0, 6), is_photo=is_photo)


def _render_dotted_baseline(form: Form, *, is_photo: bool = False) -> ImageArray:
    return _render_baseline(form, [1, 1] + [0] * form.sample(2, 5), is_photo=is_photo)


def _render_comb(form: Form, tick_height: int = 0, *, is_photo: bool = False) -> ImageArray:
    form.thickness = min(form.thickness, 2)
    if tick_height:
        form.draw_row(form.bottom)
    else:
        form.draw_box()
    for x in np.arange(form.left, form.right, form.rng.uniform(30, 56)):
        form.draw_column(round(x), span=(form.bottom - tick_height, form.bottom) if tick_height else None)
    return form.crop(is_photo=is_photo)


def _render_table(form: Form, *, is_photo: bool = False) -> ImageArray:
    form.write_neighbors(form.sample(-6, 2))
    for x, y in ((form.left, form.top), (form.right, form.bottom)):
        form.draw_row(y, span=(0, sys.maxsize))
        form.draw_column(x, span=(0, sys.maxsize))
    return form.crop((10, 34), is_photo=is_photo)


def _render_tall_box(form: Form) -> ImageArray:
    form.top, form.bottom = form.top - form.sample(10, 70), form.bottom + form.sample(10, 70)
    return _render_box(form)


def _render_neighbors(form: Form) -> ImageArray:
    form.write_neighbors(form.sample(-4, 4))
    return form.crop((14, 30))


def _render_rounded_box(form: Form) -> ImageArray:
    form.draw_rounded_box(form.sample(8, 18))
    return form.crop()


def _render_double_box(form: Form) -> ImageArray:
    form.draw_box()
    gap = form.thickness + form.sample(2, 4)
    form.left, form.top, form.right, form.bottom = form.left - gap, form.top - gap, form.right + gap, form.bottom + gap
    return _render_box(form)


def _render_character_boxes(form: Form) -> ImageArray:
    form.thickness = min(form.thickness, 2)
    width, gap = form.sample(34, 52), form.sample(5, 9)
    for x in range(form.left, form.right, width + gap):
        for side, y in ((x, form.top), (x + width, form.bottom)):
            form.draw_row(y, span=(x, x + width + form.thickness))
            form.draw_column(side)
    return form.crop()


def _render_squared_paper(form: Form) -> ImageArray:
    form.thickness, form.color, step = 1, (130, 150, 190), form.sample(20, 34)
    for y in range(form.baseline % step, form.bottom + HEIGHT, step):
        form.draw_row(y, span=(0, sys.maxsize))
    for x in range(form.sample(0, step), form.right + HEIGHT, step):
        form.draw_column(x, span=(0, sys.maxsize))
    return form.crop()


def _render_shaded_box(form: Form) -> ImageArray:
    form.shade_field(form.rng.uniform(0.7, 0.9))
    form.draw_box([1] * 12 + [0] * 4 + [1] * 2 + [0] * 4)
    return form.crop()


type FrameRenderer = Callable[[Form], ImageArray]

# The controls measure what resampling and the photograph's blur cost without any frame.
CONTROLS: dict[str, FrameRenderer] = {
    "scan, no frame": Form.crop,
    "photo, no frame": lambda form: form.crop(is_photo=True),
}
TUNED_FRAMES: dict[str, FrameRenderer] = {
    "box": _render_box,
    "dashed box": _render_dashed_box,
    "tall box": _render_tall_box,
    "baseline rule": _render_baseline,
    "dotted baseline": _render_dotted_baseline,
    "comb": _render_comb,
    "character boxes": _render_character_boxes,
    "comb ticks": lambda form: _render_comb(form, form.sample(10, 24)),
    "table with neighbors": _render_table,
    "neighbors only": _render_neighbors,
    "photo of box": lambda form: _render_box(form, is_photo=True),
}
# Do not tune the ink extraction on these: they estimate its accuracy on unseen forms.
HELD_OUT_FRAMES: dict[str, FrameRenderer] = {
    "rounded box": _render_rounded_box,
    "double box": _render_double_box,
    "shaded dash-dot box": _render_shaded_box,
    "squared paper": _render_squared_paper,
    "photo of table": lambda form: _render_table(form, is_photo=True),
    "photo of dotted baseline": lambda form: _render_dotted_baseline(form, is_photo=True),
}


def render_forms(images: Sequence[ImageArray], render: FrameRenderer) -> list[ImageArray]:
    """Put each RGB line into a frame. The previous line is its neighbor."""
    return [render(Form(image, images[index - 1], create_rng(0, "form", index))) for index, image in enumerate(images)]


def main(arguments: Sequence[str]) -> None:
    """Print a table with the CER for each frame type."""
    parser = Parser("benchmarks.forms", __doc__)
    parser.add_argument("--data", type=Path, required=True, help="a dataset directory that contains train and test")
    parser.add_argument("--split", choices=("train", "test"), default="test", help="train omits the held-out frames")
    parser.add_argument("--checkpoint", type=Path, default=get_bundled_checkpoint("recognizer"), metavar="DIR")
    parser.add_argument("--lines", type=parse_positive_int, metavar="N", help="a random subset (default: all lines)")
    options = parser.parse_args(arguments)
    if not (directory := options.data / options.split).is_dir():
        raise UserError(f"{directory}: no such directory; --data must name one dataset that contains {options.split}/")
    lines = shuffle_lines(load_labeled_lines(directory))[: options.lines]
    recognizer = CtcRecognizer.load(options.checkpoint)
    images, labels = [np.asarray(line.load_color_image()) for line in lines], [line.text for line in lines]
    unframed_cer = compute_cer(labels, recognizer.predict_images(images))
    groups = {
        "control": CONTROLS,
        "tuned": TUNED_FRAMES,
        "held out": HELD_OUT_FRAMES if options.split == "test" else {},
    }
    rows = [["Frame", "Group", "Lines", "CER", "Original lines", "Difference"]]
    for group, renderers in groups.items():
        for name, render in renderers.items():
            cer = compute_cer(labels, recognizer.predict_images(render_forms(images, render)))
            rows.append(
                [name, group, str(len(lines)), f"{cer:.1f}", f"{unframed_cer:.1f}", f"{cer - unframed_cer:+.1f}"]
            )
    print(format_markdown_table(rows))


if __name__ == "__main__":
    sys.exit(run_command(main))
