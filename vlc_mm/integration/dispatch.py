"""Decides whether a call into OpenMMLab gets vlc_mm's behaviour or the stock one.

MMEngine reads, writes and launches in functions that see a path or a launcher's name, but not the
model. So the decision is made in two steps:

1. `enter_our_run_if` wraps a function that does see the model or its config. If that is ours, the
   call runs inside `our_run()`. vlc_mm's own tools enter `our_run()` for any config.
2. `replace_in_our_runs` wraps a low-level function. It calls our version inside `our_run()`, and
   the original everywhere else.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from pkgutil import resolve_name
from typing import Any

from torch import nn

in_our_run = ContextVar('in_our_run', default=False)


@contextmanager
def our_run() -> Iterator[None]:
    """Give this thread vlc_mm's checkpoint loader, atomic saving and launcher inside the block."""
    token = in_our_run.set(True)
    try:
        yield
    finally:
        in_our_run.reset(token)


def _is_our_class(cls: Any) -> bool:
    return any(base.__module__.startswith('vlc_mm.') for base in getattr(cls, '__mro__', ()))


def _is_our_type_name(type_name: str, scope: str | None) -> bool:
    prefix, _, name = type_name.rpartition('.')
    # Until that module is imported, nothing of ours is registered.
    module = sys.modules.get('mmpretrain.registry')
    if not module or (prefix.partition('.')[0] or scope) not in ('mmpretrain', 'vlc_mm'):
        return False
    return any(_is_our_class(getattr(module, key).module_dict.get(name)) for key in module.__all__)


def uses_vlc_mm(node: Any, scope: str | None = None) -> bool:
    """Return whether a model or a config contains one of our components, or a subclass of one.

    Args:
        node: A built object, or any nesting of config dicts, lists and built objects.
        scope: The registry scope in which a `type` with no prefix is looked up.
    """
    if isinstance(node, dict):
        scope = node.get('_scope_', scope)
        if isinstance(node.get('type'), str) and _is_our_type_name(node['type'], scope):
            return True
        node = list(node.values())
    if isinstance(node, list | tuple):
        return any(uses_vlc_mm(child, scope) for child in node)
    if isinstance(node, nn.Module):
        return any(_is_our_class(type(module)) for module in node.modules())
    return _is_our_class(node if isinstance(node, type) else type(node))


def enter_our_run_if(is_ours: Callable[..., bool], function: Callable) -> Callable:
    """Wrap `function` to run inside `our_run()` whenever `is_ours` accepts the same arguments."""

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with our_run() if is_ours(*args, **kwargs) else nullcontext():
            return function(*args, **kwargs)

    return wrapper


def replace_in_our_runs(owner: Any, name: str, replacement: str) -> None:
    """Make the function `owner.name` call `replacement` instead, inside `our_run()` only.

    Args:
        owner: The module or object that holds the function.
        name: The function's name.
        replacement: Our version, as 'module:function'. It is imported when it is first called,
            so that other people's runs never import it.
    """
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return (resolve_name(replacement) if in_our_run.get() else original)(*args, **kwargs)

    setattr(owner, name, wrapper)
