"""Writes the `--help` of every `vlc-mm` command as Markdown."""

import argparse
import re
from collections.abc import Iterator

from vlc_mm.cli import build_parser

_FLAG_OUTSIDE_CODE = re.compile(r'(`[^`]*`)|(--[a-z][a-z-]*)')


def _mark_flags(text: str) -> str:
    return _FLAG_OUTSIDE_CODE.sub(lambda match: match[1] or f'`{match[2]}`', text)


def _write_argument(action: argparse.Action, parser: argparse.ArgumentParser) -> str:
    formatter = argparse.HelpFormatter(parser.prog)
    name = formatter._format_action_invocation(action).partition(' [KEY=VALUE')[0]
    text = _mark_flags(formatter._expand_help(action)) if action.help else ''
    if action.choices:
        name = name.partition(' {')[0]
        text = f'{text}. Choices: {", ".join(f"`{choice}`" for choice in action.choices)}'
    return f'| `{name}` | {text[:1].upper()}{text[1:]}{"." if text else ""} |'


def _write_command(parser: argparse.ArgumentParser, name: str) -> Iterator[str]:
    """Yield the paragraphs about one command, and then those about its subcommands."""
    if level := name.count(' '):
        yield f'{"#" * (level + 1)} {name}'
    for part in (parser.description or '').split('\n\n'):
        yield part if part.startswith(' ') else _mark_flags(part[:1].upper() + part[1:])
    groups = [a for a in parser._actions if isinstance(a, argparse._SubParsersAction)]
    for group in groups:
        for subcommand, subparser in group.choices.items():
            yield from _write_command(subparser, f'{name} {subcommand}')
    if groups:
        return
    shown = [a for a in parser._actions if a.dest != 'help' and a.help != argparse.SUPPRESS]
    shown.sort(key=lambda action: bool(action.option_strings))
    formatter = argparse.HelpFormatter(name, width=1000)
    formatter.add_usage(parser.usage, [a for a in shown if not a.option_strings], [], 'Usage: `')
    usage = formatter.format_help().strip().removesuffix(' [options]')
    yield f'{usage} [options]`'
    rows = (_write_argument(action, parser) for action in shown)
    yield '\n'.join(['| Argument | Description |', '|---|---|', *rows])


def write_commands() -> Iterator[str]:
    """Yield the paragraphs of the page of commands."""
    return _write_command(build_parser(), 'vlc-mm')
