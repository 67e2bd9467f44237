"""Callbacks on the import of another package, so that `import vlc_mm` need not import it."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_callbacks: dict[str, list[Callable[[], None]]] = defaultdict(list)
_explainers: dict[str, Callable[[ImportError], None]] = {}


class _WatchingFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _callbacks and name not in _explainers:
            return None
        # Editable installs bring finders of their own, so ask them all.
        finders = (f for f in sys.meta_path if f is not self and hasattr(f, 'find_spec'))
        spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_notify(module: ModuleType) -> None:
            try:
                execute(module)
            except ImportError as error:
                if module.__name__ in _explainers:
                    _explainers[module.__name__](error)
                raise
            for callback in _callbacks.pop(module.__name__, ()):
                callback()

        spec.loader.exec_module = execute_and_notify  # type: ignore[method-assign]
        return spec


_FINDER = _WatchingFinder()


def _watch() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def when_imported(name: str, callback: Callable[[], None]) -> None:
    """Call `callback` once, as soon as module `name` has been imported."""
    if name in sys.modules:
        callback()
    else:
        _callbacks[name].append(callback)
        _watch()


def explain_import_error(name: str, explain: Callable[[ImportError], None]) -> None:
    """Let `explain` raise a clearer error where importing module `name` fails."""
    _explainers[name] = explain
    _watch()
