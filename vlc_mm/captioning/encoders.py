"""Image encoders for a captioner: the paper's ResNet, or a VLC model.

Each maps ImageNet-normalized images `(B, 3, H, W)` to features `(B, P, width)` at P positions.
"""

import os
import re
from typing import Any

import torch
from mmengine.logging import print_log
from mmengine.model import BaseModule
from mmpretrain.models import ResNet
from mmpretrain.registry import MODELS
from torch import Tensor

from vlc_mm.checkpoints import read_checkpoint
from vlc_mm.checkpoints.checkpoint import IMAGENET_PIXELS
from vlc_mm.errors import InputError
from vlc_mm.ops.transfer import to_device


@MODELS.register_module()
class ResNetFeatures(BaseModule):
    """The last feature map of MMPretrain's `ResNet`, flattened to a sequence.

    Batch norm statistics stay frozen, so the features do not depend on the batch or the ranks.

    Args:
        depth: The number of layers, such as 18 or 101.
        pretrained: An MMPretrain model name, a timm name, or a checkpoint file of either library.
        **options: Other arguments of `ResNet`.
    """

    def __init__(self, depth: int = 101, pretrained: str | None = None, **options: Any) -> None:
        super().__init__()
        self.pretrained = pretrained
        out_indices = (options.get('num_stages', 4) - 1,)
        self.resnet = ResNet(depth, **{'norm_eval': True, 'out_indices': out_indices, **options})
        self.width = self.resnet.feat_dim

    def init_weights(self) -> None:
        """Initialize the ResNet, and load `pretrained` if it is set."""
        super().init_weights()
        if not (source := self.pretrained):
            return
        if re.fullmatch(r'\w+\.\w+_in\w+', source) and not os.path.exists(source):
            source = f'timm/{source}'  # A name such as resnet18.a1_in1k.
        checkpoint = read_checkpoint(source)
        checkpoint = checkpoint.get('state_dict', checkpoint)
        stored = {key.removeprefix('backbone.'): value for key, value in checkpoint.items()}
        state = self.resnet.state_dict()
        needed = [key for key in state if not key.endswith('num_batches_tracked')]
        mismatched = [k for k in needed if k not in stored or stored[k].shape != state[k].shape]
        mismatched += [k for k in stored if k.startswith('layer') and k not in state]
        if mismatched:
            raise InputError(
                f'{source} does not fit a ResNet-{self.resnet.depth} at {mismatched[0]}. Match '
                'model.image_encoder.depth to the weights.'
            )
        self.resnet.load_state_dict(state | {key: stored[key] for key in needed})
        print_log(f'ResNet from {source}: {len(needed)} tensors', logger='current')

    def forward(self, images: Tensor) -> Tensor:
        """Compute features `(B, P, width)` from normalized images `(B, 3, H, W)`."""
        return self.resnet(images)[-1].flatten(2).mT


@MODELS.register_module()
class VLCFeatures(BaseModule):
    """The final hidden states of the image patches, from a VLC model that is given no text.

    Args:
        model: The config of any VLC task. Its `type` defaults to `VLCTask`, the bare encoder.
        pretrained: A checkpoint of that model.
    """

    def __init__(self, model: dict, pretrained: str | None = None) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.model = MODELS.build({'type': 'VLCTask', **model})
        if self.model.backbone.has_lora:
            raise InputError(
                "A captioner's stages choose what learns, so it takes no lora. Remove that; "
                '`pretrained` may still name a checkpoint that was trained with LoRA.'
            )
        self.width = self.model.backbone.width
        # DDP expects a gradient for every trainable parameter, so freeze those that images skip.
        image_modules = ('backbone.patch_embed.', 'backbone.transformer.')
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(name.startswith(image_modules))

    def init_weights(self) -> None:
        """Load `pretrained` if it is set."""
        if self.pretrained:
            checkpoint = read_checkpoint(self.pretrained)
            try:
                self.model.load_state_dict(checkpoint.get('state_dict', checkpoint), strict=False)
            except InputError as error:
                raise InputError(
                    f'{error} In a captioner, `model` stands for model.retriever.model or '
                    'model.image_encoder.model.'
                ) from error

    def forward(self, images: Tensor) -> Tensor:
        """Compute features `(B, P, width)` from ImageNet-normalized images `(B, 3, H, W)`.

        The images are first converted to the normalization that the VLC model was trained with.
        """
        vlc = self.model.data_preprocessor
        pixels = torch.tensor(list(IMAGENET_PIXELS.values())).to(vlc.mean.dtype)
        mean, std = to_device(pixels, vlc.mean.device).view(2, 3, 1, 1)
        return self.model.encode((images * std + mean - vlc.mean) / vlc.std).patches
