"""Start-up settings for the command's process and its workers."""

import atexit
import gc
import importlib
import os
import sys


def import_pyg() -> None:
    """Import PyG, and exclude its many permanent objects from garbage collection.

    Scanning them, during the import and again at exit, would take a third of a short run.
    """
    if "torch_geometric" in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        importlib.import_module("torch_geometric")
    finally:
        gc.freeze()
        gc.enable()
    atexit.register(_close_standard_error)


def disable_thread_spinning() -> None:
    """Make torch's idle threads sleep. By default they spin, on cores that the featurisers need."""
    if "torch" not in sys.modules:
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def _close_standard_error() -> None:
    """At exit, Triton would list its objects that were never freed, as if that were an error."""
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
