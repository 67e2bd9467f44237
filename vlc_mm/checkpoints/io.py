"""Reads a checkpoint from a file, a folder, a URL or a model's name, and writes one atomically.

Reading never runs code from the file. `vlc_mm.integration.runner` makes MMEngine use these
functions for our runs and models.
"""

import hashlib
import re
import sys
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import torch
from mmengine import dist, runner
from safetensors import SafetensorError
from safetensors.torch import load_file

from vlc_mm.checkpoints import hub_files
from vlc_mm.checkpoints.latest import LAST, choose_checkpoint
from vlc_mm.compat.checkpoint_loading import load_safely
from vlc_mm.errors import InputError
from vlc_mm.files import atomic_write

_URL_SCHEMES = ('http://', 'https://')
HUB_WEIGHT_FILES = ('model.safetensors', 'pytorch_model.bin')
HUB_NAME = re.compile(r'\w[\w.-]*/\w[\w.-]*')
FILE_SUFFIXES = ('.pth', '.pt', '.ckpt', '.bin', '.safetensors', '.pkl')
_CHOICES = (
    "Give a checkpoint file, a run's work directory, a Hugging Face name or folder "
    '(facebook/vit-mae-base), or an MMPretrain model name.'
)


def download(url: str) -> Path:
    """Download `url` into torch's cache unless it is there, and return the file.

    The name includes a hash of the URL, so two files that share a name do not collide. The file
    appears atomically, so all ranks may download at once.
    """
    digest = hashlib.sha256(url.encode()).hexdigest()[:8]
    path = Path(torch.hub.get_dir(), 'checkpoints', f'{digest}-{Path(urlparse(url).path).name}')
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(url, str(path))
        except OSError as error:
            raise InputError(
                f'{url} cannot be downloaded ({error}). On a node with no network, fetch it '
                'elsewhere and give the path of the file.'
            ) from error
    return path


def _download_from_hub(name: str) -> Path:
    """Download a Hugging Face model's weights, and the settings that belong beside them."""
    from huggingface_hub import hf_hub_download

    def download_if_present(filename: str) -> None:
        with suppress(Exception):
            hf_hub_download(name, filename)

    failures = []
    for filename in HUB_WEIGHT_FILES:
        try:
            weights = Path(hf_hub_download(name, filename))
            download_if_present('config.json')
            for companion in hub_files.list_companion_files(weights.parent):
                download_if_present(companion)
            return weights
        except Exception as error:  # The client's errors share no base class across versions.
            failures.append(error)
    raise InputError(
        f'{name} is not a local path, and Hugging Face did not supply it '
        f'({type(failures[0]).__name__}). Check the name; on a node with no network, download the '
        'model elsewhere and give its folder.'
    ) from failures[0]


def _download_from_mmpretrain(name: str) -> Path:
    from mmpretrain.apis.model import ModelHub

    try:
        weights = ModelHub.get(name).weights
    except ValueError:
        raise InputError(f'{name} is neither a file nor a known model. {_CHOICES}') from None
    if not weights:
        raise InputError(f'The model {name} has no published weights. {_CHOICES}')
    return locate_checkpoint(weights)


def _choose_in_folder(folder: Path) -> str:
    """Return the weights that a folder stands for, and say which they are if there was a choice."""
    exported = [str(folder / name) for name in HUB_WEIGHT_FILES if (folder / name).is_file()]
    if exported and not (folder / LAST).exists():
        return exported[0]
    # A file that was converted in a work directory may be of an earlier run.
    choice = choose_checkpoint(folder) or ((exported[0], 'converted') if exported else None)
    if choice is None:
        names = ', '.join(HUB_WEIGHT_FILES)
        runs = sorted(folder.glob(f'*/{LAST}'), key=lambda file: file.stat().st_mtime)
        remedy = f'Give a folder in it, such as {runs[-1].parent}.' if runs else _CHOICES
        raise InputError(f'The folder {folder} holds no {names} or iter_N.pth. {remedy}')
    file, kind = choice
    if dist.is_main_process():  # The standard output is for results.
        print(f'Using {file}, the {kind} checkpoint in {folder}.', file=sys.stderr)
    return file


def locate_checkpoint(source: str) -> Path:
    """Return the local file that holds the weights of `source`, downloading it if necessary.

    Args:
        source: A file, a URL, a Hugging Face name or folder, an MMPretrain model name, or a run's
            work directory, which stands for its best or latest checkpoint; see `choose_checkpoint`.

    Raises:
        InputError: If `source` is none of these.
    """
    if source.startswith(_URL_SCHEMES):
        return download(source)
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        return locate_checkpoint(_choose_in_folder(path))
    if not source.endswith(FILE_SUFFIXES):
        if HUB_NAME.fullmatch(source):
            return _download_from_hub(source)
        if '/' not in source:
            return _download_from_mmpretrain(source)
    raise InputError(f'The checkpoint {source} does not exist. {_CHOICES}')


def _read_file(path: Path, map_location: Any, lazily: bool) -> Any:
    if path.suffix != '.safetensors':
        return load_safely(path, map_location, lazily)
    try:
        return load_file(path)
    except SafetensorError as error:
        raise InputError(f'{path} is cut short or damaged ({error}). Copy it again.') from error


def _read_foreign_settings(path: Path, checkpoint: dict) -> dict:
    """Return Lightning's hyperparameters, or the settings in a Hugging Face folder, if any."""
    if isinstance(lightning := checkpoint.get('hyper_parameters'), dict):
        config = lightning.get('config', lightning)
        return dict(config) if isinstance(config, dict) else {}
    return hub_files.read_settings(path.parent) if path.name in HUB_WEIGHT_FILES else {}


def _attach_metadata(state_dict: dict, metadata: dict) -> OrderedDict:
    """Store `metadata` where `load_state_dict` passes it to the root module as `local_metadata`."""
    tagged: Any = OrderedDict(state_dict)
    tagged._metadata = OrderedDict(getattr(state_dict, '_metadata', {}))
    tagged._metadata[''] = {**tagged._metadata.get('', {}), **metadata}
    return tagged


def can_read_checkpoint(source: str) -> bool:
    """Return whether `read_checkpoint` serves `source`.

    It serves everything but the other schemes registered with MMEngine's `CheckpointLoader`, such
    as s3:// and torchvision://.
    """
    other_schemes = set(runner.CheckpointLoader._schemes) - {'', *_URL_SCHEMES}
    return not any(re.match(scheme, source) for scheme in other_schemes)


def read_checkpoint(source: str, map_location: Any = 'cpu', lazily: bool = False) -> dict:
    """Read a checkpoint without running any of its code.

    Args:
        source: Anything that `locate_checkpoint` accepts.
        map_location: As in `torch.load`.
        lazily: Memory-map a torch file, so that each tensor is read only when it is used.

    Returns:
        The file's contents: a state dict, or a dict with one under 'state_dict'. That state dict's
        `_metadata['']` holds `source`, the local `file`, and as `stated` the settings that a
        Lightning file or a Hugging Face folder gives.

    Raises:
        InputError: If the file is missing or damaged, holds no weights, or could run code.
    """
    path = locate_checkpoint(str(source))
    checkpoint = _read_file(path, map_location, lazily)
    if not isinstance(checkpoint, dict):
        raise InputError(f'{source} holds a {type(checkpoint).__name__}, not weights. {_CHOICES}')
    metadata = dict(source=source, file=str(path), stated=_read_foreign_settings(path, checkpoint))
    if isinstance(checkpoint.get('model'), dict) and 'pos_embed' in checkpoint['model']:
        checkpoint = {'state_dict': checkpoint['model']}  # Meta's MAE files.
    if not isinstance(checkpoint.get('state_dict'), dict):
        return _attach_metadata(checkpoint, metadata)
    checkpoint['state_dict'] = _attach_metadata(checkpoint['state_dict'], metadata)
    return checkpoint


def file_of(content: dict) -> Path:
    """Return the local file that `read_checkpoint` read `content` from."""
    return Path(content.get('state_dict', content)._metadata['']['file'])


def list_input_files(source: str | Path, file: Path) -> list[str | Path]:
    """List what an output must not replace: `source`, its `file`, and a run's other checkpoints."""
    folder = file.parent
    patterns = ('iter_*.pth', 'epoch_*.pth', 'best_*.pth') if (folder / LAST).exists() else ()
    return [source, file, *(path for pattern in patterns for path in folder.glob(pattern))]


def load_from_vlc_mm(filename: str, map_location: Any = None) -> dict:
    """Call `read_checkpoint` for MMEngine, which logs what follows `load_from_` as the backend."""
    return read_checkpoint(filename, map_location)


def load_url(url: str, map_location: Any = None, **_: Any) -> Any:
    """Download and read a file without running its code, for schemes such as torchvision://."""
    return load_safely(download(url), map_location)


def save_checkpoint(checkpoint: dict, filename: str, **backend: Any) -> None:
    """Write a checkpoint atomically, so that a kill or a full disk never leaves a partial file.

    The arguments are those of MMEngine's `save_checkpoint`, which writes in place.
    """
    if '://' in str(filename):  # Object stores show a file only once it is complete.
        return runner.save_checkpoint(checkpoint, filename, **backend)
    try:
        with atomic_write(filename) as file:
            torch.save(checkpoint, file)
    except (OSError, RuntimeError) as error:
        # torch reports a failed write as a RuntimeError of its own.
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise InputError(
            f'{filename} could not be written ({cause}). Earlier checkpoints are intact: make '
            'room, then continue with --resume.'
        ) from error
