"""Rewrites a checkpoint as one self-describing file, or for MMPretrain's `VisionTransformer`."""

import io
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from mmengine.logging import MMLogger

from vlc_mm.checkpoints import Checkpoint, build_model, load_checkpoint, metadata
from vlc_mm.checkpoints.build import model_config
from vlc_mm.checkpoints.checkpoint import IMAGENET_PIXELS
from vlc_mm.checkpoints.converters import StateDict, vision_transformer
from vlc_mm.errors import InputError
from vlc_mm.files import atomic_write_output
from vlc_mm.models import VLCTask

_SUFFIXES = {'vlc': '.safetensors', 'mmpretrain': '.pth'}
_BERT_VOCAB_SIZE = 30522


def _collect_metadata(model: VLCTask, checkpoint: Checkpoint) -> metadata.CheckpointMetadata:
    """Return the model's metadata, with its vocabulary if that can be found."""
    logger = MMLogger.get_current_instance()
    # The tokenizer is read at its first use, and only then becomes part of the metadata.
    if model.backbone.vocab_size == _BERT_VOCAB_SIZE or 'tokenizer' in model.arguments:
        try:
            model.tokenizer  # noqa: B018
        except InputError as error:
            logger.warning(str(error))
    fields = metadata.unpack(model.get_extra_state())
    if not fields['tokenizer']:
        logger.warning('The file will hold no vocabulary. To add one, give --tokenizer.')
    if checkpoint.has('vqa_head.') and not fields.get('answers', True):
        logger.warning('The file will hold no answer list. To add one, give --answers.')
    return fields


def _add_metadata(checkpoint: Checkpoint, options: dict[str, Any]) -> StateDict:
    """Return every weight, also of heads that the main task does not use, with full metadata."""
    fields = checkpoint.metadata.copy()
    if 'answers' in options and not checkpoint.has('vqa_head.'):
        raise InputError(f'{checkpoint.source} has no VQA head. Drop --answers.')
    needs_vocabulary = not (fields.get('tokenizer') or checkpoint.vision_only or 'words' in fields)
    if 'tokenizer' in options and not needs_vocabulary:
        raise InputError(f'{checkpoint.source} needs no vocabulary. Drop --tokenizer.')
    model = build_model(checkpoint, None, options)
    if 'tokenizer' in options:
        model.tokenizer  # noqa: B018  (A tokenizer that the user named must be readable.)
    if not isinstance(model, VLCTask):
        fields['model'] = model_config(checkpoint)
    elif checkpoint.vision_only:
        fields['heads'] = checkpoint.arch()['heads']
    else:
        fields.update(_collect_metadata(model, checkpoint))
    return {**checkpoint.state_dict, metadata.KEY: metadata.pack(**fields)}


def convert(
    source: str | PathLike,
    target: str | PathLike,
    to: str = 'vlc',
    answers: str | None = None,
    tokenizer: str | None = None,
    force: bool = False,
) -> dict | None:
    """Write a checkpoint's weights, without its training state, in a format for sharing.

    Args:
        source: Whatever `load_model` takes.
        target: A `.safetensors` file for 'vlc', or a `.pth` file for 'mmpretrain'.
        to: 'vlc' keeps every weight, with the metadata that `load_model` needs. 'mmpretrain' keeps
            the vision weights, for MMPretrain's `VisionTransformer`.
        answers: The file of the answer list, for a VQA head that has none.
        tokenizer: A name, folder or vocab.txt, for weights that have no vocabulary.
        force: Replace an existing `target`.

    Returns:
        For 'mmpretrain', the configs of the `backbone` and its `data_preprocessor`. Otherwise None.
    """
    target = Path(target).expanduser()
    if target.suffix != _SUFFIXES.get(to):
        raise InputError(
            f'Cannot write {target} for {to}. End its name with .safetensors or, with '
            '--to mmpretrain, with .pth.'
        )
    if target.exists() and not force:
        raise InputError(f'{target} exists. Choose another name, or replace it with --force.')
    options = {k: v for k, v in dict(answers=answers, tokenizer=tokenizer).items() if v}
    if options and to != 'vlc':
        raise InputError(f'--{next(iter(options))} does not apply to --to mmpretrain. Drop it.')
    checkpoint = load_checkpoint(source)
    if to == 'vlc':
        state, config = _add_metadata(checkpoint, options), None
    elif checkpoint.backbone_type != 'VLCEncoder':
        raise InputError(
            f"{checkpoint.source} has a {checkpoint.backbone_type}, which MMPretrain's "
            'VisionTransformer does not support. Drop --to.'
        )
    else:
        to_rgb = build_model(checkpoint, 'VLCTask', {}).data_preprocessor.to_rgb
        state, backbone = vision_transformer.convert(checkpoint)
        pixels = checkpoint.metadata.get('pixels') or IMAGENET_PIXELS
        config = dict(data_preprocessor=dict(pixels, to_rgb=to_rgb), backbone=backbone)
    # torch would save all of a view's storage, and safetensors refuses tensors that share one.
    state = {k: v.detach().clone(memory_format=torch.contiguous_format) for k, v in state.items()}
    with atomic_write_output(target) as file:
        if to == 'vlc':
            file.write(safetensors.torch.save(state, {'format': 'pt'}))
        else:  # Given the file itself, torch would report a full disk as an obscure RuntimeError.
            torch.save({'meta': config, 'state_dict': state}, buffer := io.BytesIO())
            file.write(buffer.getbuffer())
    return config
