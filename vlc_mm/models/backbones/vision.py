"""The encoder without text, as a backbone for other packages' models."""

from typing import Any

from mmpretrain.registry import MODELS
from torch import Tensor

from vlc_mm.checkpoints import metadata
from vlc_mm.checkpoints.checkpoint import interpret
from vlc_mm.errors import InputError
from vlc_mm.models.backbones.encoder import VLCEncoder

_OUT_TYPES = ('avg_featmap', 'featmap')


@MODELS.register_module()
class VLCBackbone(VLCEncoder):
    """Takes `VLCEncoder`'s arguments and checkpoints, and returns a tuple of one feature.

    Args:
        out_type: 'avg_featmap' for the mean patch state `(B, D)`, or 'featmap' for
            `(B, D, rows, columns)`.
    """

    def __init__(self, out_type: str = 'avg_featmap', **kwargs: Any) -> None:
        super().__init__(**{**kwargs, 'vocab_size': 0})
        if out_type not in _OUT_TYPES:
            raise InputError(f'out_type is {out_type!r}. Use one of {_OUT_TYPES}.')
        self.out_type = out_type
        del self.text_embed

    def forward(self, images: Tensor) -> tuple[Tensor]:  # type: ignore[override]
        encoding = super().forward(images)
        if self.out_type == 'avg_featmap':
            return (encoding.patches.mean(dim=1),)
        return (encoding.patches.mT.unflatten(2, encoding.grid),)

    def get_extra_state(self) -> Tensor:
        return metadata.pack(task='VLCBackbone', encoder=self.encoder_settings(), vision_only=True)

    def set_extra_state(self, state: Tensor) -> None:
        """Fitting has checked all that it says."""

    def _checkpoint_filter(self, state: dict, prefix: str, local_metadata: dict, *_: Any) -> None:
        """MMPretrain's `ImageClassifier` calls this, so `load_from` takes any layout there too."""
        if prefix == '':
            contents = interpret(state, local_metadata)
            others = ('neck.', 'head.') if contents.vision_only else ()
            kept = {key: value for key, value in contents.weights.items() if key.startswith(others)}
            contents.weights = {k: v for k, v in contents.weights.items() if k not in kept}
            fitted = {f'backbone.{key}': value for key, value in self._fit(contents).items()}
            state.clear()
            state.update(fitted | kept)
