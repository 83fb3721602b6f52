"""128-bit keys in torch operations. They are ``int64[row_count, 2]`` tensors, and products wrap."""

from math import prod

import torch
from torch import Tensor

# The odd multipliers of SplitMix64 and MurmurHash3's finaliser, as signed integers.
MULTIPLIERS = (-4658895280553007687, -7723592293110705685, -49064778989728563, -4265267296055464877)
_BLOCK_WIDTH = 16


def _mix(word: Tensor, multiplier: int) -> Tensor:
    word = (word ^ (word >> 32 & 0xFFFFFFFF)) * multiplier
    word = (word ^ (word >> 29 & 0x7FFFFFFFF)) * multiplier
    return word ^ (word >> 32 & 0xFFFFFFFF)


def absorb(first: Tensor, second: Tensor) -> Tensor:
    """Returns the key of the ordered pair of the key `first` and any two words `second`.

    The rounds form a Feistel network, which is a permutation, so no bits are lost.
    """
    a = first[..., 0] * MULTIPLIERS[0] + second[..., 0]
    b = first[..., 1] * MULTIPLIERS[1] + second[..., 1]
    a = a ^ _mix(b + 1, MULTIPLIERS[0])
    b = b ^ _mix(a + 2, MULTIPLIERS[1])
    a = a ^ _mix(b + 3, MULTIPLIERS[2])
    b = b ^ _mix(a + 4, MULTIPLIERS[3])
    return torch.stack([a, b], dim=-1)


def view_as_words(rows: Tensor) -> Tensor:
    """Returns the bits of each of `rows` as integers of the same width, or of 64 bits if they are wider."""
    dtype = {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(rows.dtype.itemsize, torch.int64)
    return rows.detach().reshape(len(rows), prod(rows.shape[1:])).contiguous().view(dtype)


def hash_words(words: Tensor) -> Tensor:
    """Returns a key for each row of the integer matrix `words`: a sum over its salted pairs of columns."""
    pairs = torch.nn.functional.pad(words, (0, words.shape[1] % 2)).unflatten(1, (-1, 2))
    salts = torch.arange(2 * pairs.shape[1], device=words.device).view(-1, 2)
    salts = absorb(salts, salts)
    keys = torch.zeros((len(words), 2), dtype=torch.int64, device=words.device)
    for start in range(0, len(salts), _BLOCK_WIDTH):
        block = slice(start, start + _BLOCK_WIDTH)
        keys += absorb(salts[block], pairs[:, block].long()).sum(1)
    # Without this, the sums of two multisets of rows could be equal by exchanging columns.
    return absorb(torch.ones_like(keys), keys)
