"""A ready model from a checkpoint alone."""

import re
from os import PathLike
from typing import Any

import torch
from mmengine.config import Config
from mmengine.registry import DefaultScope
from mmpretrain.registry import MODELS

from vlc_mm.checkpoints import metadata, read_checkpoint
from vlc_mm.checkpoints.checkpoint import Checkpoint, contents_of
from vlc_mm.checkpoints.infer_config import infer_model
from vlc_mm.checkpoints.loading import require_trained
from vlc_mm.checkpoints.saved_config import saved_model
from vlc_mm.config_tree import nested_dicts
from vlc_mm.errors import InputError

_HARMLESS_PARTS = (
    *('ImageClassifier', 'ClsDataPreprocessor', 'GlobalAveragePooling', 'LinearClsHead'),
    *('MultiLabelLinearClsHead', 'CrossEntropyLoss', 'LabelSmoothLoss', 'BN', 'GN'),
)


def _require_known_parts(config: dict, source: str) -> None:
    """A `type` may be any import path, and some of OpenMMLab's classes fetch and run code."""
    for part in nested_dicts(config):
        if 'type' in part:
            name = re.sub(r'^(mmpretrain|vlc_mm)\.', '', str(part['type']))
            package = getattr(MODELS.module_dict.get(name), '__module__', 'mmengine').split('.')[0]
            if package in ('mmengine', 'mmpretrain') and name not in _HARMLESS_PARTS:
                raise InputError(
                    f'{source} names a {name}, which is not built on the word of a checkpoint. If '
                    'it is yours, import it first; otherwise build the model from its config file.'
                )


def stored_config(
    checkpoint: dict, contents: Checkpoint, task: str | None = None
) -> dict[str, Any]:
    stored = contents.fields.get('model') or saved_model(checkpoint)
    if stored and task in (None, str(stored.get('type')).rpartition('.')[2]):
        config = metadata.storable(stored)
        _require_known_parts(config, contents.source)
        return config
    own = contents.fields.get('task', 'VLCTask').replace('VLCBackbone', 'VLCTask')
    return infer_model(contents, task or own)


def build_loaded(config: dict, checkpoint: dict, source: str, whole: bool = True) -> Any:
    """Unless `whole`, parts that the checkpoint lacks may stay untrained."""
    # New weights are drawn before they are overwritten; that must not move the caller's seed.
    with DefaultScope.overwrite_default_scope('mmpretrain'), torch.random.fork_rng([]):
        try:
            model = MODELS.build(config)
        except (TypeError, KeyError, AttributeError) as error:
            raise InputError(
                f'The model of {source} cannot be built ({error}). Check the options given, or '
                'upgrade vlc_mm.'
            ) from error
    state = checkpoint.get('state_dict', checkpoint)
    missing = model.load_state_dict(state, strict=False).missing_keys
    if whole and config['type'] != 'VLCTask':
        require_trained(model, missing)
    return model.eval()


def load_model(
    path: str | PathLike, task: str | None = None, device: str = 'cpu', **options: Any
) -> Any:
    """The model that a checkpoint holds, in eval mode. None of the file's code is run.

    Args:
        path: A file, folder, URL or Hugging Face name: ours, the authors', ViLT, MAE or ViT.
        task: A class, such as 'VLCMatching', where the checkpoint has the heads of several.
            'VLCTask' is the encoder alone.
        options: Arguments of that class, such as `answers` or `tokenizer`. A dict is merged.
    """
    checkpoint = read_checkpoint(str(path), lazily=True)
    config = Config(stored_config(checkpoint, contents_of(checkpoint), task))
    config.merge_from_dict(options)
    return build_loaded(config.to_dict(), checkpoint, str(path)).to(device)
