"""Converts text to token ids. A token may consist of several ids, whose embeddings are summed."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from handwriting.unicode import decompose, split_letter
from models.batching import build_length_mask, pad_rows

_IDS_PER_CHARACTER = 3  # a base letter and at most two marks
_BYT5_OFFSET = 3
_BYT5_VOCABULARY_SIZE = 384


class Tokenizer:
    """Assigns ids to UTF-8 bytes as ByT5 does ("bytes"), to characters ("letters"), or to bases and marks ("parts")."""

    def __init__(self, scheme: Literal["bytes", "letters", "parts"], alphabet: str) -> None:
        self._scheme = scheme
        self._alphabet = alphabet
        if scheme == "parts":
            self._ids = {symbol: index for index, symbol in enumerate(sorted(set(decompose(alphabet))), 1)}
        else:
            self._ids = {character: index for index, character in enumerate(alphabet)}
        self.vocabulary_size = _BYT5_VOCABULARY_SIZE if scheme == "bytes" else len(self._ids) + 1
        self._pad_id = len(self._ids) if scheme == "letters" else 0

    @property
    def vocabulary(self) -> list[str]:
        """The name of each id."""
        if self._scheme == "bytes":
            return [f"id {index}" for index in range(self.vocabulary_size)]
        symbols = {index: symbol for symbol, index in self._ids.items()}
        return [symbols.get(index, "padding") for index in range(self.vocabulary_size)]

    def encode(self, text: str) -> Tensor:
        """Return the ids (tokens, ids per token) of `text`."""
        if self._scheme == "bytes":
            return torch.tensor([[byte + _BYT5_OFFSET] for byte in text.encode()])
        if self._scheme == "letters":
            return torch.tensor([[self._ids[character]] for character in text])
        rows = ([self._ids[symbol] for symbol in split_letter(character)] for character in text)
        return torch.tensor([(ids + [self._pad_id] * _IDS_PER_CHARACTER)[:_IDS_PER_CHARACTER] for ids in rows])

    def pad(self, rows: Sequence[Tensor], device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
        """Return the encoded `rows` as ids (batch, tokens, ids per token) and an attention mask (batch, tokens)."""
        ids = pad_rows(rows, value=self._pad_id)
        return ids.to(device), build_length_mask([len(row) for row in rows], ids.shape[1]).to(device)

    def build_character_table(self) -> Tensor:
        """Return the ids (1 + len(alphabet), ids per token) of padding, which are 0, and then of each character."""
        return functional.pad(self.encode(self._alphabet), (0, 0, 1, 0))
