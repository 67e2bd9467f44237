"""The config that MMEngine saves as text. It is parsed, and never run."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_UNPARSED = (SyntaxError, ValueError, LookupError, TypeError)


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and getattr(node.func, 'id', None) == 'dict':
        entries = [_literal(argument) for argument in node.args]
        return dict(*entries, **{str(entry.arg): _literal(entry.value) for entry in node.keywords})
    if isinstance(node, ast.Dict):
        return {_literal(k): _literal(v) for k, v in zip(node.keys, node.values, strict=True) if k}
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(element) for element in node.elts]
    return ast.literal_eval(node)


def _saved(checkpoint: dict, *names: str) -> dict[str, Any]:
    statements = ast.parse(checkpoint['meta']['cfg']).body
    values = {ast.unparse(s.targets[0]): s.value for s in statements if isinstance(s, ast.Assign)}
    return {name: _literal(values[name]) for name in names if name in values}


def saved_model(checkpoint: dict) -> dict | None:
    """`model`, with any `data_preprocessor` that stands beside it, as the runner joins them."""
    with suppress(*_UNPARSED):
        saved = _saved(checkpoint, 'model', 'data_preprocessor')
        model = saved.pop('model')
        return {**saved, **model}
    return None


def _image_steps(steps: list[dict]) -> Iterator[dict]:
    for step in steps:
        kind = str(step['type']).rpartition('.')[2]
        if kind == 'ApplyToList':
            yield from _image_steps(step['transforms'])
        elif not kind.startswith(('Load', 'Pack')):
            yield {**{k: v for k, v in step.items() if k != '_scope_'}, 'type': kind}


def saved_steps(checkpoint: dict) -> list[dict] | None:
    """What the test pipeline does to an image between loading and packing it."""
    for name in ('test_dataloader', 'val_dataloader'):
        with suppress(*_UNPARSED):
            part = _saved(checkpoint, name)[name]
            while 'pipeline' not in part:
                part = part['dataset'] if 'dataset' in part else part['datasets'][0]
            return list(_image_steps(part['pipeline']))
    return None
