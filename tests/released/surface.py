"""Lists the public names, arguments, flags and configs. Run it to print them."""

import contextlib
import inspect
import io
import re
from importlib import import_module
from pathlib import Path

from mmengine import Registry
from mmpretrain import registry

import vlc_mm.registry
from vlc_mm.cli import main

_PACKAGES = ('vlc_mm', 'vlc_mm.ops', 'vlc_mm.models', 'vlc_mm.apis')
_WITH_PUBLIC_METHODS = ('Predictor', 'VLCEncoder')


def _is_ours(thing):
    return getattr(thing, '__module__', '').startswith('vlc_mm')


def _exported():
    for package in map(import_module, _PACKAGES):
        yield from ((f'{package.__name__}.{n}', getattr(package, n)) for n in package.__all__)
    for kind, table in vars(registry).items():
        if isinstance(table, Registry):
            yield from ((f'{kind}:{n}', c) for n, c in table.module_dict.items() if _is_ours(c))


def _with_methods(name, thing):
    yield name, thing
    if name.rpartition('.')[2] in _WITH_PUBLIC_METHODS:
        for method, function in inspect.getmembers(thing, inspect.isfunction):
            if _is_ours(function) and not method.startswith('_'):
                yield f'{name}.{method}', function


def _arguments(thing):
    """A positional argument comes with its position, which callers may rely on."""
    with contextlib.suppress(TypeError, ValueError):
        for position, argument in enumerate(inspect.signature(thing).parameters.values()):
            if argument.kind is argument.POSITIONAL_OR_KEYWORD:
                yield f'{argument.name}@{position}'
            elif argument.kind is argument.KEYWORD_ONLY:
                yield argument.name


def _in_help(pattern, *command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*command, '--help'])
    return re.findall(pattern, text.getvalue(), re.MULTILINE)


def public_surface():
    """A set of lines, each one thing that a user's program can name."""
    root, lines = Path(vlc_mm.__file__).parents[1], set()
    for exported in _exported():
        for name, thing in _with_methods(*exported):
            lines |= {name, *(f'{name}({argument})' for argument in _arguments(thing))}
    for command in _in_help(r'^ {4}([a-z][a-z-]+)\b'):
        flags = _in_help(r'^  (?:-\w, )?(--[\w-]+)', command)
        lines |= {f'vlc-mm {command}', *(f'vlc-mm {command} {flag}' for flag in flags)}
    files = *root.glob('configs/**/*.py'), *root.glob('tools/*.*')
    return lines | {file.relative_to(root).as_posix() for file in files}


if __name__ == '__main__':
    print(*sorted(public_surface()), sep='\n')
