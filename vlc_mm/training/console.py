"""Keeps a run's console short. What is left out here is still written to the log file.

Only known messages are left out, so whatever a user's own hook or model logs is shown. Our own
code keeps a message off the console by logging it with `extra={'file_only': True}`.
"""

import logging
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

from mmengine.runner import Runner
from mmengine.runner import runner as mmengine_runner

# How each of those messages begins.
_FILE_ONLY = re.compile(
    '|'.join(
        [
            # MMEngine's account of the setup, which the plan sums up.
            r'\n-+\nSystem environment:',
            r'Config:\n',
            r'Hooks will be executed in the following order:',
            r'Distributed training is not used',
            r'paramwise_options -- ',
            r'\S+ is skipped since its requires_grad=',
            r'load (\S+ in )?model from: ',
            r'Loads checkpoint by \w+ backend from path: ',
            r'Load checkpoint from ',
            r'Exp name: ',
            r'The previous best checkpoint .* is removed',
            # MMEngine's warnings about its own code, or about settings that are as intended.
            r'"FileClient" will be deprecated',
            r'"HardDiskBackend" is the alias',
            r'The prefix is not set in metric class',
            r'Multi-processing start method `\w+` is different',
            r'Setting (OMP|MKL)_NUM_THREADS environment variable',
            # torch repeats this one for every loader. `StartChecksHook` says it once.
            r'This DataLoader will create \d+ worker processes',
        ]
    )
)
_DEPRECATIONS = (DeprecationWarning, PendingDeprecationWarning, FutureWarning)
_LIBRARIES = re.compile(r'-packages[/\\](mm(cv|det|engine|pretrain)|torch\w*|transformers)[/\\]')


def _belongs_on_console(record: logging.LogRecord) -> bool:
    return not getattr(record, 'file_only', False) and not _FILE_ONLY.match(str(record.msg))


@contextmanager
def _divert_warnings(log: Callable[..., Any]) -> Iterator[None]:
    """Pass each Python warning to `log`, as to `Logger.warning`, instead of printing it."""

    def divert(message: Any, category: type, filename: str, lineno: int, line: Any = None) -> str:
        origin = '' if category is UserWarning else f' ({category.__name__} at {filename}:{lineno})'
        # A user can do nothing about what one library calls in another.
        file_only = issubclass(category, _DEPRECATIONS) and bool(_LIBRARIES.search(filename))
        log(f'{message}{origin}', extra={'file_only': file_only})
        return ''

    # Replacing `showwarning` instead would take the warnings from a caller who records them.
    with mock.patch.object(warnings, 'formatwarning', divert):
        yield


@contextmanager
def log_stray_messages(logger: logging.Logger) -> Iterator[None]:
    """Log what every rank would otherwise print: Python's warnings, and a checkpoint's loading."""
    load = partial(mmengine_runner._load_checkpoint, logger=logger)
    with (
        _divert_warnings(logger.warning),
        mock.patch.object(mmengine_runner, '_load_checkpoint', load),
    ):
        yield


@contextmanager
def short_console() -> Iterator[None]:
    """Shorten the console of a `Runner` built inside the block, unless its `log_level` is DEBUG.

    A runner logs most of these messages from its constructor, so afterwards would be too late.
    Python's warnings are logged when the block ends, since the first come before there is a log.
    """
    build_logger, logger = Runner.build_logger, logging.getLogger(__name__)
    held: list[tuple[str, dict]] = []

    def build_filtered_logger(*args: Any, **kwargs: Any) -> logging.Logger:
        nonlocal logger
        logger = build_logger(*args, **kwargs)
        for handler in logger.handlers:
            if not isinstance(handler, logging.FileHandler) and handler.level > logging.DEBUG:
                handler.addFilter(_belongs_on_console)
        return logger

    hold_warnings = _divert_warnings(lambda message, extra: held.append((message, extra)))
    try:
        with mock.patch.object(Runner, 'build_logger', build_filtered_logger), hold_warnings:
            yield
    finally:
        for message, extra in held:
            logger.warning(message, extra=extra)
