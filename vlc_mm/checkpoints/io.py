"""Where a checkpoint comes from: a file, a folder, a URL, or a model's name."""

import re
import warnings
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmengine.runner.checkpoint import CheckpointLoader
from safetensors import SafetensorError
from safetensors.torch import load_file

from vlc_mm.checkpoints import hub_files
from vlc_mm.checkpoints.latest import latest_intact
from vlc_mm.compat.checkpoint_loading import download, load_safely
from vlc_mm.errors import InputError

_HUB_FILES = ('model.safetensors', 'pytorch_model.bin')
_FILE_SUFFIXES = ('.pth', '.pt', '.ckpt', '.bin', '.safetensors', '.pkl')
_CHOICES = (
    "Give a checkpoint file, a run's work folder, a Hugging Face name or folder "
    '(facebook/vit-mae-base), or an MMPretrain model name.'
)


def _from_hub(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    def fetch_beside(filename: str) -> None:
        with suppress(Exception):
            hf_hub_download(name, filename)

    failures = []
    for filename in _HUB_FILES:
        try:
            weights = Path(hf_hub_download(name, filename))
            fetch_beside('config.json')
            for other in hub_files.needed_beside_config(weights.parent):
                fetch_beside(other)
            return weights
        except Exception as error:  # The client's errors share no base class across versions.
            failures.append(error)
    raise InputError(
        f'{name} is not a local path, and Hugging Face did not supply it '
        f'({type(failures[0]).__name__}). Check the name; on a node with no network, download the '
        'model elsewhere and give its folder.'
    ) from failures[0]


def _from_mmpretrain(name: str) -> Path:
    from mmpretrain.apis.model import ModelHub

    try:
        weights = ModelHub.get(name).weights
    except ValueError:
        raise InputError(f'{name} is neither a file nor a known model. {_CHOICES}') from None
    if not weights:
        raise InputError(f'The model {name} has no published weights. {_CHOICES}')
    return locate(weights)


def locate(source: str) -> Path:
    """The local file behind `source`, downloaded if need be."""
    if source.startswith(('http://', 'https://')):
        return download(source)
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        for filename in _HUB_FILES:
            if (path / filename).is_file():
                return path / filename
        latest, damaged = latest_intact(str(path))
        if latest is None:
            names, runs = ', '.join(_HUB_FILES), sorted(path.glob('*/last_checkpoint'))
            remedy = f'Give a folder in it, such as {runs[-1].parent}.' if runs else _CHOICES
            raise InputError(f'The folder {source} holds no {names} or iter_N.pth. {remedy}')
        for file in damaged:
            warnings.warn(f'{file} is cut short or damaged. Taking {latest}.', stacklevel=1)
        return locate(latest)
    if not source.endswith(_FILE_SUFFIXES):
        if re.fullmatch(r'\w[\w.-]*/\w[\w.-]*', source):
            return _from_hub(source)
        if '/' not in source:
            return _from_mmpretrain(source)
    raise InputError(f'The checkpoint {source} does not exist. {_CHOICES}')


def _read(path: Path, map_location: Any, lazily: bool) -> Any:
    if path.suffix != '.safetensors':
        return load_safely(path, map_location, lazily)
    try:
        return load_file(path)
    except SafetensorError as error:
        raise InputError(f'{path} is cut short or damaged ({error}). Copy it again.') from error


def _stated(path: Path, checkpoint: dict) -> dict:
    if isinstance(lightning := checkpoint.get('hyper_parameters'), dict):
        config = lightning.get('config', lightning)
        return dict(config) if isinstance(config, dict) else {}
    return hub_files.stated_in(path.parent) if path.name in _HUB_FILES else {}


def _with_metadata(state: dict, **facts: Any) -> OrderedDict:
    """Note `facts` where torch hands them to the model as it loads."""
    tagged: Any = OrderedDict(state)
    tagged._metadata = OrderedDict(getattr(state, '_metadata', {}))
    tagged._metadata[''] = {**tagged._metadata.get('', {}), **facts}
    return tagged


def read_checkpoint(source: str, map_location: Any = 'cpu', lazily: bool = False) -> dict:
    """Read `source` without running any of its code; `lazily`, each tensor only when it is used."""
    path = locate(str(source))
    checkpoint = _read(path, map_location, lazily)
    if not isinstance(checkpoint, dict):
        raise InputError(f'{source} holds a {type(checkpoint).__name__}, not weights. {_CHOICES}')
    facts = dict(source=source, stated=_stated(path, checkpoint))
    if isinstance(checkpoint.get('model'), dict) and 'pos_embed' in checkpoint['model']:
        checkpoint = {'state_dict': checkpoint['model']}  # Meta's MAE files.
    if isinstance(checkpoint.get('state_dict'), dict):
        checkpoint['state_dict'] = _with_metadata(checkpoint['state_dict'], **facts)
    else:
        checkpoint = _with_metadata(checkpoint, **facts)
    return checkpoint


def register_loader() -> None:
    """Serve `load_from`, `init_cfg` and `get_model` alike."""

    # MMEngine logs what follows "load_from_" as the name of the backend.
    @CheckpointLoader.register_scheme(('', 'http://', 'https://'), force=True)
    def load_from_vlc_mm(filename: str, map_location: Any = None) -> dict:
        return read_checkpoint(filename, map_location)
