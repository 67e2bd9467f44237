"""Any known checkpoint, as weights in our names and a description."""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vlc_mm.checkpoints import metadata
from vlc_mm.checkpoints.converters import mae, siglip, vilt
from vlc_mm.checkpoints.converters.mae import StateDict
from vlc_mm.checkpoints.saved_config import saved_model, saved_steps
from vlc_mm.errors import InputError

IMAGENET_PIXELS = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375])
# A description has these settings only where the encoder fuses late.
LATE_FUSION = ('fusion_depth', 'skip_text_stem')
_HALF_PIXELS = dict(mean=[127.5] * 3, std=[127.5] * 3)
# No tensor shows the number of heads.
_USUAL_HEADS = {192: 3, 384: 6, 768: 12, 1024: 16, 1280: 16}
_SUPPORTED = 'Give an MAE, ViT, ViLT, SigLIP or VLC checkpoint.'
# A weight that a VLCEncoder has, and one that a SigLIPEncoder has.
_OUR_BACKBONES = ('patch_embed.modality', 'towers.logit_scale')
_BLOCK = 'backbone.transformer.blocks.'


def backbone_type(encoder_settings: dict[str, Any]) -> str:
    """The name of the backbone that has these settings."""
    if 'towers' in encoder_settings:
        return 'SigLIPEncoder'
    return 'FrozenViTEncoder' if 'image_layers' in encoder_settings else 'VLCEncoder'


@dataclass
class Checkpoint:
    """`kind` names the weights in messages. `fields` are a description's, as far as known."""

    source: str
    kind: str
    weights: StateDict
    fields: dict[str, Any]

    @property
    def vision_only(self) -> bool:
        return bool(self.fields.get('vision_only'))

    @property
    def has_towers(self) -> bool:
        """Whether the weights are SigLIP's, or a `SigLIPEncoder`'s."""
        return self.holds(siglip.TOWERS)

    @property
    def backbone_type(self) -> str:
        """The name of the backbone that the weights are for."""
        return 'SigLIPEncoder' if self.has_towers else backbone_type(self.fields['encoder'])

    def holds(self, prefix: str) -> bool:
        return any(key.startswith(prefix) for key in self.weights)

    def shape(self, key: str) -> tuple[int, ...]:
        if key not in self.weights:
            raise InputError(f'{self.source} lacks {key}. Give the whole checkpoint.')
        return tuple(self.weights[key].shape)

    def depth(self, prefix: str) -> int:
        return len({m[1] for k in self.weights if (m := re.match(rf'{prefix}(\d+)\.', k))})

    def arch(self) -> dict[str, int]:
        if 'arch' in self.fields['encoder']:
            return self.fields['encoder']['arch']
        mlp_width, width = self.shape(f'{_BLOCK}0.fc1.weight')
        if not (heads := self.fields.get('heads') or _USUAL_HEADS.get(width)):
            raise InputError(
                f'{self.source} does not say how many attention heads it has. Give the folder '
                'that also holds its config.json, or load it with a config.'
            )
        return dict(width=width, depth=self.depth(_BLOCK), heads=heads, mlp_width=mlp_width)


def _vision_only(state: StateDict, layout: mae.Layout, source: str, stated: dict) -> Checkpoint:
    supervised = stated.get('model_type') == 'vit'
    fields = dict(task='VLCTask', encoder={}, vision_only=True)
    fields.update(heads=stated.get('num_attention_heads'))
    fields.update(decoder_heads=stated.get('decoder_num_attention_heads'))
    if supervised:
        fields.update(pixels=stated.get('pixels') or _HALF_PIXELS)
    weights = mae.convert(state, layout, source, stated.get('layer_norm_eps'))
    return Checkpoint(source, "transformers' ViT" if supervised else layout.name, weights, fields)


def _authors(state: StateDict, source: str, stated: dict) -> Checkpoint:
    weights, task = vilt.convert_authors(state, source)
    # Their `num_heads` reaches the text embeddings alone, so it may be wrong for Large.
    width = weights['backbone.patch_embed.modality'].numel()
    heads = _USUAL_HEADS[width] if width in (768, 1024) else stated.get('num_heads')
    fields = dict(task=task, encoder={'embedding': 'release'}, heads=heads, norm_pix=True)
    return Checkpoint(source, f"the authors' {task}", weights, dict(fields, pixels=IMAGENET_PIXELS))


def _vilt(state: StateDict, source: str, stated: dict) -> Checkpoint:
    weights, task = vilt.convert_vilt(state, source, stated.get('layer_norm_eps'))
    if (activation := stated.get('hidden_act', 'gelu')) != 'gelu':
        raise InputError(f'{source} uses {activation}. Give a ViLT with the usual GELU.')
    fields = dict(task=task, encoder={'embedding': 'vilt'}, tokenizer=stated.get('tokenizer'))
    fields.update(heads=stated.get('num_attention_heads'))
    fields.update(pixels=stated.get('pixels') or _HALF_PIXELS)
    labels = stated.get('id2label') or {}
    if task == 'VLCVQA' and labels.get('0', 'LABEL_0') != 'LABEL_0':
        fields.update(answers=[str(labels[key]) for key in sorted(labels, key=int)])
    return Checkpoint(source, f"ViLT's {task}", weights, fields)


def _siglip(state: StateDict, source: str, stated: dict) -> Checkpoint:
    weights, fields = siglip.convert(state, source, stated)
    fields.update(pixels=stated.get('pixels') or _HALF_PIXELS)
    return Checkpoint(source, siglip.KIND, weights, fields)


def _require_supported(state: StateDict, source: str, stated: dict) -> None:
    """Other models borrow ViT's names for their weights, and compute something else with them."""
    kind = stated.get('model_type')
    if any(re.search(r'\.(layer_scale1\.lambda1|ls1\.gamma|gamma_1|lambda_1)$', k) for k in state):
        kind = f'{kind or "DINOv2 or another ViT"} with layer scale'
    if kind not in (None, 'vit', 'vit_mae', 'vit_msn', 'vilt', 'siglip'):
        raise InputError(f'{source} holds an unsupported model ({kind}). {_SUPPORTED}')


def interpret(state: dict, local_metadata: dict) -> Checkpoint:
    """`local_metadata` may give the `source`'s name, and what its other files and entries `stated`."""
    source, stated = (
        local_metadata.get('source', 'The checkpoint'),
        local_metadata.get('stated', {}),
    )
    tensors = {str(key): value for key, value in state.items() if isinstance(value, Tensor)}
    tensors = {key.removeprefix('module.'): value for key, value in tensors.items()}
    if vilt.is_authors(tensors):
        return _authors(tensors, source, stated)
    if vilt.is_vilt(tensors):
        return _vilt(tensors, source, stated)
    if siglip.is_siglip(tensors):
        return _siglip(tensors, source, stated)
    if metadata.KEY not in tensors:
        _require_supported(tensors, source, stated)
    if layout := mae.recognise(tensors):
        return _vision_only(tensors, layout, source, stated)
    if metadata.KEY in tensors and 'decoder.words.weight' in tensors:
        fields = metadata.unpack(tensors.pop(metadata.KEY), source)
        return Checkpoint(source, fields['task'], tensors, {'encoder': {}, **fields})
    if any(marker in tensors for marker in _OUR_BACKBONES):
        tensors = {f'backbone.{key}': value for key, value in tensors.items()}
    elif not any(f'backbone.{marker}' in tensors for marker in _OUR_BACKBONES):
        raise InputError(
            f'{source} is neither an MAE nor a ViT, ViLT, SigLIP or VLC checkpoint (its keys '
            f'begin {[*state][:3]}), so it is unsupported. Give one of those.'
        )
    # A classifier is MMPretrain's, so its backbone holds the description.
    packed = [tensors.pop(prefix + metadata.KEY, None) for prefix in ('', 'backbone.')]
    if described := [each for each in packed if each is not None]:
        fields = metadata.unpack(described[0], source)
        return Checkpoint(source, fields['task'], tensors, fields)
    return Checkpoint(source, metadata.UNDESCRIBED, tensors, {'encoder': {}})


def contents_of(checkpoint: dict) -> Checkpoint:
    """`checkpoint` is what `read_checkpoint` returned."""
    state: Any = checkpoint.get('state_dict', checkpoint)
    contents = interpret(state, getattr(state, '_metadata', {}).get('', {}))
    # A classifier, and the earliest files, state these in the saved config alone.
    stated = (saved_model(checkpoint) or {}).get('data_preprocessor') or {}
    if stated.get('mean') and stated.get('std'):
        contents.fields.setdefault('pixels', {key: stated[key] for key in IMAGENET_PIXELS})
    if steps := saved_steps(checkpoint):
        contents.fields['steps'] = steps
    return contents
