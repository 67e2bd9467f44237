"""Finds the registered components in the source of vlc_mm, without importing it."""

import ast
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

import griffe


@dataclass(frozen=True)
class Component:
    """A class or function with a `@REGISTRY.register_module()` decorator.

    Attributes:
        registry: The name of the registry, such as 'MODELS'.
        name: The name that a config uses.
        definition: The class or function.
    """

    registry: str
    name: str
    definition: griffe.Class | griffe.Function


def _walk_definitions(module: griffe.Module) -> Iterator[griffe.Class | griffe.Function]:
    for member in module.members.values():
        if isinstance(member, griffe.Module):
            yield from _walk_definitions(member)
        elif isinstance(member, griffe.Class | griffe.Function):
            yield member


def find_components(package: griffe.Module) -> list[Component]:
    """List the components of a package, in alphabetical order."""
    components = []
    for definition in _walk_definitions(package):
        for decorator in definition.decorators:
            match ast.parse(str(decorator.value), mode='eval').body:
                case ast.Call(ast.Attribute(ast.Name(registry), 'register_module'), args, keywords):
                    names = [*args[:1], *(k.value for k in keywords if k.arg == 'name')]
                    name = ast.literal_eval(names[0]) if names else definition.name
                    components.append(Component(registry, name, definition))
    return sorted(components, key=lambda component: component.name.lower())


def find_base_constructor(cls: griffe.Class) -> griffe.Class | str | None:
    """Find the nearest base class of `cls` that has a constructor.

    Returns:
        One of our classes, or else the import path of a class from another library, or else None.
    """
    for base in cls.mro():
        if '__init__' in base.members:
            return base
    paths = (
        base.canonical_path
        for ancestor in (cls, *cls.mro())
        for base in ancestor.bases
        if isinstance(base, griffe.Expr)
    )
    return next((path for path in paths if '.' in path and not path.startswith('vlc_mm.')), None)


def passes_keywords_to_base(cls: griffe.Class) -> bool:
    """Return whether the constructor that `cls` defines gives its `**kwargs` to `super()`."""
    constructor = cls.members['__init__']
    if not isinstance(constructor, griffe.Function) or not constructor.lineno:
        return False  # A dataclass.
    tree = ast.parse(textwrap.dedent(constructor.source))
    takes_keywords = any(p.kind is griffe.ParameterKind.var_keyword for p in constructor.parameters)
    return takes_keywords and any(
        keyword.arg is None
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func) == 'super().__init__'
        for keyword in node.keywords
    )


def _read_constant(function: griffe.Function, name: griffe.ExprName) -> object:
    value = function.modules_collection[name.canonical_path].value
    return ast.literal_eval(str(value))


def resolve_defaults(package: griffe.Module) -> None:
    """Replace each default that names a constant with the value of that constant."""
    for definition in _walk_definitions(package):
        members = definition.members.values() if definition.is_class else [definition]
        for function in (member for member in members if isinstance(member, griffe.Function)):
            for parameter in function.parameters:
                if isinstance(parameter.default, griffe.ExprName):
                    try:
                        parameter.default = repr(_read_constant(function, parameter.default))
                    except (KeyError, ValueError, AttributeError, griffe.AliasResolutionError):
                        continue  # It is not a literal in vlc_mm.
