"""The fully convolutional recognizer network, and its input: lines packed side by side, which avoids padding."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from handwriting.image.ops import HEIGHT
from handwriting.types import InkMask
from models.device import compile_in_training

FRAME_PIXELS = 4
_DILATIONS = (1, 2, 4, 8)
# No layer's kernel spans a gap, and every layer's output is zeroed in the gaps, so lines cannot affect each other.
GAP_WIDTH = max(_DILATIONS) * FRAME_PIXELS
_STRIP_WIDTH_MULTIPLE = 256  # oneDNN caches tens of megabytes per input shape, so there are few distinct widths


class PackedLines(NamedTuple):
    """Lines in one strip. `starts` and `widths` are in pixels, and multiples of FRAME_PIXELS."""

    strip: Tensor  # (1, 1, height, width) in [0, 1]
    starts: np.ndarray
    widths: np.ndarray
    texts: Sequence[str] = ()

    @property
    def frame_counts(self) -> list[int]:
        """The number of output frames of each line."""
        return [width // FRAME_PIXELS for width in self.widths.tolist()]

    def build_inputs(self) -> tuple[Tensor, ...]:
        """Return the arguments of `ConvolutionalRecognizer.forward`, on the strip's device."""
        strip_frame_count = self.strip.shape[-1] // FRAME_PIXELS
        first_frames = self.starts // FRAME_PIXELS
        edges = np.zeros(strip_frame_count + 1, np.float32)
        edges[first_frames], edges[first_frames + self.frame_counts] = 1, -1
        frame_indices = (np.arange(max(self.frame_counts))[:, None] + first_frames) % strip_frame_count
        arrays = edges.cumsum()[:-1], frame_indices
        return self.strip, *(torch.from_numpy(array).to(self.strip.device, non_blocking=True) for array in arrays)


def round_up_to_frames(widths: np.ndarray) -> np.ndarray:
    """Round `widths` up to multiples of FRAME_PIXELS."""
    return np.asarray(np.ceil(widths / FRAME_PIXELS) * FRAME_PIXELS, np.int64)


def pack_lines(ink_masks: Sequence[InkMask], max_width: float, device: torch.device) -> Iterator[PackedLines]:
    """Yield strips of up to `max_width` pixels that hold `ink_masks` in order. A wider line gets a strip of its own."""
    all_widths = round_up_to_frames(np.array([ink_mask.shape[1] for ink_mask in ink_masks]))
    first_index = 0
    while first_index < len(ink_masks):
        ends = (all_widths[first_index:] + GAP_WIDTH).cumsum()
        count = max(1, int(np.searchsorted(ends, max_width, "right")))
        widths = all_widths[first_index : first_index + count]
        starts = ends[:count] - widths - GAP_WIDTH
        # Wide strips are rounded to four widths per doubling.
        multiple = max(_STRIP_WIDTH_MULTIPLE, 2 ** (int(ends[count - 1]).bit_length() - 3))
        strip_width = -(-ends[count - 1] // multiple) * multiple
        columns = np.zeros((strip_width, len(ink_masks[0])), np.uint8)
        for ink_mask, start in zip(ink_masks[first_index : first_index + count], starts.tolist(), strict=True):
            columns[start : start + ink_mask.shape[1]] = ink_mask.T
        yield PackedLines(torch.from_numpy(columns).to(device).T.contiguous()[None, None] / 255, starts, widths)
        first_index += count


def build_conv_block(
    in_channels: int,
    out_channels: int,
    kernel_size: int | tuple[int, int] = 3,
    stride: int | tuple[int, int] = 1,
    padding: int | tuple[int, int] = 1,
    dilation: int | tuple[int, int] = 1,
) -> nn.Sequential:
    """Return a convolution followed by batch normalization and ReLU."""
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class ConvolutionalNetwork(nn.Module):
    """A 2-D stem that reduces the rows to one, then residual blocks of dilated 1-D convolutions."""

    def __init__(
        self, channels: tuple[int, int, int], width: int, block_count: int, dropout: float, class_count: int
    ) -> None:
        super().__init__()
        first, second, third = channels
        self.stem = nn.ModuleList(
            [
                build_conv_block(1, first, 2 * FRAME_PIXELS, stride=FRAME_PIXELS, padding=FRAME_PIXELS // 2),
                build_conv_block(first, first),
                build_conv_block(first, first),
                build_conv_block(first, second, stride=(2, 1)),
                build_conv_block(second, second),
                build_conv_block(second, third, stride=(2, 1)),
                build_conv_block(third, width, (HEIGHT // 16, 1), padding=0),
            ]
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(
                build_conv_block(width, 2 * width, (1, 3), padding=(0, dilation), dilation=(1, dilation)),
                nn.Conv2d(2 * width, width, 1),
                nn.Dropout(dropout),
            )
            for dilation in (_DILATIONS[index % len(_DILATIONS)] for index in range(block_count))
        )
        self.norm = nn.BatchNorm2d(width)
        self.classify = nn.Linear(width, class_count)

    @override
    @compile_in_training
    def forward(self, strip: Tensor, frame_mask: Tensor) -> Tensor:
        """Return log-probabilities (frames, classes) for `strip` (1, 1, 64, width) and `frame_mask` (frames,)."""
        # On a CPU, the backward pass of a single wide image is far slower with channels last.
        memory_format = torch.contiguous_format if self.training and strip.is_cpu else torch.channels_last
        features = strip * frame_mask.repeat_interleave(FRAME_PIXELS)
        for layer in self.stem:
            output = layer(features).contiguous(memory_format=memory_format)
            features = (features + output if output.shape == features.shape else output) * frame_mask.to(output.dtype)
        for block in self.blocks:
            features = features + block(features) * frame_mask.to(features.dtype)
        return functional.log_softmax(self.classify(self.norm(features)[0, :, 0].T).float(), dim=1)
