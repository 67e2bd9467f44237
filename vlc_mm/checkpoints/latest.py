"""Finds the checkpoint from which a run goes on."""

import os
import re
import zipfile
from contextlib import suppress
from pathlib import Path

from vlc_mm.errors import InputError
from vlc_mm.files import atomic_write

_LAST_JOB = 'last_slurm_job'


def note_saving_job(work_dir: str) -> None:
    if (job := os.environ.get('SLURM_JOB_ID')) or Path(work_dir, _LAST_JOB).exists():
        with atomic_write(Path(work_dir, _LAST_JOB)) as file:
            file.write((job or '').encode())


def saved_before_requeue(work_dir: str) -> bool:
    """Whether an earlier attempt of this very Slurm job wrote the latest checkpoint."""
    file, requeued = Path(work_dir, _LAST_JOB), int(os.environ.get('SLURM_RESTART_COUNT') or 0)
    return requeued > 0 and file.is_file() and file.read_text() == os.environ.get('SLURM_JOB_ID')


def is_intact(path: str | Path) -> bool:
    """Check the archive's checksums, which torch does not."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # A damaged archive can raise nearly anything.
        return False


def _candidates(work_dir: Path, folder: Path, template: str) -> list[str]:
    """Latest first. Numbers above `last_checkpoint`'s belong to an earlier run in this folder."""
    pointed = ''
    with suppress(OSError, UnicodeError):
        pointed = (work_dir / 'last_checkpoint').read_text().strip()
    if '://' in pointed:
        return [pointed]
    name = re.compile(r'(\d+)'.join(map(re.escape, re.split(r'{[^}]*}', template))))
    steps = {str(p): int(m[1]) for p in folder.glob('*') if (m := name.fullmatch(p.name))}
    if last := name.fullmatch(Path(pointed).name):
        steps = {path: step for path, step in steps.items() if step <= int(last[1])} or steps
    found = sorted(steps, key=steps.__getitem__, reverse=True)
    return found or ([pointed] if pointed and Path(pointed).is_file() else [])


def latest_intact(
    work_dir: str, out_dir: str | None = None, template: str | None = None
) -> tuple[str | None, list[str]]:
    """The latest whole checkpoint, if there is any, and the damaged ones that are later.

    `out_dir` and `template` are the checkpoint hook's `out_dir` and `filename_tmpl`.
    """
    root = Path(work_dir).absolute()
    folder = Path(out_dir, root.name) if out_dir and Path(out_dir) != root else root
    damaged: list[str] = []
    for path in _candidates(root, folder, template or 'iter_{}.pth'):
        if '://' in path or is_intact(path):
            return path, damaged
        damaged.append(path)
    if damaged:
        raise InputError(
            f'Every checkpoint is cut short or damaged: {", ".join(damaged)}. Restore one from a '
            'copy, or remove them to start afresh.'
        )
    return None, []
