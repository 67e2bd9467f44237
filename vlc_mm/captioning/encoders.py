"""Image encoders for a captioner. Each maps normalised images to features `(B, P, width)`."""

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


@MODELS.register_module()
class ResNetFeatures(BaseModule):
    """The last map of MMPretrain's `ResNet`, whose other arguments it takes.

    Its batch statistics stay fixed, so the features do not depend on the batch or the ranks.

    Args:
        pretrained: An MMPretrain model name, a timm name, or a file in either's layout.
    """

    def __init__(self, depth: int = 101, pretrained: str | None = None, **options: Any) -> None:
        super().__init__()
        self.pretrained = pretrained
        last = (options.get('num_stages', 4) - 1,)
        self.resnet = ResNet(depth, **{'norm_eval': True, 'out_indices': last, **options})
        self.width = self.resnet.feat_dim

    def init_weights(self) -> None:
        super().init_weights()
        if not (source := self.pretrained):
            return
        if re.fullmatch(r'\w+\.\w+_in\w+', source) and not os.path.exists(source):
            source = f'timm/{source}'
        checkpoint, own = read_checkpoint(source), self.resnet.state_dict()
        stored = {
            key.removeprefix('backbone.'): value
            for key, value in checkpoint.get('state_dict', checkpoint).items()
        }
        needed = [key for key in own if not key.endswith('num_batches_tracked')]
        unfit = [key for key in needed if key not in stored or stored[key].shape != own[key].shape]
        if unfit := unfit or [key for key in stored if key.startswith('layer') and key not in own]:
            raise InputError(
                f'{source} does not fit a ResNet-{self.resnet.depth} at {unfit[0]}. Match '
                'model.image_encoder.depth to the weights.'
            )
        self.resnet.load_state_dict({**own, **{key: stored[key] for key in needed}})
        print_log(f'ResNet from {source}: {len(needed)} tensors', logger='current')

    def forward(self, images: Tensor) -> Tensor:
        return self.resnet(images)[-1].flatten(2).mT


@MODELS.register_module()
class VLCFeatures(BaseModule):
    """The patch states of a VLC that sees the image alone.

    Args:
        model: The config of a `VLCTask`, or of any task.
        pretrained: Its checkpoint.
    """

    def __init__(self, model: dict, pretrained: str | None = None) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.model = MODELS.build({'type': 'VLCTask', **model})
        self.width = self.model.backbone.width
        # DDP expects a gradient for all that could have one.
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(
                name.startswith(('backbone.patch_embed.', 'backbone.transformer.'))
            )

    def init_weights(self) -> None:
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
        own = self.model.data_preprocessor
        mean, std = (torch.tensor(v).view(3, 1, 1).to(own.mean) for v in IMAGENET_PIXELS.values())
        return self.model.encode((images * std + mean - own.mean) / own.std).patches
