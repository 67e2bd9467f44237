"""Runs file operations on rank 0 alone, without leaving the other ranks waiting if they fail."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from mmengine.dist import broadcast_object_list, is_main_process

from vlc_mm.errors import InputError

_Result = TypeVar('_Result')


def run_on_main_process(action: Callable[[], _Result], folder: str | Path) -> _Result:
    """Call `action` on rank 0, and return its result on every rank. Every rank must call this.

    Args:
        action: A function that writes in `folder`.
        folder: The folder to name if `action` raises an `OSError`.

    Raises:
        InputError: On every rank, if `action` raised that or an `OSError`.
    """
    outcome: list[Any] = [None, None]
    if is_main_process():
        try:
            outcome = [action(), None]
        except InputError as error:
            outcome = [None, str(error)]
        except OSError as error:
            outcome = [None, f'{folder} cannot be written ({error}). Make room, or choose another.']
    broadcast_object_list(outcome)
    result, failure = outcome
    if failure:
        raise InputError(failure)
    return result
