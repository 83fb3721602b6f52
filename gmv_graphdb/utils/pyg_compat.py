"""Corrects PyG 2.8's `inspector.eval_type` on Python 3.15, where no layer can be constructed without it.

The function calls `typing._eval_type` without `type_params`, which Python 3.15 requires.
Delete this module once the oldest supported PyG passes that argument.
"""

import sys
import typing
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_INSPECTOR = "torch_geometric.inspector"


def install_patch() -> None:
    """Patch PyG now if it is imported, and otherwise when it is: importing it here would take seconds."""
    if sys.version_info < (3, 15):
        return
    if _INSPECTOR in sys.modules:
        # Unlike sys.modules, this waits for an import that another thread has begun.
        patch_inspector(import_module(_INSPECTOR))
    else:
        sys.meta_path.insert(0, _InspectorFinder())


def patch_inspector(inspector: ModuleType) -> None:
    """Replace the body of `inspector.eval_type`, unless the function works."""
    try:
        inspector.eval_type("int", {})
    except TypeError:
        # Other modules import the function by name, so the object must stay the same.
        inspector.eval_type.__code__ = _eval_type.__code__


def _eval_type(value: object, _globals: dict[str, object]) -> object:
    """Runs with the inspector's globals, which include `typing`."""
    if isinstance(value, str):
        value = typing.ForwardRef(value)
    return typing._eval_type(value, _globals, None, ())  # type: ignore[attr-defined]


class _InspectorFinder:
    """An import hook that calls `patch_inspector` as soon as the inspector module has been executed."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _INSPECTOR:
            return None
        specs = (
            finder.find_spec(name, path, target) for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]
        )
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            # An archive has one loader for all of its modules.
            if module.__name__ == _INSPECTOR:
                patch_inspector(module)

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec
