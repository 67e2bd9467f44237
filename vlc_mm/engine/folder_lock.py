"""Keeps a second training job out of a folder that one is writing to.

The lock is a POSIX lock on a file, which the kernel releases when the process ends in any way, so
a killed job leaves no lock behind. Unlike `flock`, it is not inherited by a loader's workers, which
can outlive their rank.
"""

import errno
import fcntl
import os
import socket
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from vlc_mm.engine.main_process import run_on_main_process
from vlc_mm.errors import InputError

_LOCK_FILE = '.lock'
# A POSIX lock belongs to a whole process, so its threads are told apart here.
_owner_threads: dict[Path, int] = {}


def _busy_error(folder: Path, owner: str) -> InputError:
    return InputError(
        f'Another job ({owner or "just started"}) is training in {folder}. Wait for it or stop it, '
        'or give this job another --work-dir.'
    )


def _acquire(folder: Path, held: ExitStack) -> None:
    """Lock `folder` until `held` is closed, unless this thread has locked it already."""
    if folder in _owner_threads:
        if _owner_threads[folder] != threading.get_ident():
            raise _busy_error(folder, 'another thread of this process')
        return
    folder.mkdir(parents=True, exist_ok=True)
    file = held.enter_context((folder / _LOCK_FILE).open('a+'))
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            file.seek(0)
            raise _busy_error(folder, file.read()) from None
        message = f'{folder} cannot be locked ({error.strerror}). Run only one job in it at a time.'
        warnings.warn(message, stacklevel=1)
    _owner_threads[folder] = threading.get_ident()
    held.callback(_owner_threads.pop, folder)
    job = f'Slurm job {os.environ["SLURM_JOB_ID"]}, ' if 'SLURM_JOB_ID' in os.environ else ''
    file.truncate(0)
    print(f'{job}process {os.getpid()} on {socket.gethostname()}', end='', file=file, flush=True)


@contextmanager
def lock_folder(folder: str | Path) -> Iterator[None]:
    """Hold a folder's lock on rank 0 inside the block. Every rank must call this.

    Raises:
        InputError: On every rank, if another job holds the lock.
    """
    with ExitStack() as held:
        if '://' not in str(folder):  # An object store has no locks.
            run_on_main_process(lambda: _acquire(Path(folder).resolve(), held), folder)
        yield
