"""The string encoding of 128-bit keys. It is part of the stored format and must never change."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

type Keys = NDArray[np.uint64]
# An answer is found by a certified key, or by the text that a graph was made from.
type AnswerKind = Literal["output", "input"]


def encode_keys(keys: Keys) -> list[str]:
    """Return 32 hex digits for each of `keys`: its first word, then its second."""
    return keys.astype(">u8").tobytes().hex(" ", 16).split()


def decode_keys(texts: Sequence[str]) -> Keys:
    return np.frombuffer(bytes.fromhex("".join(texts)), ">u8").astype(np.uint64).reshape(-1, 2)


def format_answer_prefix(generation_id: str, kind: AnswerKind = "output") -> str:
    return f"{generation_id}/{kind[0]}/"


def format_answer_keys(generation_id: str, keys: Keys) -> list[str]:
    """Return the `GmvAnswer.key` of each of the certified `keys`."""
    prefix = format_answer_prefix(generation_id)
    return [prefix + key for key in encode_keys(keys)]


def format_colour_paths(generation_id: str, colours: Keys) -> list[str]:
    """Return ``generation_id/c0/…/cR`` for each row of ``colours[n, R + 1, 2]``."""
    text, step = colours.astype(">u8").tobytes().hex("/", 16), 33 * colours.shape[1]
    return [f"{generation_id}/{text[start : start + step - 1]}" for start in range(0, len(text), step)]


def truncate_path(path: str, depth: int) -> str:
    """Return the prefix that the colour path `path` shares with its counterparts at `depth`."""
    return path[: 16 + 33 * (depth + 1)]
