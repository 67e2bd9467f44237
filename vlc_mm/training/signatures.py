"""Finds the keyword arguments that a class or a function accepts, without calling it.

A signature that ends in `**kwargs` says too little, so the source is read for where they go.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from inspect import Parameter
from typing import Any, Literal

# What a callable does with a keyword that it does not know.
Others = Literal['refused', 'ignored', 'unknown']


@dataclass(frozen=True)
class Arguments:
    """The keywords that a callable accepts.

    Attributes:
        parameters: Each one's annotation and default, by name.
        others: What becomes of any other keyword.
    """

    parameters: dict[str, Parameter] = field(default_factory=dict)
    others: Others = 'refused'

    def including(self, names: Iterable[str]) -> 'Arguments':
        """Return these arguments and also `names`, which take any value."""
        added = {name: Parameter('added', Parameter.KEYWORD_ONLY) for name in names}
        return replace(self, parameters={**added, **self.parameters})

    def __or__(self, other: 'Arguments') -> 'Arguments':
        """Return the arguments of a callable that may pass its keywords on to `other`."""
        others = max(self.others, other.others, key=['refused', 'ignored', 'unknown'].index)
        return Arguments({**other.parameters, **self.parameters}, others)


_UNKNOWN = Arguments(others='unknown')


def _read_source(function: Callable) -> str:
    try:
        return textwrap.dedent(inspect.getsource(function))
    except (OSError, TypeError):
        return ''


@cache
def list_keys_read(function: Callable, variable: str) -> frozenset[str]:
    """Return the literal keys that the source of `function` looks up in the dict `variable`."""
    key = r"""\s*['"](\w+)['"]"""
    pattern = rf'\b{variable}(?:\.get\(|\.pop\(|\[){key}|{key} (?:not )?in (?:self\.)?{variable}\b'
    return frozenset(''.join(match) for match in re.findall(pattern, _read_source(function)))


def _list_uses(node: ast.AST, name: str) -> Iterator[ast.expr | None]:
    """Yield each callee that gets `**name`, and None for any use other than a look-up."""

    def is_unpacked(value: ast.AST) -> bool:
        if isinstance(value, ast.Dict):  # As in `**{'default': 1, **name}`.
            pairs = zip(value.keys, value.values, strict=True)
            return any(key is None and is_unpacked(item) for key, item in pairs)
        return isinstance(value, ast.Name) and value.id == name

    match node:
        case ast.Name(id=found) if found == name:
            yield None
        case ast.Subscript(value=ast.Name(id=found), slice=ast.Constant()) if found == name:
            return
        case ast.Compare(left=ast.Constant(), comparators=[ast.Name(id=found)]) if found == name:
            return
        case ast.Call(
            func=ast.Attribute(value=ast.Name(id=found), attr='get' | 'pop' | 'setdefault'),
            args=[ast.Constant(), *_],
        ) if found == name:
            return
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.keyword) and child.arg is None and is_unpacked(child.value):
            yield getattr(node, 'func', None)
        else:
            yield from _list_uses(child, name)


def _inspect_callee(callee: ast.expr | None, caller: Callable, parents: tuple) -> Arguments:
    """Return the arguments of what `caller` passes its `**kwargs` to."""
    if callee is None:
        return _UNKNOWN
    if isinstance(callee, ast.IfExp):
        first, second = (
            _inspect_callee(arm, caller, parents) for arm in (callee.body, callee.orelse)
        )
        return first | second
    text = ast.unparse(callee)
    if call := re.fullmatch(r'super\((\w*).*\)\.__init__', text):
        skipped = caller.__globals__.get(call[1])  # `super(Parent, self)` starts after that parent.
        return _inspect_constructor(
            parents[parents.index(skipped) + 1 if skipped in parents else 0 :]
        )
    first_name, *attributes = text.removesuffix('.__init__').split('.')
    try:
        target = reduce(getattr, attributes, caller.__globals__[first_name])
    except (KeyError, AttributeError):
        return _UNKNOWN
    return inspect_arguments(target) if callable(target) and target is not caller else _UNKNOWN


def _inspect_function(function: Callable, parents: tuple = ()) -> Arguments:
    if not inspect.isfunction(function):
        return _UNKNOWN
    if wrapped := getattr(function, '__wrapped__', None):
        # MMEngine's `deprecated_api_warning` accepts the arguments' old names too.
        old_names = inspect.getclosurevars(function).nonlocals.get('name_dict', ())
        return _inspect_function(wrapped, parents).including(old_names)
    parameters = inspect.signature(function).parameters.values()
    keywords = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    arguments = Arguments(
        {p.name: p for p in parameters if p.kind in keywords and p.name != 'self'}
    )
    rest = next((p.name for p in parameters if p.kind is Parameter.VAR_KEYWORD), None)
    if rest is None:
        return arguments
    try:
        [definition] = ast.parse(_read_source(function)).body
    except (SyntaxError, ValueError):
        return arguments | _UNKNOWN
    uses = [_inspect_callee(callee, function, parents) for callee in _list_uses(definition, rest)]
    arguments = reduce(Arguments.__or__, uses or [Arguments(others='ignored')], arguments)
    return arguments.including(list_keys_read(function, rest))


def _inspect_constructor(classes: tuple) -> Arguments:
    """Return the arguments of the first constructor in a method resolution order."""
    for index, cls in enumerate(classes):
        if '__init__' in vars(cls) and cls is not object:
            return _inspect_function(vars(cls)['__init__'], classes[index + 1 :])
    return Arguments()


@cache
def inspect_arguments(target: Any) -> Arguments:
    """Return the keywords that a class or a function accepts, with those that it passes on."""
    if isinstance(target, type):
        return _inspect_constructor(target.__mro__)
    arguments = _inspect_function(target)
    # A function that takes anything and reads nothing stands in for a class that is not installed.
    return arguments if arguments.parameters else _UNKNOWN
