"""Parses ALTO and PAGE XML, and crops annotated lines from page images."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import PureWindowsPath
from typing import NamedTuple
from xml.etree.ElementTree import Element

import cv2
import numpy as np
import regex
from defusedxml import DefusedXmlException, ElementTree
from PIL import Image

from handwriting.datasets.formats.image_lookup import ImageFinder
from handwriting.datasets.labeled_line import InvalidRow, LabeledLine, Row
from handwriting.image.io import MAX_PAGE_MEGAPIXELS, open_image
from handwriting.image.ops import limit_height
from handwriting.types import ImageArray
from handwriting.utils.errors import UserError
from handwriting.utils.storage import FileRange, StoragePath, check_file_size

NO_POINTS = np.empty((0, 2))

_MAX_CROP_HEIGHT = 128  # no model or metric uses a higher resolution
_CROP_MARGIN_FRACTION = 0.06  # of a line's height, because outlines often clip diacritics
_UNITS_PER_INCH = {"mm10": 254, "inch1200": 1200}
_MIN_DOTS_PER_INCH = 100  # programs store 72 or 96 if the resolution is unknown
_NUMBER_PATTERN = re.compile(r"-?\d+(?:\.\d+)?")
_TRAILING_SOFT_HYPHEN = re.compile("\u00ad(?=\\s*$)")  # visible at the end of a line
_UNSPACED_SCRIPT_PAIR = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\u3000-\u303f\uff00-\uffef]{2}")


class TextLine(NamedTuple):
    """The label and geometry of one line on a page."""

    name: str
    text: str
    outline: np.ndarray  # (points, 2): x and y
    baseline: np.ndarray = NO_POINTS
    angle: float = 0  # the declared writing direction, in degrees clockwise


class Page(NamedTuple):
    """The annotated lines of one page image."""

    image_name: str
    lines: list[TextLine]
    size: np.ndarray = NO_POINTS  # (1, 2) in `unit`, if it is declared
    unit: str = "pixel"  # or "percent", or ALTO's "mm10" or "inch1200"


def _parse_points(*attributes: str | None) -> np.ndarray:
    numbers = _NUMBER_PATTERN.findall(" ".join(filter(None, attributes)))
    return np.array(numbers[: len(numbers) // 2 * 2], np.float64).reshape(-1, 2)


def _get_tag(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _parse_angle(element: Element, attribute: str, default: float) -> float:
    match = _NUMBER_PATTERN.search(element.get(attribute, ""))
    return float(match[0]) if match else default


def _find_line_elements(page: Element) -> Iterator[tuple[Element, float]]:
    """Yield each TextLine with its clockwise angle. Both formats store a counterclockwise angle on an ancestor."""
    stack = [(page, 0.0, 0.0)]
    while stack:
        element, rotation, reading_rotation = stack.pop()
        rotation = _parse_angle(element, "ROTATION", _parse_angle(element, "orientation", rotation))
        reading_rotation = _parse_angle(element, "readingOrientation", reading_rotation)
        if _get_tag(element) == "TextLine":
            yield element, -(rotation + reading_rotation)
        else:
            stack += [(child, rotation, reading_rotation) for child in reversed(element)]


def _parse_alto_line(line: Element, name: str, *, has_spaces: bool) -> TextLine:
    """`has_spaces` is false for a page without SP elements, in which each String is a whole word."""
    text = ""
    for child in line:
        tag, content = _get_tag(child), child.get("CONTENT", "")
        if tag == "String" and not (has_spaces or _UNSPACED_SCRIPT_PAIR.match(text[-1:] + content)):
            text += " "
        text += {"String": content, "SP": " ", "HYP": content or "-"}.get(tag, "")
    polygon = line.find("{*}Shape/{*}Polygon")
    outline = NO_POINTS if polygon is None else _parse_points(polygon.get("POINTS"))
    if len(outline) < 3 and len(box := _parse_points(*map(line.get, ("HPOS", "VPOS", "WIDTH", "HEIGHT")))) == 2:
        outline = box[0] + box[1] * [(0, 0), (1, 0), (1, 1), (0, 1)]
    return TextLine(name, text, outline, _parse_points(line.get("BASELINE")))


def _parse_page_shape(shape: Element | None) -> np.ndarray:
    if shape is None:
        return NO_POINTS
    return _parse_points(shape.get("points"), *(point.get(axis) for point in shape for axis in "xy"))


def _parse_page_text(element: Element) -> str:
    """Return the TextEquiv with the lowest index, or else the joined texts of the Word elements."""
    alternatives = sorted(element.findall("{*}TextEquiv"), key=lambda child: child.get("index", "").zfill(9))
    text = alternatives[0].findtext("{*}Unicode") if alternatives else None
    return text or " ".join(map(_parse_page_text, element.findall("{*}Word")))


def _parse_page_line(line: Element, name: str) -> TextLine:
    outline, baseline = _parse_page_shape(line.find("{*}Coords")), _parse_page_shape(line.find("{*}Baseline"))
    return TextLine(name, _parse_page_text(line), outline, baseline)


def _parse_xml(path: StoragePath) -> Element:
    check_file_size(path)
    try:
        return ElementTree.fromstring(FileRange(path).read())
    except DefusedXmlException:
        raise UserError(f"{path}: declares XML entities, which are unsafe to read; remove its DOCTYPE") from None
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UserError(f"{path}: not valid XML ({error}); export it again") from None


def _parse_pages(path: StoragePath) -> Iterator[Page]:
    """Yield the pages of an ALTO or PAGE file, and nothing for other XML, such as an export's METS file."""
    root = _parse_xml(path)
    pages = root.findall(".//{*}Page") if _get_tag(root) in ("alto", "PcGts") else []
    is_alto = _get_tag(root) == "alto"
    if is_alto and len(pages) > 1:
        raise UserError(f"{path}: has {len(pages)} pages for one image; export one file per page")
    for page in pages:
        has_spaces, lines = page.find(".//{*}SP") is not None, []
        for line_number, (element, angle) in enumerate(_find_line_elements(page), 1):
            name = element.get("ID" if is_alto else "id", str(line_number))
            line = (
                _parse_alto_line(element, name, has_spaces=has_spaces) if is_alto else _parse_page_line(element, name)
            )
            lines.append(line._replace(text=_TRAILING_SOFT_HYPHEN.sub("-", line.text), angle=angle))
        image_name = root.findtext(".//{*}fileName") if is_alto else page.get("imageFilename")
        size = _parse_points(*map(page.get, ("WIDTH", "HEIGHT") if is_alto else ("imageWidth", "imageHeight")))
        yield Page((image_name or "").strip(), lines, size, (root.findtext(".//{*}MeasurementUnit") or "pixel").strip())


def _compute_angle(outline: np.ndarray, baseline: np.ndarray, declared_angle: float) -> float:
    """Return the writing direction in degrees clockwise. A baseline's points may be in either order."""
    if len(baseline) < 2 or not (direction := baseline[-1] - baseline[0]).any():
        return declared_angle
    angle = math.degrees(math.atan2(direction[1], direction[0]))
    if math.cos(math.radians(angle - declared_angle)) > -0.5:
        return angle
    # A reversed baseline means upside-down writing only if, in that direction, it is in the outline's lower part.
    downward = np.array([-direction[1], direction[0]])
    depths = outline @ downward
    is_upside_down = 0.6 < ((baseline @ downward).mean() - depths.min()) / max(np.ptp(depths), 1e-6) < 0.95
    return angle if is_upside_down else angle + 180


def _compute_scale(page: Page, image: Image.Image, file: StoragePath) -> np.ndarray:
    """Return the pixels per `page.unit`, in x and y."""
    if page.unit == "percent":
        return np.asarray(np.array(image.size) / 100)
    if page.size.size and page.size.min() > 0:
        scale = np.asarray(image.size / page.size[0])
        if abs(scale[0] / scale[1] - 1) > 0.02:
            raise UserError(f"{file} differs in aspect ratio from the annotated page; use the original image")
        return scale
    if page.unit not in _UNITS_PER_INCH:
        return np.ones(2)
    resolution = np.array(image.info.get("dpi", (0, 0)), np.float64)
    if not resolution.min() >= _MIN_DOTS_PER_INCH:  # negated to catch NaN
        raise UserError(
            f"coordinates are in {page.unit}, but the Page has no size and {file} no resolution; "
            "add WIDTH and HEIGHT to the Page, or export in pixels"
        )
    return resolution / _UNITS_PER_INCH[page.unit]


def _crop_line(page_image: ImageArray, line: TextLine, scale: np.ndarray) -> ImageArray | None:
    """Rotate and crop `line`, masking neighboring lines with the paper color. Return None for an invalid outline."""
    outline, baseline, (page_height, page_width) = line.outline * scale, line.baseline * scale, page_image.shape[:2]
    if len(outline) < 3 or np.abs(outline / (page_width, page_height) - 0.5).max() > 0.55:
        return None
    matrix = cv2.getRotationMatrix2D((0, 0), _compute_angle(outline, baseline, line.angle), 1)
    outline = outline @ matrix[:, :2].T
    if np.ptp(outline, axis=0).min() < 3:
        return None
    margin = math.ceil(_CROP_MARGIN_FRACTION * np.ptp(outline[:, 1]))
    matrix[:, 2] = offset = margin - np.floor(outline.min(axis=0))
    size = (np.ceil(outline.max(axis=0)) + offset + margin).astype(int).tolist()
    crop = np.asarray(cv2.warpAffine(page_image, matrix, size, borderMode=cv2.BORDER_REPLICATE), np.uint8)
    mask, polygons = np.zeros(crop.shape[:2], np.uint8), [np.rint(outline + offset).astype(np.int32)]
    cv2.polylines(cv2.fillPoly(mask, polygons, (1,)), polygons, isClosed=True, color=(1,), thickness=2 * margin)
    crop[mask == 0] = np.median(crop[mask > 0][::7], axis=0)
    return limit_height(crop, _MAX_CROP_HEIGHT)


def _load_page_image(path: StoragePath, page: Page, finder: ImageFinder) -> tuple[ImageArray, np.ndarray]:
    """Return the BGR image and its scale. The image may also have the stem of the annotation file `path`."""
    names = (page.image_name, PureWindowsPath(page.image_name).name, path.stem)
    if not (file := next((match for name in names if (match := finder.find_images(path, [name])[0])), None)):
        raise UserError(f"there is no image {page.image_name or path.stem}; put it beside {path.name}")
    image = open_image(FileRange(file).read(), str(file), MAX_PAGE_MEGAPIXELS)
    scale = _compute_scale(page, image, file)
    return np.asarray(cv2.cvtColor(np.asarray(image.convert("RGB")), cv2.COLOR_RGB2BGR), np.uint8), scale


def crop_page_lines(path: StoragePath, page: Page, finder: ImageFinder) -> Iterator[Row]:
    """Yield a row for each line of `page`, which was parsed from the annotation file `path`."""
    try:
        page_image, scale = _load_page_image(path, page, finder)
    except UserError as error:
        yield from (InvalidRow(f"{path}, line {line.name}: {error}") for line in page.lines)
        return
    origin = f"{path} (lines cropped from pages)"
    for line in page.lines:
        source = f"{path}, line {line.name}"
        if (crop := _crop_line(page_image, line, scale)) is None:
            yield InvalidRow(f"{source}: has no outline on the page; segment it again", is_fatal=bool(line.text))
        else:
            encoded = cv2.imencode(".png", crop)[1].tobytes()
            yield LabeledLine(source, f"{path.stem}/{line.name}", line.text, "", encoded, origin=origin)


def read_page_xml(files: Sequence[StoragePath]) -> Iterator[Row]:
    """Yield the lines of ALTO and PAGE `files`."""
    finder = ImageFinder()
    for path in files:
        for page in _parse_pages(path):
            if page.lines:
                yield from crop_page_lines(path, page, finder)
