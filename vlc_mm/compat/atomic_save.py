"""MMEngine writes a checkpoint in place, so a kill or a full disk leaves it cut short."""

from typing import Any

import torch
from mmengine.runner import checkpoint, runner

from vlc_mm.errors import InputError
from vlc_mm.files import atomic_write


def _save_checkpoint(content: dict, filename: str, **backend: Any) -> None:
    if '://' in str(filename):  # Object stores show a file only once it is whole.
        return checkpoint.save_checkpoint(content, filename, **backend)
    try:
        with atomic_write(filename) as file:
            torch.save(content, file)
    except (OSError, RuntimeError) as error:
        # torch reports a failed write as a RuntimeError of its own.
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise InputError(
            f'{filename} could not be written ({cause}). Earlier checkpoints are whole: make room, '
            'then continue with --resume.'
        ) from error


def apply() -> bool:
    runner.save_checkpoint = _save_checkpoint
    return True
