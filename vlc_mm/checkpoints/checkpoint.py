"""`Checkpoint`, and the recognition of every layout of weights that can become one."""

import re
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any

from torch import Tensor

from vlc_mm.checkpoints.adapters import merge_adapters
from vlc_mm.checkpoints.converters import StateDict, mae, siglip, vilt
from vlc_mm.checkpoints.io import read_checkpoint
from vlc_mm.checkpoints.metadata import KEY, UNDESCRIBED, CheckpointMetadata, unpack
from vlc_mm.checkpoints.saved_config import read_saved_model, read_saved_transforms
from vlc_mm.errors import InputError

IMAGENET_PIXELS = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375])
# `metadata['encoder']` has these settings only if the encoder uses late fusion.
LATE_FUSION = ('fusion_depth', 'skip_text_stem')
_INCEPTION_PIXELS = dict(mean=[127.5] * 3, std=[127.5] * 3)
# No tensor's shape shows the number of attention heads, so it is looked up by width.
_STANDARD_HEADS = {192: 3, 384: 6, 768: 12, 1024: 16, 1280: 16}
# A parameter that only a VLCEncoder or FrozenViTEncoder has, and one of a SigLIPEncoder.
_BACKBONE_MARKERS = ('patch_embed.modality', 'towers.logit_scale')
_OTHER_MARKERS = {'decoder.words.weight', 'backbone.patch_embed.positions'}
_BLOCKS = 'backbone.transformer.blocks.'


def backbone_type(encoder_settings: dict[str, Any]) -> str:
    """Return the name of the backbone class whose `encoder_settings()` have these keys."""
    if 'towers' in encoder_settings:
        return 'SigLIPEncoder'
    return 'FrozenViTEncoder' if 'image_layers' in encoder_settings else 'VLCEncoder'


@dataclass(frozen=True)
class Checkpoint:
    """Weights under our parameter names, with what is known about them.

    Attributes:
        source: The path or name that the user gave, for messages.
        kind: The model that the weights come from, such as "VLCVQA" or "Meta's MAE".
        state_dict: The converted weights, without the packed metadata. LoRA is merged in.
        metadata: Stored in our own files, and derived for other projects' files.
        raw_state_dict: The state dict as it was read, which a model's `load_state_dict` takes.
        adapted: The tensors of the layers that have LoRA adapters, before they were merged.
    """

    source: str
    kind: str
    state_dict: StateDict
    metadata: CheckpointMetadata
    raw_state_dict: dict = field(default_factory=dict)
    adapted: StateDict = field(default_factory=dict)

    @property
    def vision_only(self) -> bool:
        """Whether the weights lack text embeddings, as MAE's and a classifier's do."""
        return bool(self.metadata.get('vision_only'))

    @property
    def is_foreign(self) -> bool:
        """Whether the weights were read in another project's layout."""
        return self.kind not in (self.metadata.get('task'), UNDESCRIBED)

    @property
    def encoder_settings(self) -> dict[str, Any]:
        """The backbone's settings, as far as they are known."""
        return self.metadata.get('encoder', {})

    @property
    def backbone_type(self) -> str:
        """The name of the backbone class that the weights are for."""
        return 'SigLIPEncoder' if self.has(siglip.TOWERS) else backbone_type(self.encoder_settings)

    def has(self, prefix: str) -> bool:
        """Return whether the name of any weight starts with `prefix`."""
        return any(key.startswith(prefix) for key in self.state_dict)

    def shape(self, key: str) -> tuple[int, ...]:
        """Return the shape of the weight `key`, or raise `InputError` if it is missing."""
        if key not in self.state_dict:
            raise InputError(f'{self.source} lacks {key}. Give the whole checkpoint.')
        return tuple(self.state_dict[key].shape)

    def count_blocks(self, prefix: str) -> int:
        """Count the numbered modules under `prefix`, which ends with a dot."""
        matches = (re.match(rf'{prefix}(\d+)\.', key) for key in self.state_dict)
        return len({match[1] for match in matches if match})

    def arch(self) -> dict[str, int]:
        """Return the encoder's `width`, `depth`, `heads` and `mlp_width`."""
        if 'arch' in self.encoder_settings:
            return self.encoder_settings['arch']
        mlp_width, width = self.shape(f'{_BLOCKS}0.fc1.weight')
        heads = self.metadata.get('heads') or _STANDARD_HEADS.get(width)
        if not heads:
            raise InputError(
                f'{self.source} does not say how many attention heads it has. Give the folder '
                'that also holds its config.json, or load it with a config.'
            )
        return dict(width=width, depth=self.count_blocks(_BLOCKS), heads=heads, mlp_width=mlp_width)


# In the functions below, `config` is the other project's: config.json, or Lightning's settings.
def _from_vit(weights: StateDict, layout: mae.Layout, source: str, config: dict) -> Checkpoint:
    metadata = CheckpointMetadata(task='VLCTask', encoder={}, vision_only=True)
    metadata['heads'] = config.get('num_attention_heads')
    metadata['decoder_heads'] = config.get('decoder_num_attention_heads')
    is_supervised = config.get('model_type') == 'vit'
    if is_supervised:
        metadata['pixels'] = config.get('pixels') or _INCEPTION_PIXELS
    weights = mae.convert(weights, layout, source, config.get('layer_norm_eps'))
    kind = "transformers' ViT" if is_supervised else layout.name
    return Checkpoint(source, kind, weights, metadata)


def _from_vlc_authors(weights: StateDict, source: str, config: dict) -> Checkpoint:
    weights, task = vilt.convert_authors(weights, source)
    metadata = CheckpointMetadata(task=task, encoder={'embedding': 'release'}, norm_pix=True)
    # Their `num_heads` only reaches the text embeddings, so it may be wrong for Large.
    width = weights['backbone.patch_embed.modality'].numel()
    metadata['heads'] = _STANDARD_HEADS[width] if width in (768, 1024) else config.get('num_heads')
    metadata['pixels'] = IMAGENET_PIXELS
    return Checkpoint(source, f"the authors' {task}", weights, metadata)


def _from_vilt(weights: StateDict, source: str, config: dict) -> Checkpoint:
    weights, task = vilt.convert_vilt(weights, source, config.get('layer_norm_eps'))
    if (activation := config.get('hidden_act', 'gelu')) != 'gelu':
        raise InputError(f'{source} uses {activation}. Give a ViLT with the usual GELU.')
    metadata = CheckpointMetadata(task=task, encoder={'embedding': 'vilt'})
    metadata['tokenizer'] = config.get('tokenizer')
    metadata['heads'] = config.get('num_attention_heads')
    metadata['pixels'] = config.get('pixels') or _INCEPTION_PIXELS
    labels = config.get('id2label') or {}
    if task == 'VLCVQA' and labels.get('0', 'LABEL_0') != 'LABEL_0':
        metadata['answers'] = [str(labels[key]) for key in sorted(labels, key=int)]
    return Checkpoint(source, f"ViLT's {task}", weights, metadata)


def _from_siglip(weights: StateDict, source: str, config: dict) -> Checkpoint:
    weights, metadata = siglip.convert(weights, source, config)
    metadata['pixels'] = config.get('pixels') or _INCEPTION_PIXELS
    return Checkpoint(source, siglip.KIND, weights, metadata)


def _from_vlc_mm(weights: StateDict, source: str) -> Checkpoint:
    # A captioner has none of the markers, nor has an MAE or a ViT that `convert` has written.
    is_described = KEY in weights and not _OTHER_MARKERS.isdisjoint(weights)
    if any(marker in weights for marker in _BACKBONE_MARKERS):  # A backbone saved by itself.
        weights = {f'backbone.{key}': value for key, value in weights.items()}
    elif not (is_described or any(f'backbone.{key}' in weights for key in _BACKBONE_MARKERS)):
        raise InputError(
            f'{source} is neither an MAE nor a ViT, ViLT, SigLIP or VLC checkpoint (its keys '
            f'begin {list(weights)[:3]}), so it is unsupported. Give one of those.'
        )
    # A classifier is MMPretrain's own class, so there it is the backbone that has the metadata.
    packed = [weights.pop(key) for key in (KEY, f'backbone.{KEY}') if key in weights]
    weights, adapted = merge_adapters(weights, source)
    if not packed:
        return Checkpoint(source, UNDESCRIBED, weights, {'encoder': {}}, adapted=adapted)
    metadata = unpack(packed[0], source)
    return Checkpoint(source, metadata['task'], weights, metadata, adapted=adapted)


def _require_supported(weights: StateDict, source: str, config: dict) -> None:
    """Refuse models that use ViT's parameter names but compute something else."""
    kind = config.get('model_type')
    layer_scale = re.compile(r'\.(layer_scale1\.lambda1|ls1\.gamma|gamma_1|lambda_1)$')
    if any(layer_scale.search(key) for key in weights):
        kind = f'{kind or "DINOv2 or another ViT"} with layer scale'
    if kind not in (None, 'vit', 'vit_mae', 'vit_msn', 'vilt', 'siglip'):
        raise InputError(
            f'{source} holds an unsupported model ({kind}). Give an MAE, ViT, ViLT, SigLIP or VLC '
            'checkpoint.'
        )


def interpret(state_dict: dict, local_metadata: dict) -> Checkpoint:
    """Recognise a state dict's layout by its keys, and convert it to our parameter names.

    Args:
        state_dict: Weights of ours, of the VLC authors, or of ViLT, SigLIP, MAE or ViT.
        local_metadata: What `read_checkpoint` attached to the state dict, and torch passes to the
            root module: the `source`'s name, and the config that was `stated` beside the weights.
    """
    source = local_metadata.get('source', 'The checkpoint')
    config = local_metadata.get('stated', {})
    tensors = ((str(key), value) for key, value in state_dict.items() if isinstance(value, Tensor))
    weights = {key.removeprefix('module.'): value for key, value in tensors}
    if vilt.is_authors(weights):
        return _from_vlc_authors(weights, source, config)
    if vilt.is_vilt(weights):
        return _from_vilt(weights, source, config)
    if siglip.is_siglip(weights):
        return _from_siglip(weights, source, config)
    if KEY not in weights:
        _require_supported(weights, source, config)
    if layout := mae.find_layout(weights):
        return _from_vit(weights, layout, source, config)
    return _from_vlc_mm(weights, source)


def load_checkpoint(source: str | PathLike) -> Checkpoint:
    """Open a checkpoint of any supported layout. Tensors are read from disk when they are used.

    Args:
        source: A file, a work directory, a URL, or a Hugging Face or MMPretrain model name.
    """
    return from_content(read_checkpoint(str(source), lazily=True))


def from_content(content: dict) -> Checkpoint:
    """Interpret the result of `read_checkpoint`, with the config that MMEngine saved in it."""
    state_dict = content.get('state_dict', content)
    checkpoint = interpret(state_dict, getattr(state_dict, '_metadata', {}).get('', {}))
    # Classifiers, and our earliest files, have these only in the config that MMEngine saved.
    metadata = checkpoint.metadata
    model_config = read_saved_model(content) or {}
    if model_config and not checkpoint.is_foreign:
        metadata.setdefault('model', model_config)
    preprocessor = model_config.get('data_preprocessor') or {}
    if preprocessor.get('mean') and preprocessor.get('std'):
        metadata.setdefault('pixels', {key: preprocessor[key] for key in ('mean', 'std')})
    if transforms := read_saved_transforms(content):
        metadata['steps'] = transforms
    return replace(checkpoint, raw_state_dict=state_dict)
