"""Walks through and compares the nested dicts of OpenMMLab configs."""

from collections.abc import Iterator
from typing import Any


def nested_dicts(node: Any) -> Iterator[dict]:
    """Yield every dict in `node`, at any depth of dicts, lists and tuples, parents first."""
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list | tuple):
        for child in node:
            yield from nested_dicts(child)


def _flatten(node: Any, key: str = '') -> Iterator[tuple[str, Any]]:
    if isinstance(node, list | tuple) and any(isinstance(item, dict) for item in node):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        yield key, node
        return
    for name, child in node.items():
        if name != '_scope_':
            yield from _flatten(child, f'{key}.{name}' if key else name)


def compare_configs(old: dict, new: dict) -> dict[str, str]:
    """Describe each value that differs, as 'KEY (was OLD, now NEW)', by its dotted key."""
    before, after = dict(_flatten(old)), dict(_flatten(new))
    return {
        key: f'{key} (was {before.get(key)!r}, now {after.get(key)!r})'
        for key in sorted({*before, *after})
        if before.get(key) != after.get(key)
    }
