"""Reads a config file so that a top-level variable can reach into the file's bases.

MMEngine runs each base to its end before the file that inherits it, so a variable that the file
sets changes nothing that the base has made from it.
"""

import ast
import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from mmengine.config import Config

# What MMEngine gets from a file and its bases: the settings, their text and environment variables.
_Parsed = tuple[dict, str, dict]
# It takes the bases' settings, which it may change in place, and those of the file that inherits.
AdaptBases = Callable[[dict, dict], bool]


@dataclass(frozen=True)
class ConfigFile:
    """One of the files that make up a config."""

    path: Path
    has_bases: bool

    @property
    def is_shared(self) -> bool:
        """Whether it is a package's config or a base file, which many other configs build on."""
        return bool({'.mim', '_base_'} & set(self.path.parts))

    def _list_names(self) -> list[ast.Name]:
        tree = ast.parse(self.path.read_bytes())
        return [node for node in ast.walk(tree) if isinstance(node, ast.Name)]

    def may_set(self, variable: str) -> bool:
        """Return False only for a Python file that does not mention `variable`."""
        return self.path.suffix != '.py' or any(name.id == variable for name in self._list_names())

    def list_unread_variables(self) -> set[str]:
        """Return the top-level names that the file assigns and does not read."""
        if self.path.suffix != '.py':
            return set()
        names = self._list_names()
        read = {name.id for name in names if isinstance(name.ctx, ast.Load)}
        return {name.id for name in names if not name.id.startswith('_')} - read


class _Reader:
    """Stands in for `Config._file2dict`, which calls itself for each base of a file."""

    def __init__(self, adapt_bases: AdaptBases, sections: set[str]) -> None:
        self.files: list[ConfigFile] = []
        self._adapt_bases = adapt_bases
        self._sections = sections
        self._stock_read = Config._file2dict

    def _read_with(self, read_base: Callable, *args: Any, **kwargs: Any) -> _Parsed:
        with mock.patch.object(Config, '_file2dict', staticmethod(read_base)):
            return self._stock_read(*args, **kwargs)

    def read(self, filename: str, *args: Any, **kwargs: Any) -> _Parsed:
        bases: list[_Parsed] = []

        def read_base(*args: Any, **kwargs: Any) -> _Parsed:
            bases.append(self.read(*args, **kwargs))
            return deepcopy(bases[-1])

        plain = self._read_with(read_base, filename, *args, **kwargs)
        self.files.append(ConfigFile(Path(filename).expanduser(), bool(bases)))
        inherited = {key: value for base in bases for key, value in base[0].items()}
        if not (bases and self._adapt_bases(inherited, plain[0])):
            return plain
        # Run the file again on the changed bases. So its own keys win, and `_base_.NAME` follows.
        adapted = self._read_with(lambda *_, **__: bases.pop(0), filename, *args, **kwargs)
        # A file that restates every key itself reads the same here as in any other tool.
        is_same = all(adapted[0].get(name) == plain[0].get(name) for name in self._sections)
        return plain if is_same else adapted


def read_config(
    file: str, adapt_bases: AdaptBases, sections: set[str]
) -> tuple[Config, list[ConfigFile]]:
    """Read a config, letting `adapt_bases` change the bases of each file in it.

    Args:
        file: The config's path.
        adapt_bases: Called for each file that has bases. It returns whether it changed them.
        sections: The top-level keys that a run reads. The others are only variables.

    Returns:
        The config, and the files that it was read from, each after its bases.
    """
    reader = _Reader(adapt_bases, sections)
    with mock.patch.object(Config, '_file2dict', staticmethod(reader.read)):
        return Config.fromfile(file), reader.files


def list_inherited_names(config: Config) -> set[str]:
    """Return the names that any file of `config` takes from its bases, as in `_base_.NAME`."""
    return set(re.findall(r"""\b_base_(?:\.get\(|\.|\[)['"]?(\w+)""", config.text))
