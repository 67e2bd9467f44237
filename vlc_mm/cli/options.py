"""The flags that commands share with MMPretrain's tools."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlc_mm.errors import REQUEUE_STATUS, InputError

if TYPE_CHECKING:
    from mmengine.config import Config


class Parser(argparse.ArgumentParser):
    """With `intermixed`, flags may stand among a varying number of positional arguments."""

    intermixed = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if not self.intermixed:
            return super().parse_known_args(args, namespace)
        self.intermixed = False  # It calls this method.
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self.intermixed = True


def add_cfg_options(
    parser: argparse.ArgumentParser,
    purpose: str = 'override the config; data_root and image_size apply wherever they are used',
) -> None:
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action='extend',
        default=[],
        metavar='KEY=VALUE',
        help=purpose,
    )


def add_custom_imports(parser: argparse.ArgumentParser) -> None:
    """Add `--custom-imports`, whose modules `main` imports before it runs the command."""
    parser.add_argument(
        '--custom-imports',
        action='append',
        default=[],
        metavar='MODULE',
        help='a module or .py file that registers your own tasks or formats; may be repeated',
    )


def import_custom_modules(names: Sequence[str]) -> None:
    """Import modules, given by name or as `.py` files. The working folder is searched too."""
    for name in names:
        path = Path(name).expanduser()
        folder, module = (path.parent, path.stem) if path.suffix == '.py' else (Path(), name)
        sys.path.append(str(folder.absolute()))
        try:
            with redirect_stdout(sys.stderr):  # The standard output is for results.
                file = import_module(module).__file__
        except Exception as error:  # A module is a program, and can raise anything.
            raise InputError(
                f'--custom-imports {name} cannot be imported ({type(error).__name__}: {error}). '
                "Give a .py file, or a module's name."
            ) from error
        if path.suffix == '.py' and Path(file or '').resolve() != path.resolve():
            raise InputError(f'{name} is hidden by another module named {module}. Rename it.')


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('config', help='a config file, or a shipped one: vlc_mm::vlc/NAME.py')
    parser.add_argument('--work-dir', help='where logs and checkpoints go')
    parser.add_argument('--amp', action='store_true', help='use half precision on any device')
    add_cfg_options(parser)
    add_custom_imports(parser)
    parser.add_argument('--no-pin-memory', action='store_true', help='do not pin batches')
    parser.add_argument('--launcher', choices=['none', 'pytorch', 'slurm', 'mpi'], default='none')
    parser.add_argument('--local_rank', '--local-rank', type=int, default=0, help=argparse.SUPPRESS)


def parse_cfg_options(args: argparse.Namespace) -> dict:
    from mmengine.config import DictAction

    if malformed := [option for option in args.cfg_options if '=' not in option]:
        raise InputError(f'--cfg-options got {malformed[0]!r}. Write KEY=VALUE, without spaces.')
    parsed = argparse.Namespace()
    DictAction([], 'options')(None, parsed, args.cfg_options)
    return parsed.options


def model_options(args: argparse.Namespace) -> dict:
    """--cfg-options as keywords for a model that is built from its checkpoint."""
    options = parse_cfg_options(args)
    for key in options:
        if key != 'image_size' and not key.startswith('model.'):
            raise InputError(f'--cfg-options got {key}. Here it takes image_size and model.KEY.')
    return {key.removeprefix('model.'): value for key, value in options.items()}


def config_from(args: argparse.Namespace, file: str | None = None) -> 'Config':
    from vlc_mm.apis import load_config

    os.environ.setdefault('LOCAL_RANK', str(args.local_rank))
    config = load_config(file or args.config, parse_cfg_options(args))
    config.launcher = args.launcher
    if args.work_dir is not None:
        config.work_dir = args.work_dir
    if args.no_pin_memory:
        switch_off(config, 'pin_memory')
    return config


def switch_off(config: 'Config', loader_option: str) -> None:
    from vlc_mm.training.configs import LOADERS

    for loader in filter(None, map(config.get, LOADERS)):
        loader[loader_option] = False


def leave_process_group() -> None:
    """A rank that exits with its group still open can abort, and fail a job that has succeeded."""
    from torch import distributed

    if distributed.is_available() and distributed.is_initialized():
        distributed.barrier()
        distributed.destroy_process_group()


@contextmanager
def leaving_together() -> Iterator[None]:
    """After a signal too: the first rank to exit makes the launcher end those still at work."""
    try:
        yield
    except SystemExit as stop:
        if stop.code == REQUEUE_STATUS:
            with suppress(RuntimeError):  # All is saved, so a lost peer must not stop a requeue.
                leave_process_group()
        raise
    leave_process_group()
