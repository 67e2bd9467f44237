"""Writes a checkpoint for publishing, or for MMPretrain's `VisionTransformer`."""

import io
import logging
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from mmengine.logging import print_log

from vlc_mm.checkpoints import metadata, read_checkpoint
from vlc_mm.checkpoints.build import build_loaded, stored_config
from vlc_mm.checkpoints.checkpoint import IMAGENET_PIXELS, Checkpoint, contents_of
from vlc_mm.checkpoints.converters import vision_transformer
from vlc_mm.checkpoints.converters.mae import StateDict
from vlc_mm.errors import InputError
from vlc_mm.files import atomic_write_output
from vlc_mm.models import VLCVQA, VLCTask

_SUFFIXES = {'vlc': '.safetensors', 'mmpretrain': '.pth'}
_BERT_VOCABULARY = 30522


def _warn(message: str) -> None:
    print_log(message, logger='current', level=logging.WARNING)


def _facts_of(model: Any, contents: Checkpoint, named_tokenizer: bool) -> dict[str, Any]:
    if named_tokenizer or contents.fields.get('tokenizer'):
        model.tokenizer  # noqa: B018  (It is read at first use.)
    elif model.backbone.vocab_size == _BERT_VOCABULARY or 'tokenizer' in model.arguments:
        try:
            model.tokenizer  # noqa: B018
        except InputError as error:
            _warn(str(error))
    facts = metadata.unpack(model.get_extra_state())
    if not facts['tokenizer']:
        _warn('The file will hold no vocabulary. To add one, give --tokenizer.')
    if isinstance(model, VLCVQA) and not model.has_answers:
        _warn('The file will hold no answer list. To add one, give --answers.')
    return facts


def _described(checkpoint: dict, contents: Checkpoint, options: dict[str, str]) -> StateDict:
    """Every weight, also of heads that the main task does not use, and one description."""
    config, fields = stored_config(checkpoint, contents), dict(contents.fields)
    if 'answers' in options and not contents.holds('vqa_head.'):
        raise InputError(f'{contents.source} has no VQA head. Drop --answers.')
    if 'tokenizer' in options and (
        fields.get('tokenizer') or contents.vision_only or 'words' in fields
    ):
        raise InputError(f'{contents.source} needs no vocabulary. Drop --tokenizer.')
    model, key = build_loaded({**config, **options}, checkpoint, contents.source), metadata.KEY
    if isinstance(model, VLCTask) and not contents.vision_only:
        fields.update(_facts_of(model, contents, 'tokenizer' in options))
    elif config['type'] == 'VLCTask':
        fields.update(heads=contents.arch()['heads'])
    else:
        fields.update(model=config)
    return {**contents.weights, key: metadata.pack(**fields)}


def convert(
    source: str | PathLike,
    target: str | PathLike,
    to: str = 'vlc',
    answers: str | None = None,
    tokenizer: str | None = None,
    force: bool = False,
) -> dict | None:
    """Returns, for 'mmpretrain', the configs of the `backbone` and its `data_preprocessor`."""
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
        raise InputError(f'Vision weights have no use for --{next(iter(options))}. Drop it.')
    checkpoint = read_checkpoint(str(source), lazily=True)
    contents, config = contents_of(checkpoint), None
    if to == 'vlc':
        state = _described(checkpoint, contents, options)
    elif contents.backbone_type != 'VLCEncoder':
        raise InputError(
            f"{contents.source} has a {contents.backbone_type}, which MMPretrain's "
            'VisionTransformer does not support. Drop --to.'
        )
    else:
        build_loaded(stored_config(checkpoint, contents, 'VLCTask'), checkpoint, contents.source)
        state, backbone = vision_transformer.export(contents)
        pixels = contents.fields.get('pixels') or IMAGENET_PIXELS
        config = dict(data_preprocessor=dict(pixels, to_rgb=True), backbone=backbone)
    # A view would bring all of its storage along, and safetensors refuses shared ones.
    state = {k: v.detach().clone(memory_format=torch.contiguous_format) for k, v in state.items()}
    content = io.BytesIO()
    if config:
        torch.save({'meta': config, 'state_dict': state}, content)
    else:
        content.write(safetensors.torch.save(state, {'format': 'pt'}))
    with atomic_write_output(target) as file:
        file.write(content.getbuffer())
    return config
