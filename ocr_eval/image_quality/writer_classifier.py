"""A writer classifier that uses only the shape of the strokes, not their size, width or color."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from skimage.morphology import skeletonize
from torch import Tensor, nn
from torch.nn import functional

from handwriting.image.normalization import deskew
from handwriting.image.ops import resize_to_height, scale_to_extent
from handwriting.types import InkMask

_DIRECTION_BINS = 12
_HINGE_LEG_LENGTHS = (3, 6, 12)  # in contour points
_L2_PENALTY = 0.01


def normalize_strokes(ink_mask: InkMask) -> InkMask:
    """Deskew, scale the middle 80% of the ink to a height of 26 pixels, and redraw the skeleton at a fixed width."""
    skeleton = skeletonize(resize_to_height(scale_to_extent(deskew(ink_mask), 26, 36), 128) > 96).astype(np.uint8)
    strokes = cv2.dilate(255 * skeleton, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5)))
    return np.where(resize_to_height(np.asarray(strokes, np.uint8), 64) > 127, 255, 0).astype(np.uint8)


def _extract_hinge_features(ink_mask: InkMask) -> Tensor:
    """Return Bulacu and Schomaker's hinge feature: histograms of the direction pairs at each contour point."""
    contours = [
        points[:, 0, 0] + 1j * points[:, 0, 1]
        for points in cv2.findContours(ink_mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]
    ]
    histograms = np.zeros((len(_HINGE_LEG_LENGTHS), _DIRECTION_BINS, _DIRECTION_BINS), np.float32)
    for histogram, leg_length in zip(histograms, _HINGE_LEG_LENGTHS, strict=True):
        for contour in contours:
            if len(contour) >= 2 * leg_length:
                angles = np.angle([np.roll(contour, offset) - contour for offset in (leg_length, -leg_length)])
                bins = np.round(angles / (2 * np.pi) * _DIRECTION_BINS).astype(int) % _DIRECTION_BINS
                np.add.at(histogram, tuple(bins), 1)
    return torch.from_numpy(np.sqrt(histograms / histograms.sum(axis=(1, 2), keepdims=True).clip(1)).ravel())


class HingeClassifier:
    """Class-balanced logistic regression on the hinge features of `normalize_strokes` outputs."""

    def __init__(self, ink_masks: Sequence[InkMask], writer_indices: Sequence[int]) -> None:
        features, targets = torch.stack(list(map(_extract_hinge_features, ink_masks))), torch.tensor(writer_indices)
        self._mean = features.mean(dim=0)
        self._std = (features - self._mean).std()
        self._linear = nn.Linear(features.shape[1], max(writer_indices) + 1)
        optimizer = torch.optim.LBFGS(self._linear.parameters(), max_iter=200, line_search_fn="strong_wolfe")

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            cross_entropy = functional.cross_entropy(self._compute_logits(features), targets, 1 / targets.bincount())
            loss: Tensor = cross_entropy + _L2_PENALTY * self._linear.weight.square().sum()
            loss.backward()  # type: ignore[no-untyped-call]
            return loss

        optimizer.step(compute_loss)  # type: ignore[no-untyped-call]

    def _compute_logits(self, features: Tensor) -> Tensor:
        logits: Tensor = self._linear((features - self._mean) / self._std)
        return logits

    def predict_writer(self, ink_mask: InkMask) -> int:
        """Return the most probable of the `writer_indices` that the classifier was trained on."""
        return int(self._compute_logits(_extract_hinge_features(ink_mask)).argmax())
