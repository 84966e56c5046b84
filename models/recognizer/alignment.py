"""Forced alignment: the position of each character of a label in its normalized line, from the best CTC path."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from handwriting.image.normalization import MIDDLE_ROW
from handwriting.image.ops import INK_THRESHOLD
from handwriting.types import InkMask
from handwriting.unicode import decompose, split_letter
from models.batching import pad_rows
from models.recognizer.ctc import CtcOutput, CtcRecognizer

MAX_ALIGNMENT_COST = 5  # nats per symbol; a label that belongs to another image costs more

_UNKNOWN_SCORE = -2.0  # the log-probability, in every frame, of a symbol that the recognizer lacks
_MIN_SCORE = -14.0
_IMPOSSIBLE_SCORE = -1e9
_BODY_ROWS = slice(MIDDLE_ROW - 8, MIDDLE_ROW + 12)
_MAX_OFFSET_PIXELS = 12


class Alignment(NamedTuple):
    """A line's alignment. The center of a space is the column that best separates its two words."""

    centers: np.ndarray  # (characters,) in pixels
    cost: float  # nats per symbol; very large if the line is too narrow for its label


def _find_symbol_frames(output: CtcOutput, labels: Sequence[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Run Viterbi. Return the mean frame of each symbol (batch, symbols) and each path's score. Unknown ids are -1."""
    log_probabilities, frame_counts = output
    device = log_probabilities.device
    symbols = pad_rows([torch.tensor(label) for label in labels]).to(device)
    states = functional.pad(torch.stack([torch.zeros_like(symbols), symbols], dim=2).flatten(1), (0, 1))
    scores = log_probabilities.clamp(min=_MIN_SCORE).take_along_dim(states.clamp(min=0)[None], dim=2)
    scores = scores.masked_fill(states < 0, _UNKNOWN_SCORE)  # (frames, batch, states)
    is_padding = torch.arange(len(scores), device=device)[:, None] >= torch.tensor(frame_counts, device=device)
    blank_only_scores = torch.where(states == 0, 0, _IMPOSSIBLE_SCORE)
    scores = torch.where(is_padding[..., None], blank_only_scores, scores)
    scores = torch.cat([scores, blank_only_scores[None]])  # so that every path ends in the last blank
    skip_scores = torch.where((states != states.roll(2, 1)) | (states < 0), 0, _IMPOSSIBLE_SCORE)
    path_scores = functional.pad(scores[0, :, :2], (0, states.shape[1] - 2), value=_IMPOSSIBLE_SCORE)
    moves: list[Tensor] = []
    for frame_scores in scores[1:]:
        padded = functional.pad(path_scores, (2, 0), value=_IMPOSSIBLE_SCORE)
        best, move = torch.stack([path_scores, padded[:, 1:-1], padded[:, :-2] + skip_scores], dim=2).max(dim=2)
        path_scores = best + frame_scores
        moves.append(move)
    path = [torch.tensor([[2 * len(label)] for label in labels], device=device)]
    for move in reversed(moves):
        path.append((path[-1] - move.gather(1, path[-1])).clamp(min=0))
    path_states = torch.cat(path[::-1], dim=1)  # (batch, frames)
    frames = torch.arange(path_states.shape[1], device=device).expand_as(path_states) + 0.5
    mean_frames = torch.zeros_like(path_scores).scatter_reduce(1, path_states, frames, "mean", include_self=False)
    return mean_frames[:, 1::2].cpu().numpy(), path_scores.gather(1, path[0])[:, 0].cpu().numpy()


def _snap_to_ink(centers: np.ndarray, ink_mask: InkMask, text: str) -> np.ndarray:
    """Return `centers` with each space in the emptiest column of its gap, and without their mean offset.

    Each recognizer emits symbols at its own offset from the letters' centers, which is estimated from the word extents.
    """
    column_ink = ink_mask.sum(axis=0, dtype=np.uint16).astype(np.float32)[None]
    profile = (cv2.GaussianBlur(column_ink, (7, 1), 1) + 0.2 * cv2.GaussianBlur(column_ink, (41, 1), 8))[0]
    spaces = np.array([index for index, character in enumerate(text[:-1]) if character == " " and index], np.intp)
    cuts = []
    columns = centers.astype(int)
    for left, right in zip(columns[spaces - 1].tolist(), columns[spaces + 1].tolist(), strict=True):
        window = profile[left : max(right, left + 1)]
        min_indices = np.flatnonzero(window <= window.min() + 1)
        cuts.append(left + min_indices[len(min_indices) // 2])
    if len(ink_columns := np.flatnonzero(ink_mask[_BODY_ROWS].max(axis=0) >= INK_THRESHOLD)):
        splits = np.searchsorted(ink_columns, np.array(cuts, np.intp))
        word_starts = ink_columns[np.append(0, splits).clip(max=len(ink_columns) - 1)]
        word_centers = (word_starts + ink_columns[np.append(splits, 0) - 1]) / 2
        offsets = word_centers - (centers[np.append(0, spaces + 1)] + centers[np.append(spaces, 0) - 1]) / 2
        centers = centers + offsets.clip(-_MAX_OFFSET_PIXELS, _MAX_OFFSET_PIXELS).sum() / (len(offsets) + 0.5)
    centers[spaces] = cuts
    return centers.clip(0, ink_mask.shape[1] - 1)


def align_output(
    recognizer: CtcRecognizer, output: CtcOutput, ink_masks: Sequence[InkMask], texts: Sequence[str]
) -> list[Alignment]:
    """Align each of `texts` with its line, given the `output` of `recognizer.score_normalized(ink_masks)`."""
    labels = [[recognizer.symbol_ids.get(symbol, -1) for symbol in decompose(text)] for text in texts]
    alignments = []
    for ink_mask, text, frames, score in zip(ink_masks, texts, *_find_symbol_frames(output, labels), strict=True):
        symbol_counts = np.array([len(split_letter(character)) for character in text])
        frame_sums = np.add.reduceat(frames[: symbol_counts.sum()], symbol_counts.cumsum() - symbol_counts)
        centers = frame_sums / symbol_counts * recognizer.frame_width
        centers = _snap_to_ink(centers.clip(0, ink_mask.shape[1] - 1), ink_mask, text)
        alignments.append(Alignment(centers, float(-score / symbol_counts.sum())))
    return alignments


@torch.inference_mode()
def align_lines(recognizer: CtcRecognizer, ink_masks: Sequence[InkMask], texts: Sequence[str]) -> list[Alignment]:
    """Align each of `texts` with its line in `ink_masks`, which are 64 px high."""
    return align_output(recognizer, recognizer.score_normalized(ink_masks), ink_masks, texts)
