"""Saves a run's flattened config in its work folder, without ever replacing a user's file.

MMEngine writes this dump under the name of the config, over whatever is there. Here, each run also
keeps a copy in its log folder, so a file that equals such a copy is known to be an unedited dump.
"""

from itertools import count
from pathlib import Path

from mmengine.config import Config
from mmengine.dist import master_only
from mmengine.runner import Runner

from vlc_mm.errors import InputError
from vlc_mm.files import atomic_write

# Like `last_checkpoint`, this file names another: the dump of the latest training run.
LAST_CONFIG = 'last_config'
_COPY_IN_LOG_FOLDER = 'vis_data/config.py'


def _write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def list_config_files(config: Config) -> set[Path]:
    """Return the config's file and its bases. `Config.text` has each one's path on a line."""
    paths = (line for line in (config.text or '').splitlines() if line.startswith('/'))
    return {Path(path).resolve() for path in [*paths, config.filename] if path}


def list_unedited_dumps(work_dir: Path, config: Config) -> list[Path]:
    """List the dumps in `work_dir` that nobody has edited, and that `config` was not read from."""
    copies = {copy.read_bytes() for copy in work_dir.glob(f'*/{_COPY_IN_LOG_FOLDER}')}
    inputs = list_config_files(config)
    files = (file for file in work_dir.glob('*.py') if file.is_file())
    return [file for file in files if file.resolve() not in inputs and file.read_bytes() in copies]


def _get_dump_stem(runner: Runner) -> str:
    return Path(runner.cfg.filename or runner.timestamp).stem


@master_only
def dump_config_if_absent(runner: Runner) -> None:
    """Dump to the log folder, and to the work folder if the name is free there.

    In our runs this replaces `Runner.dump_config`, which cannot know yet whether it will train.
    """
    text = runner.cfg.pretty_text
    _write_text(Path(runner.log_dir, _COPY_IN_LOG_FOLDER), text)
    dump = Path(runner.work_dir, f'{_get_dump_stem(runner)}.py')
    if not dump.exists() and not Path(runner.work_dir, LAST_CONFIG).exists():
        _write_text(dump, text)


def dump_training_config(runner: Runner) -> None:
    """Dump under the config's name or, if a user's file has that, under NAME_dump1.py and so on."""
    work_dir, stem = Path(runner.work_dir), _get_dump_stem(runner)
    replaceable = list_unedited_dumps(work_dir, runner.cfg)
    paths = (work_dir / (f'{stem}_dump{n}.py' if n else f'{stem}.py') for n in count())
    dump = next(path for path in paths if path in replaceable or not path.exists())
    _write_text(dump, runner.cfg.pretty_text)
    _write_text(work_dir / LAST_CONFIG, dump.name)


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
