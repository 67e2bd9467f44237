"""Finds a work directory's latest intact checkpoint, and the one to load by default."""

import os
import re
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

from vlc_mm.errors import InputError
from vlc_mm.files import atomic_write

# Small files in a work directory. The first two hold the path of a checkpoint.
LAST, BEST, LAST_JOB = 'last_checkpoint', 'best_checkpoint', 'last_slurm_job'


def read_pointer(work_dir: Path, name: str) -> str:
    """Return the checkpoint that the file `LAST` or `BEST` names, or '' if there is none."""
    with suppress(OSError, UnicodeError):
        target = (work_dir / name).read_text().strip()
        # If the folder was copied or moved, the stored path leads to the original's file.
        local = work_dir / Path(target).name
        return str(local) if '://' not in target and local.is_file() else target
    return ''


def write_pointer(work_dir: Path, name: str, checkpoint: str | Path) -> None:
    """Make the file `LAST` or `BEST` name `checkpoint`."""
    with atomic_write(work_dir / name) as file:
        file.write(os.fsencode(checkpoint))


def compile_template(template: str) -> re.Pattern:
    """Turn a file name such as 'iter_{}.pth' into a pattern that captures the number."""
    return re.compile(r'(\d+)'.join(map(re.escape, re.split(r'{[^}]*}', template))))


def infer_template(work_dir: Path) -> str | None:
    """Return the template of the name that `last_checkpoint` holds, such as 'epoch_{}.pth'."""
    template = re.sub(r'\d+(?=\D*$)', '{}', Path(read_pointer(work_dir, LAST)).name)
    return template if '{}' in template else None


def get_checkpoint_folder(work_dir: str, out_dir: str | Path | None) -> str:
    """Return the folder in which a `CheckpointHook` with this `out_dir` saves."""
    work_dir = os.path.abspath(work_dir)
    if not out_dir or str(out_dir) == work_dir:
        return work_dir
    return os.path.join(out_dir, os.path.basename(work_dir))


def record_slurm_job(work_dir: str) -> None:
    """Record which Slurm job, if any, wrote the latest checkpoint in `work_dir`."""
    job_id = os.environ.get('SLURM_JOB_ID', '')
    if job_id or Path(work_dir, LAST_JOB).exists():
        with atomic_write(Path(work_dir, LAST_JOB)) as file:
            file.write(job_id.encode())


def was_saved_before_requeue(work_dir: str) -> bool:
    """Return whether an earlier attempt of this same Slurm job wrote the latest checkpoint."""
    file = Path(work_dir, LAST_JOB)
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
    last_saved = read_pointer(work_dir, LAST)
    if '://' in last_saved:
        return [last_saved]
    pattern = compile_template(template)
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
        work_dir: The run's work directory.
        out_dir: The checkpoint hook's `out_dir`, if it saves elsewhere.
        template: The checkpoint hook's `filename_tmpl`. Default: that of the latest one saved.

    Returns:
        The checkpoint, or None if the run has saved none, and the later ones that are damaged.

    Raises:
        InputError: If there are checkpoints, and all are damaged.
    """
    root = Path(work_dir).absolute()
    folder = Path(get_checkpoint_folder(work_dir, out_dir))
    damaged: list[str] = []
    template = template or infer_template(root) or 'iter_{}.pth'
    for path in _list_checkpoints(root, folder, template):
        if '://' in path or is_intact(path):
            return path, damaged
        damaged.append(path)
    if damaged:
        raise InputError(
            f'Every checkpoint is cut short or damaged: {", ".join(damaged)}. Restore one from a '
            'copy, or remove them to start afresh.'
        )
    return None, []


def choose_checkpoint(work_dir: Path) -> tuple[str, str] | None:
    """Return the checkpoint that a work directory stands for, and 'best' or 'latest'; or None.

    It is the best one only if the run's checkpoint hook had `prefer_best=True`.
    """
    if best := read_pointer(work_dir, BEST):
        if is_intact(best):
            return best, 'best'
        warnings.warn(f'The best checkpoint, {best}, is missing or damaged.', stacklevel=1)
    last, damaged = find_latest_intact(str(work_dir))
    for file in damaged:
        warnings.warn(f'{file} is cut short or damaged. Taking {last}.', stacklevel=1)
    return (last, 'latest') if last else None
