"""Keeps one run from overwriting or removing the checkpoints of another in the same work directory.

Unless a run continues from the folder's latest checkpoint, the run that is there is first moved to
a subfolder, `earlier_run_N`, which is a work directory like any other.
"""

import os
import re
import shutil
from collections.abc import Collection, Iterable
from itertools import count
from pathlib import Path

from vlc_mm.checkpoints import latest
from vlc_mm.engine.config_dump import LAST_CONFIG
from vlc_mm.errors import InputError
from vlc_mm.files import atomic_write

_LOG_FOLDER = re.compile(r'\d{8}_\d{6}')
RUN_FILES = (LAST_CONFIG, latest.LAST_JOB, 'finished', 'skipped_images.tsv', 'curves.png')
_OWNER_FILE = 'work_dir'


def copy_atomically(source: Path, target: Path) -> None:
    """Copy a file, so that `target` appears complete or not at all."""
    with source.open('rb') as original, atomic_write(target) as copy:
        shutil.copyfileobj(original, copy)


class WorkFolder:
    """The files of the run in a work directory. A user's own files and the feature caches are not.

    Args:
        work_dir: The work directory, which holds the logs and the config's dump.
        checkpoint_dir: Where the checkpoints are. It differs only if the hook has an `out_dir`.
        template: The checkpoint hook's `filename_tmpl`.
    """

    def __init__(self, work_dir: str, checkpoint_dir: str, template: str) -> None:
        self.work_dir, self.checkpoint_dir = Path(work_dir), Path(checkpoint_dir)
        self.template = template

    def list_checkpoints(self) -> dict[Path, int]:
        """Return the update or epoch of each checkpoint, best and published ones too, in order."""
        # Files that neither this run nor the one before would have saved are the user's own.
        templates = filter(None, [self.template, latest.infer_template(self.work_dir)])
        numbered = [latest.compile_template(template) for template in templates]
        steps = {}
        for path in self.checkpoint_dir.glob('*'):
            name = re.sub(r'-[0-9a-f]{8}(?=\.pth$)', '', path.name)  # MMEngine's published copies.
            for pattern in numbered:
                if match := re.fullmatch(f'(?:best_.+?_)?{pattern.pattern}', name):
                    steps[path] = int(match[1])
        return dict(sorted(steps.items(), key=lambda entry: entry[1]))

    def claim_checkpoint_dir(self) -> None:
        """Refuse an `out_dir` in which another work directory of the same name has checkpoints."""
        if self.checkpoint_dir.resolve() == self.work_dir.resolve():
            return
        file = self.checkpoint_dir / _OWNER_FILE
        owner = Path(os.fsdecode(file.read_bytes())) if file.is_file() else self.work_dir
        last = Path(latest.read_pointer(owner, latest.LAST)).resolve()
        is_other = owner.resolve() != self.work_dir.resolve()
        if is_other and last.parent == self.checkpoint_dir.resolve():
            raise InputError(
                f'{self.checkpoint_dir} holds the checkpoints of {owner}. Give the work directory '
                'another name, or change default_hooks.checkpoint.out_dir.'
            )
        with atomic_write(file) as stream:
            stream.write(os.fsencode(self.work_dir.resolve()))

    def is_continued_by(self, resumed: Path, step: int) -> bool:
        """Return whether `resumed`, saved at `step`, is this run's latest intact checkpoint."""
        expected = self.checkpoint_dir / self.template.format(step)
        later = (path for path, number in self.list_checkpoints().items() if number > step)
        return expected.resolve() == resumed.resolve() and not any(map(latest.is_intact, later))

    def set_aside(
        self, outputs: Iterable[Path], keep: Collection[Path], log_dir: str
    ) -> Path | None:
        """Move the run to a new subfolder, and return that, or None if it saved no checkpoint.

        Args:
            outputs: The dumps of the run's config, and the submissions that its metrics wrote.
            keep: Files that the new run needs. They are copied instead of moved.
            log_dir: The new run's log folder, which stays.
        """
        if not (checkpoints := self.list_checkpoints()):
            return None
        names = (f'earlier_run_{number}' for number in count(1))
        folders = (self.work_dir, self.checkpoint_dir)
        name = next(name for name in names if not any((f / name).exists() for f in folders))
        logs = [path for path in self.work_dir.iterdir() if _LOG_FOLDER.fullmatch(path.name)]
        files = [*outputs, *(self.work_dir / file for file in RUN_FILES)]
        files += [path for path in logs if path.name != Path(log_dir).name]
        for pointer in (latest.LAST, latest.BEST):
            if target := latest.read_pointer(self.work_dir, pointer):
                moved = self.checkpoint_dir / name / Path(target).name
                latest.write_pointer(self.work_dir / name, pointer, moved)
        kept = {path.resolve() for path in keep}
        # The latest checkpoint moves last, so that a run that is killed here can still resume.
        for path in filter(Path.exists, [*files, *checkpoints]):
            (path.parent / name).mkdir(exist_ok=True)
            transfer = copy_atomically if path.resolve() in kept else Path.rename
            transfer(path, path.parent / name / path.name)
        for pointer in (latest.LAST, latest.BEST):
            (self.work_dir / pointer).unlink(missing_ok=True)
        return self.work_dir / name
