"""Digests of bytes and tensors. They enter stored ids, so their formats must not change."""

import ctypes
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from xxhash import xxh3_128_digest


def digest_bytes(*parts: bytes) -> bytes:
    return xxh3_128_digest(b"".join(parts))


def digest_tensor(tensor: Tensor) -> bytes:
    """Returns a digest of the values, dtype and shape of `tensor`, on any device."""
    return _digest_values(tensor) + _digest_metadata(tensor.dtype, tensor.shape)


def digest_array(array: Tensor | NDArray[np.generic]) -> str:
    """Returns as text what `digest_tensor` covers. `array` may also be a NumPy array."""
    values = _digest_values(array) if isinstance(array, Tensor) else xxh3_128_digest(array.tobytes())
    return f"{array.dtype}{list(array.shape)}{values.hex()}"


def _digest_values(tensor: Tensor) -> bytes:
    if tensor.layout is not torch.strided:
        entries = tensor.detach().to_sparse_coo().coalesce()
        return xxh3_128_digest((digest_array(entries.indices()) + digest_array(entries.values())).encode())
    if tensor.is_meta or not tensor.numel():
        return xxh3_128_digest(b"")
    data = tensor.as_tensor() if hasattr(tensor, "as_tensor") else tensor
    if not (data.is_cpu and data.is_contiguous() and data.data_ptr()) or data.is_conj() or data.is_neg():
        data = torch.empty(data.shape, dtype=data.dtype, device="cpu").copy_(data.detach())
    # `Tensor.numpy()` would make the storage non-resizable, which marks memory that NumPy can write.
    return xxh3_128_digest(memoryview((ctypes.c_char * data.nbytes).from_address(data.data_ptr())))


@lru_cache(maxsize=4096)
def _digest_metadata(dtype: torch.dtype, shape: torch.Size) -> bytes:
    return digest_bytes(f"{dtype}{tuple(shape)}".encode())
