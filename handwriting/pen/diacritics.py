"""Position diacritics with random offsets, keeping each closest to its base letter and clear of other strokes."""

import cmath
import math

import numpy as np

from handwriting.pen.glyph import Glyph, Points, clamp
from handwriting.pen.layout import PositionedLetter, has_isolated_horn
from handwriting.pen.style import WriterStyle
from handwriting.unicode import (
    ACUTE,
    BAR,
    CEDILLA,
    CIRCUMFLEX,
    COMMA_ABOVE_RIGHT,
    DOT_ABOVE,
    DOT_BELOW,
    GRAVE,
    HOOK,
    HORN,
    MARKS_BELOW,
    OGONEK,
    TONES,
    get_written_marks,
)
from handwriting.utils.rng import sample_uniform

_ATTACHED_MARKS = (HORN, BAR, CEDILLA, OGONEK, COMMA_ABOVE_RIGHT)
MARKS_NOT_ABOVE = (*_ATTACHED_MARKS, *MARKS_BELOW)
_TONELESS_CHARACTERS = "cmnp,"  # they never carry a tone, and are short enough for one to be offset above them
_DIPHTHONGS = ("ai", "ao", "au", "ay", "eu", "oi", "ui", "uu")  # the tone is on the first letter in every orthography
_TYPICAL_ACCENT_LIFT = 0.53  # a larger lift increases the clearance between marks, but not the distance of a dot below
_MAX_DISTORTION_STDS = (1.8, 1.8, 1.8, 1.6, 1.6, 1.6)
_CANDIDATE_OFFSETS = (0j, -0.15, 0.15, -0.3, 0.15j, -0.15 + 0.3j, 0.15 + 0.3j, 0.45j, 0.7j, 1j, 1.4j)


def layout_diacritics(
    letters: list[PositionedLetter], style: WriterStyle, rng: np.random.Generator
) -> list[tuple[Glyph, Points]]:
    """Return the glyph and the positioned points of every mark on `letters`, including the dots of i and j."""
    marks_by_index = {index: marks for index, letter in enumerate(letters) if (marks := _get_marks(letter))}
    shapes = [[letter.points] for letter in letters]  # each base, followed by its marks once they are positioned
    # The dot of an i comes first, because a displaced dot would resemble part of another accent.
    for index in sorted(marks_by_index, key=lambda index: letters[index].base not in "ij"):
        letter = letters[index]
        obstacles = [points for letter_shapes in shapes[max(0, index - 2) : index + 3] for points in letter_shapes]
        has_successor = index + 1 < len(letters) and letters[index + 1].text_index == letter.text_index + 1
        shapes[index] += _position_marks(letter, letters[index + 1] if has_successor else None, obstacles, style, rng)
    return [
        (style.get_allograph(mark).glyph, points)
        for index, marks in marks_by_index.items()
        for mark, points in zip(marks, shapes[index][1:], strict=True)
    ]


def _get_marks(letter: PositionedLetter) -> str:
    marks = get_written_marks(letter.base, letter.marks)
    has_dot = letter.base in "ij" and all(mark in MARKS_NOT_ABOVE for mark in letter.marks)
    return marks + DOT_ABOVE if has_dot else marks


def _position_marks(
    letter: PositionedLetter,
    successor: PositionedLetter | None,
    obstacles: list[Points],
    style: WriterStyle,
    rng: np.random.Generator,
) -> list[Points]:
    """Return the points of each mark of `letter`. `successor` is the next character of the same word."""
    marks = _get_marks(letter)
    is_right_blocked = successor is not None and (successor.top > letter.top + 0.3 or bool(_get_marks(successor)))
    stacks_tones = style.stacks_tones or is_right_blocked
    center_x = sum(letter.upper_span) / 2
    x_offset = style.accent_x_offset + 0.08 * style.unsteadiness * sample_uniform(rng, -1, 1)
    x_offset *= min(1, 0.4 + letter.upper_span[1] - letter.upper_span[0]) * (0.3 if is_right_blocked else 1)
    top_anchor = complex(center_x + x_offset, letter.top + style.accent_lift)
    if style.looseness:
        top_anchor += style.looseness * complex(sample_uniform(rng, -0.15, 0.3), sample_uniform(rng, -0.1, 0.35))
    positioned: list[Points] = []
    for index, mark in enumerate(marks):
        points = _deform_mark(mark, style, rng)
        if mark in _ATTACHED_MARKS:
            positioned.append(points + (_find_attachment(mark, letter) + _sample_jitter(mark, letter, style, rng)))
            continue
        anchor, is_below = top_anchor, mark in MARKS_BELOW
        if is_below:
            lowest_point = letter.points.item(letter.points.imag.argmin())
            # Beside the descender of a y, a dot could belong to either neighbor, so it goes under the descender.
            anchor = lowest_point if lowest_point.imag < -0.4 else center_x + 0.4 * x_offset
            anchor -= (0.18 + min(style.accent_lift, _TYPICAL_ACCENT_LIFT)) * 1j
        elif CIRCUMFLEX in marks[:index] and mark in (ACUTE, GRAVE, HOOK) and not stacks_tones:
            anchor = top_anchor + (0.42 - 0.24j) * style.accent_size - 0.1j
        if mark in TONES:
            anchor += _sample_tone_offset(letter, successor, style, rng) * (0.5 if mark == DOT_BELOW else 1)
        clearance = style.stroke_width + (0.2 if mark in (DOT_BELOW, DOT_ABOVE) else 0.16)
        if mark != DOT_BELOW:
            clearance += 0.35 * max(0, style.accent_lift - _TYPICAL_ACCENT_LIFT)
        if HORN in marks and style.looseness > 0:  # jitter moves the horn toward the tone mark
            clearance += 0.08
        points = _avoid_collision(points + anchor, np.concatenate(obstacles + positioned), clearance, is_below=is_below)
        if not is_below and index < len(marks) - 1:
            top_anchor = complex(points.real.sum() / len(points), points.imag.max() + 0.12)
        positioned.append(points)
    return positioned


def _deform_mark(mark: str, style: WriterStyle, rng: np.random.Generator) -> Points:
    allograph, jitter_stds = style.get_allograph(mark), (0.6 * style.unsteadiness,) * 3 + (0.5,) * 3
    terms = zip(allograph.writer_bias, jitter_stds, rng.standard_normal(6).tolist(), _MAX_DISTORTION_STDS, strict=False)
    size, stretch, rotation, width, height, shear = [
        clamp(0.7 * bias + std * jitter, -limit, limit) for bias, std, jitter, limit in terms
    ]
    width_factor, height_factor = math.exp(0.22 * style.looseness * width), math.exp(0.18 * style.looseness * height)
    x_scale = 1.0
    y_scale = 1.0 if mark in (HOOK, HORN, CEDILLA, OGONEK) else style.accent_height  # flattened, these are ambiguous
    if mark == GRAVE:
        x_scale, y_scale = 1 + 0.3 * style.flatness, y_scale * (1 - 0.7 * style.flatness)
    if mark == CIRCUMFLEX:
        x_scale = 1 - 0.25 * style.haste
        y_scale *= x_scale

    def transform_point(point: complex) -> complex:
        x = point.real * (1 + 0.12 * stretch) * width_factor + 0.1 * style.looseness * shear * point.imag
        return complex(x * x_scale, point.imag * height_factor * y_scale)

    # The transform is linear, so it is enough to apply it to the two basis vectors.
    basis, points = cmath.rect(style.accent_size * (1 + 0.1 * size), 0.09 * rotation), allograph.glyph.points
    return np.asarray(points.real * transform_point(basis) + points.imag * transform_point(1j * basis))


def _find_attachment(mark: str, letter: PositionedLetter) -> complex:
    """Return the point of `letter` at which one of _ATTACHED_MARKS is anchored."""
    points = letter.points
    if mark == HORN:
        return complex(points[(points.real + 2.5 * points.imag).argmax()])
    if mark == CEDILLA:
        return complex(points[np.argmin(points.imag)])
    if mark == OGONEK:
        return complex(points[(points.real - 2.5 * points.imag).argmax()])
    if mark == COMMA_ABOVE_RIGHT:
        return complex(points.real[points.imag > 0.8 * letter.top].max() + 0.42, max(letter.top, 1.9))
    bar_y = letter.top * (0.74 if letter.base.islower() else 0.5)
    stem_x = points[np.abs(points.imag - bar_y) < 0.12].real
    if not stem_x.size:
        return complex(letter.left, bar_y)
    return complex(stem_x.max() if letter.base.islower() else stem_x.min(), bar_y)


def _sample_jitter(mark: str, letter: PositionedLetter, style: WriterStyle, rng: np.random.Generator) -> complex:
    """Return the offset of an attached mark from its anchor. A horn moves up and left, but stays on the right side."""
    if has_isolated_horn(letter.base, letter.marks):
        return 0.06 + 0.11j  # just outside the outline
    if mark not in (HORN, BAR) or not style.looseness:
        return 0
    jitter = style.looseness * complex(sample_uniform(rng, -0.2, 0.08), sample_uniform(rng, -0.12, 0.2))
    if mark == BAR:
        return jitter
    bias = min(1, 2 * style.looseness) * clamp(0.5 + 0.3 * style.get_allograph(mark).writer_bias[6], 0, 0.8)
    return bias * (-0.25 + 0.3j) + jitter


def _sample_tone_offset(
    letter: PositionedLetter, successor: PositionedLetter | None, style: WriterStyle, rng: np.random.Generator
) -> float:
    """Return the rightward offset of a tone mark. It is 0 if the tone could be attributed to `successor`."""
    if successor is None or successor.base in _TONELESS_CHARACTERS:
        return max(style.tone_lag, min(0.7 * style.size_decay, 0.4 * style.word_gap)) * sample_uniform(rng, 0.4, 1)
    is_diphthong = letter.base + successor.base in _DIPHTHONGS and not successor.marks
    return 0.8 * style.size_decay * rng.random() if is_diphthong and style.looseness else 0


def _avoid_collision(points: Points, obstacles: Points, clearance: float, *, is_below: bool) -> Points:
    """Shift `points` by the first candidate offset that gives `clearance`, or else by the one that gives the most."""
    best_points, best_distance = points, -1.0
    for offset in _CANDIDATE_OFFSETS:
        shifted = points + (offset.conjugate() if is_below else offset) if offset else points
        if (distance := np.minimum.reduce(np.abs(shifted[:, None] - obstacles), axis=None)) >= clearance:
            return shifted
        if distance > best_distance:
            best_points, best_distance = shifted, distance
    return best_points
