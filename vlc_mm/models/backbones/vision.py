"""`VLCEncoder` without its text input, as a backbone for MMPretrain's and other vision models."""

from typing import Any

from mmpretrain.registry import MODELS
from torch import Tensor

from vlc_mm.checkpoints import metadata
from vlc_mm.checkpoints.checkpoint import interpret
from vlc_mm.errors import InputError
from vlc_mm.models.backbones.encoder import VLCEncoder
from vlc_mm.ops.patches import to_feature_map

_OUT_TYPES = ('avg_featmap', 'featmap')


@MODELS.register_module()
class VLCBackbone(VLCEncoder):
    """An image-only backbone that loads the same checkpoints as `VLCEncoder`.

    It accepts any image size that is a multiple of the patch size. Like other plain vision
    transformers, it does not mask padded patches in attention.

    To use LoRA in an `ImageClassifier`, set the `lora` argument. MMPretrain's `LoRAModel` wrapper
    would save only the adapters.

    Args:
        out_type: 'avg_featmap' returns the mean of the patch features, `(B, D)`. 'featmap' returns
            the feature map, `(B, D, rows, columns)`.
        **kwargs: The arguments of `VLCEncoder`.
    """

    def __init__(self, out_type: str = 'avg_featmap', **kwargs: Any) -> None:
        super().__init__(**{**kwargs, 'vocab_size': 0})
        if out_type not in _OUT_TYPES:
            raise InputError(f'out_type is {out_type!r}. Use one of {_OUT_TYPES}.')
        self.out_type = out_type
        del self.text_embed

    def forward(self, images: Tensor) -> tuple[Tensor]:  # type: ignore[override]
        """Encode normalised RGB images `(B, 3, H, W)`, and return a tuple of one tensor."""
        encoding = super().forward(images)
        if self.out_type == 'avg_featmap':
            return (encoding.patches.mean(dim=1),)
        return (to_feature_map(encoding.patches, encoding.grid),)

    def get_extra_state(self) -> Tensor:
        """Return the metadata to save with the weights, which records the backbone's settings."""
        fields: Any = dict(task='VLCBackbone', encoder=self.encoder_settings(), vision_only=True)
        return metadata.pack(has_lora=self.has_lora, **fields)

    def set_extra_state(self, state: Tensor) -> None:
        """Ignore the stored metadata, which loading has already checked."""

    def _checkpoint_filter(self, state: dict, prefix: str, local_metadata: dict, *_: Any) -> None:
        """Convert a checkpoint of any supported layout in place, for a whole classifier.

        MMPretrain's `ImageClassifier` calls this method by name before it loads. The neck and head
        of a vision-only checkpoint are passed on unchanged.
        """
        if prefix == '':
            checkpoint = interpret(state, local_metadata)
            others = ('neck.', 'head.') if checkpoint.vision_only else ()
            keys = [key for key in checkpoint.state_dict if key.startswith(others)]
            kept = {key: checkpoint.state_dict.pop(key) for key in keys}
            weights = self._fit(checkpoint, local_metadata)
            fitted = {f'backbone.{key}': value for key, value in weights.items()}
            state.clear()
            state.update(fitted | kept)
