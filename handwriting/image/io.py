"""Decodes user-supplied images within a size limit, and detects negatives, blank images and whole pages."""

import io
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from handwriting.image.ops import limit_height
from handwriting.utils.errors import UserError

MAX_MEGAPIXELS = 25
MAX_PAGE_MEGAPIXELS = 80
MAX_ASPECT_RATIO = 200

# An allowlist, because Pillow would execute an EPS file.
_SUFFIXES_BY_FORMAT = {
    "JPEG": (".jpg", ".jpeg"),
    "PNG": (".png",),
    "TIFF": (".tif", ".tiff"),
    "BMP": (".bmp",),
    "WEBP": (".webp",),
    "GIF": (".gif",),
    "JPEG2000": (".jp2",),
    "PPM": (".pnm", ".pbm", ".pgm", ".ppm"),
}
IMAGE_SUFFIXES = tuple(suffix for suffixes in _SUFFIXES_BY_FORMAT.values() for suffix in suffixes)

_MAX_BLANK_CONTRAST = 16  # gray levels
_MIN_PAGE_HEIGHT = 160
_MIN_PAGE_COMPONENTS = 30


def is_image_name(name: str) -> bool:
    """Return whether a file name has the suffix of a supported image format."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def _flatten_alpha(image: Image.Image) -> Image.Image:
    """Composite on white, or on black if the image is light ink on a transparent background."""
    image = image.convert("RGBA")
    gray, alpha = np.asarray(image.convert("LA")).reshape(-1, 2).T
    is_light_ink = np.median(alpha) < 128 and alpha.any() and gray[alpha >= alpha.max() / 2].min() > 160
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_light_ink else "white"), image)


def _convert_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale by the bit depth in use, because scanners often store 10 or 12 bits in a 16-bit file."""
    intensities = np.nan_to_num(np.asarray(image, np.float64)).clip(0)
    bit_depth = int(intensities.max()).bit_length()
    return Image.fromarray((intensities * (255 if bit_depth <= 1 else 2.0 ** min(0, 8 - bit_depth))).astype(np.uint8))


def standardize_image(image: Image.Image, source: str, max_megapixels: int = MAX_MEGAPIXELS) -> Image.Image:
    """Apply the EXIF orientation and return an opaque 8-bit image. `source` names it in error messages."""
    if image.width * image.height > max_megapixels * 1e6 or image.width > MAX_ASPECT_RATIO * image.height:
        raise UserError(
            f"{source}: {image.width}x{image.height} exceeds the limit of {max_megapixels} megapixels "
            f"or the aspect ratio of {MAX_ASPECT_RATIO}:1; crop it or scale it down"
        )
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":
        return _convert_to_8_bits(image)
    if image.mode == "LAB":
        return image.getchannel("L")
    return _flatten_alpha(image) if image.has_transparency_data else image


def open_image(file: bytes | Path, source: str, max_megapixels: int = MAX_MEGAPIXELS) -> Image.Image:
    """Decode and standardize an image, or raise a `UserError` that names `source`."""
    try:
        with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=[*_SUFFIXES_BY_FORMAT]) as image:
            return standardize_image(image, source, max_megapixels)
    except Image.DecompressionBombError, Image.DecompressionBombWarning:  # the latter if warnings are errors
        raise UserError(f"{source}: exceeds the limit of {max_megapixels} megapixels; crop or scale it down") from None
    except (OSError, SyntaxError, ValueError) as error:
        cause = "not an image file" if isinstance(error, UnidentifiedImageError) else getattr(error, "strerror", None)
        raise UserError(f"{source}: unreadable image ({cause or error}); replace or remove it") from None


def _is_light_on_dark(pixels: np.ndarray) -> bool:
    darkest, background, lightest = np.percentile(pixels, (0.3, 50, 99.7))
    return bool(background < 128 and lightest - background > 2 * (background - darkest) + 20)


def _find_light_areas(gray: np.ndarray) -> np.ndarray:
    """Return a mask of the light regions that are not strokes: margins along an edge, and glare."""
    is_light = (gray > (np.median(gray) + gray.max()) / 2).astype(np.uint8)
    region_count, regions = cv2.connectedComponents(is_light)
    short_side = min(gray.shape)
    is_area = np.zeros(region_count, bool)
    for edge in (regions[0], regions[-1], regions[:, 0], regions[:, -1]):
        is_area |= np.bincount(edge, minlength=region_count) > 0.6 * short_side
    is_area[regions[cv2.erode(is_light, np.ones((max(9, short_side // 3),) * 2, np.uint8)) > 0]] = True
    is_area[0] = False
    return np.asarray(cv2.dilate(is_area[regions].astype(np.uint8), np.ones((5, 5), np.uint8)) > 0)


def invert_if_negative(image: Image.Image) -> Image.Image:
    """Invert `image` if it shows light strokes on a dark background with dark edges."""
    gray = np.asarray(image.convert("L"))
    if np.median(np.concatenate([gray[0], gray[-1], gray[:, 0], gray[:, -1]])) >= 128 or not _is_light_on_dark(gray):
        return image
    remainder = gray[~_find_light_areas(gray)]
    is_negative = not remainder.size or np.ptp(remainder) < _MAX_BLANK_CONTRAST or _is_light_on_dark(remainder)
    return ImageOps.invert(image.convert("RGB")) if is_negative else image


def _is_blank(gray: np.ndarray) -> bool:
    """Return whether local contrast never exceeds that of paper texture and lighting."""
    small = limit_height(gray, 64).astype(np.float32)
    contrast = np.abs(cv2.blur(small, (2, 2)) - cv2.blur(small, (15, 15), borderType=cv2.BORDER_REPLICATE))
    peak = contrast.max()
    return bool(peak < _MAX_BLANK_CONTRAST and peak < max(5, 9 * np.median(contrast)))


def is_page(gray: np.ndarray) -> bool:
    """Return whether the letters in a (height, width) image extend vertically over many letter heights."""
    if len(gray) < _MIN_PAGE_HEIGHT or gray.shape[1] > 6 * len(gray):
        return False
    small = limit_height(gray, 1000)
    strokes = cv2.morphologyEx(small, cv2.MORPH_BLACKHAT, np.ones((len(small) // 20 + 5,) * 2, np.uint8))
    _, ink_mask = cv2.threshold(strokes, 0, 1, cv2.THRESH_BINARY | cv2.THRESH_OTSU)
    _, _, stats, centers = cv2.connectedComponentsWithStats(ink_mask)
    heights, areas, centers = stats[1:, cv2.CC_STAT_HEIGHT], stats[1:, cv2.CC_STAT_AREA], centers[1:]
    if len(areas) < _MIN_PAGE_COMPONENTS:
        return False
    letter_height = np.quantile(
        heights, 0.5, weights=np.where(heights > 3, areas**0.5, 0) + 1e-6, method="inverted_cdf"
    )
    letters = centers[(heights > letter_height / 2) & (heights < 3 * letter_height) & (heights > 3)]
    if len(letters) < _MIN_PAGE_COMPONENTS or len(small) < 8 * letter_height:  # a line crop may include its neighbors
        return False
    strips = np.array_split(letters[np.argsort(letters[:, 0]), 1], 3)  # measured in strips, because a line may slope
    return bool(np.median([np.ptp(np.percentile(strip, (15, 85))) for strip in strips]) > 4 * letter_height)


def describe_line_defect(gray: np.ndarray) -> str:
    """Return a message if a dark-on-light image is blank or a whole page, and else ""."""
    if is_page(gray):
        return "shows several lines of writing; crop it to one line, or provide its ALTO or PAGE file"
    return "shows no writing; replace it with a line of writing" if _is_blank(gray) else ""


type ImageSource = str | Path | Image.Image | np.ndarray


def load_image(source: ImageSource, name: str) -> Image.Image:
    """Return the standardized image of a path, PIL image or array. Errors call the last two `name`."""
    if isinstance(source, str | Path):
        return open_image(Path(source), str(source))
    if isinstance(source, np.ndarray):
        array = source[..., 0] if source.shape[2:] == (1,) else source
        is_gray = array.ndim == 2 and array.dtype.kind in "biuf"
        is_color = array.shape[2:] in ((3,), (4,)) and array.dtype == np.uint8
        if not array.size or not (is_gray or is_color):
            raise UserError(
                f"{name}: array of shape {source.shape} and dtype {source.dtype}; "
                "expected (height, width) intensities, or uint8 (height, width, 3 or 4)"
            )
        source = Image.fromarray(array if array.dtype == np.uint8 else array.astype(np.float32))
    return standardize_image(source, name)
