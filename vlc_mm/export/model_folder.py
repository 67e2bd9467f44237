"""Writes a folder of weights and their model card, whole or not at all."""

import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import safetensors.torch
from safetensors import SafetensorError, safe_open

from vlc_mm.checkpoints.converters import StateDict
from vlc_mm.errors import InputError
from vlc_mm.files import atomic_write

WEIGHTS, CARD = 'model.safetensors', 'README.md'
# The weights' header has the card's hash, which shows whether the folder is still as we wrote it.
_CARD_DIGEST = 'vlc_mm_card_sha256'


def _is_untouched(folder: Path) -> bool:
    """Return whether `folder` holds what `write_folder` wrote, unedited, and nothing else."""
    if set(os.listdir(folder)) - {'.DS_Store'} == {WEIGHTS, CARD}:
        with suppress(OSError, SafetensorError), safe_open(folder / WEIGHTS, 'pt') as weights:
            digest = hashlib.sha256((folder / CARD).read_bytes()).hexdigest()
            return (weights.metadata() or {}).get(_CARD_DIGEST) == digest
    return False


def check_folder(target: Path, force: bool) -> None:
    """Refuse a `target` that holds anything but, with `force`, the result of `write_folder`."""
    if target.resolve() == Path.cwd():
        raise InputError(f'{target} is the current folder. Name a new folder.')
    if not target.is_dir() or not os.listdir(target):
        return
    if not _is_untouched(target):
        raise InputError(
            f'{target} holds files that convert did not write, or an edited {CARD}, so it is never '
            f'replaced. Name a new folder, or {target / WEIGHTS} to write only the weights.'
        )
    if not force:
        raise InputError(f'{target} exists. Choose another name, or replace it with --force.')


def write_folder(target: Path, state: StateDict, card: str, force: bool) -> None:
    """Fill a hidden folder beside `target`, and then give it that name."""
    folder = target.resolve()
    new, old = (folder.with_name(f'.{uuid4().hex[:8]}.{end}') for end in ('partial', 'replaced'))
    text = card.encode()
    header = {'format': 'pt', _CARD_DIGEST: hashlib.sha256(text).hexdigest()}
    try:
        for name, content in ((WEIGHTS, safetensors.torch.save(state, header)), (CARD, text)):
            with atomic_write(new / name) as file:
                file.write(content)
        check_folder(target, force)  # Converting takes a while, and the folder may have changed.
        if folder.exists():
            folder.rename(old)
        new.rename(folder)
    except OSError as error:
        raise InputError(f'{target} cannot be written ({error}). Choose another path.') from error
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        for leftover in (new, old):
            shutil.rmtree(leftover, ignore_errors=True)
