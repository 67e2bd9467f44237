"""The weights that a model started from, and their licences."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TypedDict
from urllib.parse import urlparse

import yaml

from vlc_mm.checkpoints.checkpoint import Checkpoint
from vlc_mm.checkpoints.io import HUB_NAME, HUB_WEIGHT_FILES
from vlc_mm.config_tree import nested_dicts

UNKNOWN = 'unknown'
# Hugging Face's identifiers. MAE's is the one in Meta's repository, whatever a copy's card says.
_LICENCES = {
    'facebook/vit-mae-base': 'cc-by-nc-4.0',
    'facebook/vit-mae-large': 'cc-by-nc-4.0',
    'facebook/vit-mae-huge': 'cc-by-nc-4.0',
    'google/siglip-base-patch16-224': 'apache-2.0',
    'google/vit-base-patch16-224': 'apache-2.0',
    'google-bert/bert-base-uncased': 'apache-2.0',
    'timm/resnet18.a1_in1k': 'apache-2.0',
    'timm/resnet50.a1_in1k': 'apache-2.0',
}
# A copy on a node with no network has any name, so it is recognised by its last LayerNorm.
_LAST_NORMS = ('transformer.norm.weight', 'towers.vision_model.post_layernorm.weight')
_NAMES_BY_DIGEST = {
    '3ba72344a8d20d09': 'facebook/vit-mae-base',
    '7f51ec49809070ef': 'google/siglip-base-patch16-224',
    '624c6566246c3ae0': 'google/vit-base-patch16-224',
}


class Origin(TypedDict):
    """One set of weights that went into a model. Checkpoints store these fields.

    Attributes:
        name: A Hugging Face name, or else the name of a file or folder without its path.
        on_hub: Whether `name` is a Hugging Face name.
        kind: As in `Checkpoint`, or None if it is not known.
        licence: Hugging Face's identifier, or `UNKNOWN`.
        data: What the weights were trained on, if vlc_mm trained them.
    """

    name: str
    on_hub: bool
    kind: str | None
    licence: str
    data: list[str]


def strip_folders(source: object) -> str:
    """Return the last part of a path or URL, which shows no user name, server or access token."""
    text = str(source)
    path = urlparse(text).path if '://' in text else os.path.abspath(text).replace('\\', '/')
    return PurePosixPath(path).name


def list_sources(config: dict) -> list[str]:
    """List the weights that a run's config starts from. `load_from` overwrites any `init_cfg`."""
    sources = [config.get('load_from')]
    for part in nested_dicts(config.get('model')):
        if 'Pretrained' in str(part.get('type')) and not config.get('load_from'):
            sources.append(part.get('checkpoint'))
        sources += [part.get('pretrained'), part.get('pretrained_words')]
    return list(dict.fromkeys(str(s) for s in sources if s and isinstance(s, str | os.PathLike)))


def _read_card_licence(card: Path) -> str:
    """Return the `license` in a model card's front matter."""
    with suppress(OSError, ValueError, yaml.YAMLError, AttributeError):
        front_matter = re.match(r'\s*---\n(.*?)\n---', card.read_text('utf-8-sig'), re.DOTALL)
        licence = yaml.safe_load(front_matter[1] if front_matter else '').get('license')
        return (
            ', '.join(map(str, licence)) if isinstance(licence, list) else str(licence or UNKNOWN)
        )
    return UNKNOWN


def _find_stated_licence(source: str, on_hub: bool, file: Path | None) -> str:
    """Return the licence that the card of a Hugging Face name or folder states."""
    if on_hub:
        from huggingface_hub import hf_hub_download

        with suppress(Exception):  # The client's errors share no base class across versions.
            return _read_card_licence(Path(hf_hub_download(source, 'README.md')))
    elif file is not None and file.name in HUB_WEIGHT_FILES:
        return _read_card_licence(file.with_name('README.md'))
    return UNKNOWN


def _recognise(checkpoint: Checkpoint) -> str | None:
    """Return the Hugging Face name of the published weights that these are a copy of, if any."""
    if not checkpoint.is_foreign:
        return None  # A model of ours may have left those weights frozen.
    for key in _LAST_NORMS:
        if (weight := checkpoint.state_dict.get(f'backbone.{key}')) is not None:
            digest = hashlib.sha256(weight.float().numpy().tobytes()).hexdigest()
            return _NAMES_BY_DIGEST.get(digest[:16])
    return None


def origin_from_name(source: str) -> Origin:
    """Describe weights by their name alone, without looking at the disk or the network."""
    on_hub = source in _LICENCES
    name = source if on_hub else strip_folders(source)
    licence = _LICENCES.get(source, UNKNOWN)
    return Origin(name=name, on_hub=on_hub, kind=None, licence=licence, data=[])


def identify(source: str, file: Path | None, checkpoint: Checkpoint | None) -> Origin:
    """Describe weights that have been loaded.

    Args:
        source: The path or name that the user gave.
        file: The local file that it led to, if any.
        checkpoint: Its content, unless that is no `Checkpoint`, as with a BERT or a ResNet.
    """
    kind = checkpoint.kind if checkpoint else None
    is_local = Path(source).expanduser().exists()
    published = _recognise(checkpoint) if checkpoint else None
    if published or (source in _LICENCES and not is_local):
        return {**origin_from_name(published or source), 'kind': kind}
    on_hub = not is_local and bool(HUB_NAME.fullmatch(source))
    name = source if on_hub else strip_folders(source)
    if is_local and file is not None and file.name in HUB_WEIGHT_FILES:
        name = strip_folders(file.parent)
    # The cards of MAE's copies state a wider licence than Meta granted.
    licence = UNKNOWN if 'MAE' in (kind or '') else _find_stated_licence(source, on_hub, file)
    return Origin(name=name, on_hub=on_hub, kind=kind, licence=licence, data=[])
