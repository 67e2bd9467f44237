"""Reads the config that MMEngine saves in a checkpoint as Python source.

The source is parsed and never run, because a checkpoint may come from anyone.
"""

import ast
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_PARSE_ERRORS = (SyntaxError, ValueError, LookupError, TypeError)


def _evaluate(node: ast.expr) -> Any:
    """Like `ast.literal_eval`, but accept `dict(...)` calls, and turn tuples into lists."""
    if isinstance(node, ast.Call) and getattr(node.func, 'id', None) == 'dict':
        keywords = {str(keyword.arg): _evaluate(keyword.value) for keyword in node.keywords}
        return dict(*map(_evaluate, node.args), **keywords)
    if isinstance(node, ast.Dict):
        items = zip(node.keys, node.values, strict=True)
        return {_evaluate(key): _evaluate(value) for key, value in items if key}
    if isinstance(node, ast.List | ast.Tuple):
        return [_evaluate(element) for element in node.elts]
    return ast.literal_eval(node)


def _read_variables(text: str, *names: str) -> dict[str, Any]:
    """Return the values of those top-level `names` that a config's source assigns."""
    statements = ast.parse(text).body
    values = {ast.unparse(s.targets[0]): s.value for s in statements if isinstance(s, ast.Assign)}
    return {name: _evaluate(values[name]) for name in names if name in values}


def read_sections(text: str, *names: str) -> dict[str, Any]:
    """Return those top-level `names` that a config's source assigns plain data to."""
    sections: dict[str, Any] = {}
    for name in names:
        with suppress(*_PARSE_ERRORS):
            sections.update(_read_variables(text, name))
    return sections


def read_saved_model(checkpoint: dict) -> dict | None:
    """Return the model's config from the content of a checkpoint file, or None if unreadable.

    A top-level `data_preprocessor` is added to it unless it has its own, as `Runner` does.
    """
    with suppress(*_PARSE_ERRORS):
        variables = _read_variables(checkpoint['meta']['cfg'], 'model', 'data_preprocessor')
        model = variables.pop('model')
        return {**variables, **model}
    return None


def _iter_image_transforms(pipeline: list[dict]) -> Iterator[dict]:
    """Yield the transforms that neither load nor pack, unnested and without their scope."""
    for transform in pipeline:
        name = str(transform['type']).rpartition('.')[2]
        if name == 'ApplyToList':
            yield from _iter_image_transforms(transform['transforms'])
        elif not name.startswith(('Load', 'Pack')):
            yield {**{k: v for k, v in transform.items() if k != '_scope_'}, 'type': name}


def read_saved_transforms(checkpoint: dict) -> list[dict] | None:
    """Return the configs of the transforms between loading a test image and packing it.

    The validation pipeline stands in for a missing test pipeline. Without either, this is None.
    """
    for name in ('test_dataloader', 'val_dataloader'):
        with suppress(*_PARSE_ERRORS):
            config = _read_variables(checkpoint['meta']['cfg'], name)[name]
            while 'pipeline' not in config:  # A data set may be wrapped or concatenated.
                config = config['dataset'] if 'dataset' in config else config['datasets'][0]
            return list(_iter_image_transforms(config['pipeline']))
    return None
