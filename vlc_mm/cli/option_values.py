"""Parses the values of `--cfg-options`.

The syntax is MMEngine's, except that spaces and quoted text are kept, a path is never a list or a
number, yes, no, on and off are booleans, and a value may be a dict.
"""

import ast
import os
import re
from contextlib import suppress
from typing import Any

from vlc_mm.errors import InputError

_PATH_KEY = re.compile(r'(.*[._])?(root|dir|folder|prefix|load_from|img_path|experiment_name)')
_CONSTANTS = {'true': True, 'false': False}
# Only a whole value is read this way, since `model.answers=yes,no` is a list of words.
_SWITCHES = {'yes': True, 'on': True, 'no': False, 'off': False}
# A quote opens a text only at the start of an item, so an apostrophe needs no escape.
_TOKEN = re.compile(r"""(?:^|(?<=[,(\[{=:]))\s*(?:'[^']*'|"[^"]*")|.""", re.DOTALL)


def _is_quoted(text: str) -> bool:
    return re.fullmatch(r"""'[^']*'|"[^"]*\"""", text) is not None


def _is_bracketed(text: str) -> bool:
    return text[:1] + text[-1:] in ('[]', '()')


def _split_items(text: str) -> list[str]:
    """Split at the commas that are outside all brackets and quotes."""
    items, depth = [''], 0
    for token in _TOKEN.findall(text):
        depth += (token in ('(', '[', '{')) - (token in (')', ']', '}'))
        if token == ',' and depth == 0:
            items.append('')
        else:
            items[-1] += token
    return [item.strip() for item in items]


def _evaluate(node: ast.expr) -> Any:
    """Evaluate a Python literal, in which `dict(key=value)` may stand for a dict."""
    match node:
        case ast.Call(func=ast.Name(id='dict'), args=[]):
            return {keyword.arg: _evaluate(keyword.value) for keyword in node.keywords}
        case ast.Dict():
            pairs = zip(node.keys, node.values, strict=True)
            return {ast.literal_eval(key or ''): _evaluate(value) for key, value in pairs}
        case ast.List():
            return [_evaluate(item) for item in node.elts]
    return ast.literal_eval(node)


def _parse_items(items: list[str]) -> list:
    return [_parse(item) for item in (items if items[-1] else items[:-1])]


def _parse(text: str) -> Any:
    if len(items := _split_items(text)) > 1:
        return _parse_items(items)
    if _is_quoted(text):
        return text[1:-1]
    if _is_bracketed(text):
        values = _parse_items(_split_items(text[1:-1]))
        return tuple(values) if text.startswith('(') else values
    if re.match(r"""dict\(|\{\s*['"]|\{\}$""", text):
        return _evaluate(ast.parse(text, mode='eval').body)
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return None if text == 'None' else _CONSTANTS.get(text.lower(), text)


def parse_option_value(key: str, text: str) -> Any:
    """Return the value that `KEY=TEXT` stands for.

    Raises:
        InputError: If a list or a dict is malformed.
    """
    text = text.strip()
    if _PATH_KEY.fullmatch(key) and not text.startswith(('dict(', '{')):
        path = text[1:-1] if _is_quoted(text) else text
        return None if text == 'None' else path
    if ',' in text and os.path.exists(os.path.expanduser(text)):
        return text
    if _is_quoted(text) and _is_bracketed(text[1:-1]):
        text = text[1:-1]  # MMEngine's manual quotes lists, and some scripts pass the quotes on.
    if text.startswith('[') and ']' not in text:
        raise InputError(f'--cfg-options got {key}={text}. Close the list, and write no spaces.')
    try:
        return _SWITCHES[text.lower()] if text.lower() in _SWITCHES else _parse(text)
    except (SyntaxError, ValueError) as error:
        raise InputError(
            f'--cfg-options got {key}={text}. Write a dict as in Python, with its texts in quotes: '
            """KEY="dict(type='EMAHook')\""""
        ) from error
