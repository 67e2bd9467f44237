"""Applies patches when another package is imported, so that `import vlc_mm` need not import it."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

# The patches that found something to change, which `vlc-mm doctor` prints.
active_patches: list[str] = []
_pending_patches: dict[str, list[str]] = defaultdict(list)
_explainers: dict[str, Callable[[ImportError], None]] = {}


def _apply_patch(patch: str) -> None:
    if import_module(patch).apply():
        active_patches.append(patch.rpartition('.')[2])


class _ImportWatcher:
    """A finder that lets the other finders locate a module, and acts once the module has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _pending_patches and name not in _explainers:
            return None
        # Editable installs bring finders of their own, so ask them all.
        finders = (f for f in sys.meta_path if f is not self and hasattr(f, 'find_spec'))
        spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            try:
                execute(module)
            except ImportError as error:
                if module.__name__ in _explainers:
                    _explainers[module.__name__](error)
                raise
            for patch in _pending_patches.pop(module.__name__, ()):
                _apply_patch(patch)

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _ImportWatcher())


def patch_on_import(name: str, patch: str) -> None:
    """Apply a patch once, as soon as the module `name` has been imported.

    Args:
        name: The module to wait for. If it is already imported, the patch is applied now.
        patch: The name of a module whose `apply()` makes the change, and returns whether there
            was anything to change.
    """
    if name in sys.modules:
        _apply_patch(patch)
    else:
        _pending_patches[name].append(patch)


def explain_import_error(name: str, explain: Callable[[ImportError], None]) -> None:
    """Let `explain` raise a clearer error if importing the module `name` fails."""
    _explainers[name] = explain
