"""Padding of variable-length inputs into tensors, and the choice of batches for inference."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from handwriting.types import InkMask
from handwriting.utils.errors import UserError

OUT_OF_MEMORY_MESSAGE = "the GPU has too little free memory for this model; use fewer --workers, or --device cpu"


def stack_ink(ink_masks: Sequence[InkMask], multiple: int, device: torch.device | str = "cpu") -> Tensor:
    """Return (batch, channels, height, width) in [0, 1], padded on the right to a width divisible by `multiple`.

    Ink masks give one channel, and inverted RGB images three.
    """
    width = -(-max(ink_mask.shape[1] for ink_mask in ink_masks) // multiple) * multiple
    batch = np.zeros((len(ink_masks), np.atleast_3d(ink_masks[0]).shape[2], len(ink_masks[0]), width), np.uint8)
    for row, ink_mask in zip(batch, ink_masks, strict=True):
        row[:, :, : ink_mask.shape[1]] = np.atleast_3d(ink_mask).transpose(2, 0, 1)
    return torch.from_numpy(batch).to(device) / 255


def convert_to_ink_mask(coverage: Tensor) -> InkMask:
    """Convert `coverage` in [0, 1] to a uint8 array of the same shape."""
    return (coverage.float().clamp(0, 1) * 255).round().to("cpu", torch.uint8).numpy()


def build_length_mask(lengths: Sequence[int] | Tensor, size: int) -> Tensor:
    """Return a mask (batch, size) that is true at the first `lengths[row]` positions of each row."""
    counts = torch.as_tensor(lengths)
    return torch.arange(size, device=counts.device) < counts[:, None]


def pad_rows(rows: Sequence[Tensor], value: float = 0) -> Tensor:
    """Stack `rows`, padding the end of their first dimension with `value`."""
    return pad_sequence(list(rows), batch_first=True, padding_value=value)


def group_by_size(sizes: Sequence[int], batch_size: int) -> list[list[int]]:
    """Return the indices of `sizes` in batches of similar size, which minimizes padding."""
    order = sorted(range(len(sizes)), key=sizes.__getitem__)
    return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]


class AdaptiveBatcher:
    """Processes items in batches of `size`, and permanently halves `size` whenever the GPU runs out of memory."""

    def __init__(self, size: int) -> None:
        self.size = size

    def map[Item, Result](
        self, process_batch: Callable[[Sequence[Item]], Sequence[Result]], items: Sequence[Item]
    ) -> list[Result]:
        """Return the result of `process_batch` for each of `items`, in order."""
        results: list[Result] = []
        while batch := items[len(results) : len(results) + self.size]:
            try:
                results += process_batch(batch)
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise UserError(OUT_OF_MEMORY_MESSAGE) from None
                self.size = len(batch) // 2
        return results
