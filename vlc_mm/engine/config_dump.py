"""Saves a run's flattened config in its work directory, without ever replacing a user's file.

MMEngine writes this dump under the name of the config, over whatever is there. Here, each run also
keeps a copy in its log folder, so a file that equals such a copy is known to be an unedited dump.
"""

from copy import deepcopy
from functools import reduce
from itertools import count
from operator import getitem
from pathlib import Path

from mmengine.config import Config
from mmengine.dist import master_only
from mmengine.runner import Runner

from vlc_mm.checkpoints.latest import LAST
from vlc_mm.errors import InputError
from vlc_mm.files import atomic_write

# Like `last_checkpoint`, this file names another: the dump of the latest training run.
LAST_CONFIG = 'last_config'
# The attribute of a runner that holds, by dotted key, the settings which `--resume` has replaced.
# The dump keeps the user's, so that training it again starts as the run itself once did.
CONFIGURED_START = 'vlc_mm_configured_start'
_COPY_IN_LOG_FOLDER = 'vis_data/config.py'


def _write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def list_config_files(config: Config) -> set[Path]:
    """Return the config's file and its bases. `Config.text` has each one's path on a line."""
    paths = (line for line in (config.text or '').splitlines() if line.startswith('/'))
    return {Path(path).resolve() for path in [*paths, config.filename] if path}


def list_unedited_dumps(work_dir: Path) -> list[Path]:
    """List the dumps in `work_dir` that nobody has edited."""
    copies = {copy.read_bytes() for copy in work_dir.glob(f'*/{_COPY_IN_LOG_FOLDER}')}
    return [f for f in work_dir.glob('*.py') if f.is_file() and f.read_bytes() in copies]


def _get_dump_stem(runner: Runner) -> str:
    return Path(runner.cfg.filename or runner.timestamp).stem


@master_only
def dump_config_if_absent(runner: Runner) -> None:
    """Dump to the log folder, and to the work directory if the name is free there.

    In our runs this replaces `Runner.dump_config`, which cannot know yet whether it will train.
    """
    text = runner.cfg.pretty_text
    _write_text(Path(runner.log_dir, _COPY_IN_LOG_FOLDER), text)
    dump = Path(runner.work_dir, f'{_get_dump_stem(runner)}.py')
    if not dump.exists() and not any(
        Path(runner.work_dir, n).exists() for n in (LAST, LAST_CONFIG)
    ):
        _write_text(dump, text)


def dump_training_config(runner: Runner) -> None:
    """Dump under the config's name or, if a user's file has that, under NAME_dump1.py and so on."""
    work_dir, stem = Path(runner.work_dir), _get_dump_stem(runner)
    inputs = list_config_files(runner.cfg)
    replaceable = [file for file in list_unedited_dumps(work_dir) if file.resolve() not in inputs]
    paths = (work_dir / (f'{stem}_dump{n}.py' if n else f'{stem}.py') for n in count())
    dump = next(path for path in paths if path in replaceable or not path.exists())
    config = deepcopy(runner.cfg)
    for key, value in getattr(runner, CONFIGURED_START, {}).items():
        *parents, name = key.split('.')
        reduce(getitem, parents, config)[name] = value  # Merging could not put a dict over None.
    text = config.pretty_text
    for file in (Path(runner.log_dir, _COPY_IN_LOG_FOLDER), dump):
        _write_text(file, text)
    _write_text(work_dir / LAST_CONFIG, dump.name)


def is_training_dump(file: Path) -> bool:
    """Return whether `file` is the dump of the run in its folder."""
    pointer = file.with_name(LAST_CONFIG)
    return pointer.is_file() and pointer.read_text().strip() == file.name


def find_training_config(work_dir: Path) -> Path:
    """Return the dump of the run that trained in `work_dir`.

    Raises:
        InputError: If the folder has none, or several and does not say which is the latest.
    """
    pointer = work_dir / LAST_CONFIG
    if pointer.is_file() and (dump := work_dir / pointer.read_text().strip()).is_file():
        return dump
    files = sorted(work_dir.glob('*.py'))
    if len(files) != 1:
        raise InputError(
            f'{work_dir} holds {len(files)} configs, so it is not known which one trained it. Give '
            f'the config first: vlc-mm test CONFIG {work_dir}'
        )
    return files[0]
