"""Rewrites a checkpoint for sharing: as a folder, as one file, or for MMPretrain's ViT."""

import io
import os
from copy import deepcopy
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from mmengine.logging import MMLogger
from mmpretrain.registry import MODELS
from torch import Tensor

from vlc_mm.checkpoints import Checkpoint, build_model, metadata, read_checkpoint
from vlc_mm.checkpoints.build import model_config
from vlc_mm.checkpoints.checkpoint import IMAGENET_PIXELS, from_content
from vlc_mm.checkpoints.converters import StateDict, vision_transformer
from vlc_mm.checkpoints.io import FILE_SUFFIXES, file_of, list_input_files
from vlc_mm.checkpoints.origins import strip_folders
from vlc_mm.checkpoints.training_record import read_training_record
from vlc_mm.config_tree import nested_dicts
from vlc_mm.errors import InputError
from vlc_mm.export import model_folder
from vlc_mm.export.model_card import write_card
from vlc_mm.export.summary import summarise
from vlc_mm.files import atomic_write_output, check_output
from vlc_mm.models import TaskSpec, VLCTask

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


def _require_self_contained(model: Any, checkpoint: Checkpoint, fields: Any) -> None:
    """Refuse to write a folder with which its receiver could not predict."""
    if isinstance(model, VLCTask) and not (fields.get('tokenizer') or checkpoint.vision_only):
        raise InputError(f'{checkpoint.source} holds no vocabulary. Give one with --tokenizer.')
    if checkpoint.has('vqa_head.') and not fields.get('answers', True):
        raise InputError(f'{checkpoint.source} holds no answer list. Give one with --answers.')


def _complete_metadata(checkpoint: Checkpoint, options: dict[str, Any]) -> tuple[Any, Any]:
    """Build the checkpoint's model, and return it with all the metadata that rebuilds it."""
    fields: Any = {**checkpoint.metadata, 'format_version': metadata.FORMAT_VERSION}  # No LoRA.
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
    return model, fields


def _strip_paths(node: Any, stripped: list[str]) -> Any:
    """Copy a config with only the last part of each absolute path, and list those in `stripped`."""
    if isinstance(node, dict):
        return {key: _strip_paths(value, stripped) for key, value in node.items()}
    if isinstance(node, list):
        return [_strip_paths(item, stripped) for item in node]
    if isinstance(node, str) and os.path.isabs(os.path.expanduser(node)) and strip_folders(node):
        stripped.append(node)
        return strip_folders(node)
    return node


def _pack_for_sharing(fields: Any) -> Tensor:
    """Pack metadata without the paths of this machine."""
    fields, stripped = deepcopy(fields), list[str]()
    for part in nested_dicts(fields.get('model')):
        if os.path.isabs(str(part.get('tokenizer'))):  # The vocabulary itself is stored.
            del part['tokenizer']
    for key in {'model', 'steps'} & fields.keys():
        fields[key] = _strip_paths(fields[key], stripped if key == 'model' else [])
    for path in stripped:
        MMLogger.get_current_instance().warning(
            f"The model's config names {path}, of which only {strip_folders(path)} is stored. If "
            'the model reads it, hand it over too: it is looked for in the current folder.'
        )
    return metadata.pack(**fields)


def _collect_weights(checkpoint: Checkpoint, fields: Any) -> StateDict:
    """Return every weight, also of heads that the main task does not use, with the metadata."""
    state = dict(checkpoint.state_dict)
    for key in [key for key in state if key.endswith(f'.{metadata.KEY}')]:  # A captioner's VLC.
        state[key] = _pack_for_sharing(metadata.unpack(state[key], checkpoint.source))
    return _copy_tensors({**state, metadata.KEY: _pack_for_sharing(fields)})


def _copy_tensors(state: StateDict) -> StateDict:
    # torch would save all of a view's storage, and safetensors refuses tensors that share one.
    return {k: v.detach().clone(memory_format=torch.contiguous_format) for k, v in state.items()}


def _find_spec(model: Any, checkpoint: Checkpoint) -> TaskSpec | None:
    """Return how `Predictor` serves the checkpoint of `model`, or None if it cannot predict."""
    if isinstance(model, VLCTask):
        task = model.inference_task(checkpoint)
        model = MODELS.get(task) if task else model
    if not hasattr(model, 'predict') or 'mle' not in checkpoint.metadata.get('stages', ['mle']):
        return None
    return getattr(model, 'spec', TaskSpec(needs_text=False))


def _write_vision_transformer(checkpoint: Checkpoint, target: Path) -> dict:
    if checkpoint.backbone_type != 'VLCEncoder':
        raise InputError(
            f"{checkpoint.source} has a {checkpoint.backbone_type}, which MMPretrain's "
            'VisionTransformer does not support. Drop --to.'
        )
    to_rgb = build_model(checkpoint, 'VLCTask', {}).data_preprocessor.to_rgb
    state, backbone = vision_transformer.convert(checkpoint)
    pixels = checkpoint.metadata.get('pixels') or IMAGENET_PIXELS
    config = dict(data_preprocessor=dict(pixels, to_rgb=to_rgb), backbone=backbone)
    # Given the file itself, torch would report a full disk as an obscure RuntimeError.
    torch.save({'meta': config, 'state_dict': _copy_tensors(state)}, buffer := io.BytesIO())
    with atomic_write_output(target) as file:
        file.write(buffer.getbuffer())
    return config


def _names_folder(target: Path, to: str) -> bool:
    """Return whether `target` is to be a folder, and refuse a name that suits no output."""
    if target.suffix == _SUFFIXES.get(to):
        return False
    if to != 'vlc' or target.suffix.lower() in (*FILE_SUFFIXES, '.safetensor', '.onnx'):
        raise InputError(
            f'Cannot write {target} for {to}. Name a folder, a .safetensors file or, with '
            '--to mmpretrain, a .pth file.'
        )
    return True


def convert(
    source: str | PathLike,
    target: str | PathLike,
    to: str = 'vlc',
    answers: str | None = None,
    tokenizer: str | None = None,
    force: bool = False,
) -> dict | None:
    """Convert a checkpoint to a format for sharing, without its optimizer state.

    LoRA adapters are merged into the weights. Absolute paths in the stored config are reduced to
    file names. If the conversion fails, it leaves no partial output.

    Args:
        source: Any source that `load_model` accepts.
        target: A `.safetensors` file, or a folder for that file and a model card. With
            `to='mmpretrain'`, a `.pth` file.
        to: 'vlc' keeps all weights, and the metadata that `load_model` needs. 'mmpretrain' keeps
            only the image encoder, for MMPretrain's `VisionTransformer`.
        answers: The answer list file, for a visual question answering checkpoint that has none.
        tokenizer: A Hugging Face name, a folder or a `vocab.txt`, for a checkpoint that has no
            vocabulary.
        force: Whether to replace an existing `target`. A folder is replaced only if it contains
            nothing but the unedited output of this function. An input file is never replaced.

    Returns:
        With `to='mmpretrain'`, the configs of the `backbone` and its `data_preprocessor`. Otherwise
        None.

    Raises:
        InputError: If the checkpoint cannot be converted, or `target` cannot be written.
    """
    target = Path(target).expanduser()
    is_folder = _names_folder(target, to)
    options = {k: v for k, v in dict(answers=answers, tokenizer=tokenizer).items() if v}
    if options and to != 'vlc':
        raise InputError(f'--{next(iter(options))} does not apply to --to mmpretrain. Drop it.')
    content = read_checkpoint(str(source), lazily=True)
    file = file_of(content)
    inputs = [*list_input_files(Path(source), file), answers, tokenizer]
    check_output(target, [*inputs, file.parent], is_folder)
    if is_folder:
        model_folder.check_folder(target, force)
    elif target.exists() and not force:
        raise InputError(f'{target} exists. Choose another name, or replace it with --force.')

    checkpoint = from_content(content)
    if to == 'mmpretrain':
        return _write_vision_transformer(checkpoint, target)
    model, fields = _complete_metadata(checkpoint, options)
    fields['training'] = read_training_record(content, checkpoint)
    state = _collect_weights(checkpoint, fields)
    if not is_folder:
        with atomic_write_output(target) as stream:
            stream.write(safetensors.torch.save(state, {'format': 'pt'}))
        return None
    _require_self_contained(model, checkpoint, fields)
    # The card describes the file as it will be read, so that `vlc-mm info` agrees with it.
    written = from_content(state)
    summary = summarise(written, fields['training'])
    card = write_card(target.resolve().name, summary, _find_spec(model, written))
    model_folder.write_folder(target, state, card, force)
    return None
