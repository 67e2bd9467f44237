"""The config that MMEngine saves as text. It is parsed, and never run."""

import ast
from contextlib import suppress
from typing import Any


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and getattr(node.func, 'id', None) == 'dict':
        entries = [_literal(argument) for argument in node.args]
        return dict(*entries, **{str(entry.arg): _literal(entry.value) for entry in node.keywords})
    if isinstance(node, ast.Dict):
        return {_literal(k): _literal(v) for k, v in zip(node.keys, node.values, strict=True) if k}
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(element) for element in node.elts]
    return ast.literal_eval(node)


def saved_model(checkpoint: dict) -> dict | None:
    """`model`, with any `data_preprocessor` that stands beside it, as the runner joins them."""
    with suppress(SyntaxError, ValueError, LookupError, TypeError):
        statements = ast.parse(checkpoint['meta']['cfg']).body
        values = {
            ast.unparse(s.targets[0]): s.value for s in statements if isinstance(s, ast.Assign)
        }
        beside = {key: _literal(values[key]) for key in {'data_preprocessor'} & values.keys()}
        return {**beside, **_literal(values['model'])}
    return None
