"""Chooses the backend for a device."""

import os
from contextlib import suppress
from functools import cache
from subprocess import CalledProcessError

import torch

from gmv_graphdb.errors import Error
from gmv_graphdb.ops.backend import Backend

BACKEND_NAMES = ("numba", "torch", "triton")


def get_backend(device: torch.device) -> Backend:
    """Returns the fastest backend for `device`, or the one that the variable GMV_BACKEND names."""
    return _create_backend(device, os.environ.get("GMV_BACKEND", ""))


@cache
def _create_backend(device: torch.device, name: str) -> Backend:
    if name and name not in BACKEND_NAMES:
        raise Error(f"GMV_BACKEND is {name!r}. Set it to one of {', '.join(BACKEND_NAMES)}, or unset it.")
    # Numba and Triton each take a while to import, and a process needs only one of them.
    if device.type == "cpu" and name in ("", "numba"):
        from gmv_graphdb.ops.numba_backend import NumbaBackend

        return NumbaBackend()
    from gmv_graphdb.ops.torch_backend import TorchBackend

    if name == "triton":
        return _create_triton_backend(device)
    if not name:
        # Triton may be absent, or lack the C compiler that it needs.
        with suppress(ImportError, RuntimeError, OSError, CalledProcessError):
            return _create_triton_backend(device)
    return TorchBackend(device)


def _create_triton_backend(device: torch.device) -> Backend:
    from gmv_graphdb.ops.triton_backend import TritonBackend

    backend = TritonBackend(device)
    backend.create_checksum([backend.create_zeros(1)])()  # raises if kernels can't be compiled
    return backend
