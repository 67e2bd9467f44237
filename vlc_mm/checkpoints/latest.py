"""Finds the latest intact checkpoint in a work folder, from which a run resumes."""

import os
import re
import zipfile
from contextlib import suppress
from pathlib import Path

from vlc_mm.errors import InputError
from vlc_mm.files import atomic_write

_LAST_JOB_FILE = 'last_slurm_job'


def record_slurm_job(work_dir: str) -> None:
    """Record which Slurm job, if any, wrote the latest checkpoint in `work_dir`."""
    job_id = os.environ.get('SLURM_JOB_ID', '')
    if job_id or Path(work_dir, _LAST_JOB_FILE).exists():
        with atomic_write(Path(work_dir, _LAST_JOB_FILE)) as file:
            file.write(job_id.encode())


def was_saved_before_requeue(work_dir: str) -> bool:
    """Return whether an earlier attempt of this same Slurm job wrote the latest checkpoint."""
    file = Path(work_dir, _LAST_JOB_FILE)
    restarts = int(os.environ.get('SLURM_RESTART_COUNT') or 0)
    return restarts > 0 and file.is_file() and file.read_text() == os.environ.get('SLURM_JOB_ID')


def is_intact(path: str | Path) -> bool:
    """Return whether a checkpoint is a zip archive with correct checksums. torch checks none."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # A damaged archive can raise nearly anything.
        return False


def _list_checkpoints(work_dir: Path, folder: Path, template: str) -> list[str]:
    """List the files in `folder` that match `template`, latest first.

    Files numbered above the one that `last_checkpoint` names are left out, since they belong to an
    earlier run in the same folder.
    """
    last_saved = ''
    with suppress(OSError, UnicodeError):
        last_saved = (work_dir / 'last_checkpoint').read_text().strip()
    if '://' in last_saved:
        return [last_saved]
    # 'iter_{}.pth' becomes a pattern that captures the number.
    pattern = re.compile(r'(\d+)'.join(map(re.escape, re.split(r'{[^}]*}', template))))
    steps = {str(p): int(m[1]) for p in folder.glob('*') if (m := pattern.fullmatch(p.name))}
    if last := pattern.fullmatch(Path(last_saved).name):
        steps = {path: step for path, step in steps.items() if step <= int(last[1])} or steps
    if not steps and Path(last_saved).is_file():
        return [last_saved]
    return sorted(steps, key=lambda path: steps[path], reverse=True)


def find_latest_intact(
    work_dir: str, out_dir: str | None = None, template: str | None = None
) -> tuple[str | None, list[str]]:
    """Find a run's latest intact checkpoint.

    Args:
        work_dir: The run's work folder.
        out_dir: The checkpoint hook's `out_dir`, if it saves elsewhere.
        template: The checkpoint hook's `filename_tmpl`. Default: 'iter_{}.pth'.

    Returns:
        The checkpoint, or None if the run has saved none, and the later ones that are damaged.

    Raises:
        InputError: If there are checkpoints, and all are damaged.
    """
    root = Path(work_dir).absolute()
    folder = Path(out_dir, root.name) if out_dir and Path(out_dir) != root else root
    damaged: list[str] = []
    for path in _list_checkpoints(root, folder, template or 'iter_{}.pth'):
        if '://' in path or is_intact(path):
            return path, damaged
        damaged.append(path)
    if damaged:
        raise InputError(
            f'Every checkpoint is cut short or damaged: {", ".join(damaged)}. Restore one from a '
            'copy, or remove them to start afresh.'
        )
    return None, []
