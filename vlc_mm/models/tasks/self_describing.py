"""The part of a task that writes its checkpoints' metadata and reads it back."""

import inspect
from typing import Any

import torch
from mmengine.model import BaseModel
from mmpretrain.registry import MODELS
from torch import Tensor

from vlc_mm.checkpoints import Checkpoint, CheckpointLoadingMixin, metadata
from vlc_mm.checkpoints.checkpoint import IMAGENET_PIXELS
from vlc_mm.checkpoints.converters import siglip
from vlc_mm.errors import InputError
from vlc_mm.models.backbones.lora import unwrap_lora_model
from vlc_mm.models.backbones.staged import StagedBackbone
from vlc_mm.models.preprocessor import VLCDataPreprocessor


class SharedMetadata:
    """State that is set after a model is built, and that deep copies of the model share.

    EMA copies the model before a checkpoint or a hook supplies these, and its copy needs them too.

    Attributes:
        tokenizer: The tokenizer, or None until it is loaded.
        entries: Further entries of the checkpoint metadata, such as VQA's answer list.
        starts_training: See `CheckpointLoadingMixin`.
    """

    def __init__(self) -> None:
        self.tokenizer: Any = None
        self.entries: dict[str, Any] = {}
        self.starts_training = False

    def __deepcopy__(self, memo: dict) -> 'SharedMetadata':
        return self


class SelfDescribingModel(CheckpointLoadingMixin, BaseModel):
    """A model whose state dict contains everything that is needed to rebuild it.

    It builds the backbone, the tokenizer and the data preprocessor, and stores their settings
    beside the weights. To store more, a subclass adds to `_shared.entries` and overrides `adopt`.
    `VLCTask` describes the arguments.

    Attributes:
        has_head_weights: Whether the task has weights besides the backbone's. If not, only a
            checkpoint's task name can show that it was trained for this task.
        arguments: The arguments that were passed to the constructor. Checkpoints store them, so
            that `load_model` can rebuild the model.
    """

    has_head_weights = True
    arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> 'SelfDescribingModel':
        """Record `arguments`. Only here are all of a subclass's arguments visible."""
        model = super().__new__(cls)
        _, *names = inspect.signature(cls.__init__).parameters
        vars(model)['arguments'] = metadata.storable(dict(zip(names, args, strict=False)) | kwargs)
        return model

    def __init__(
        self,
        backbone: dict,
        tokenizer: str,
        data_preprocessor: dict | None,
        init_cfg: dict | list[dict] | None,
    ) -> None:
        preprocessor = {'type': VLCDataPreprocessor, **(data_preprocessor or {})}
        super().__init__(MODELS.build(preprocessor), init_cfg)
        if (unwrapped := unwrap_lora_model(backbone)) is not backbone:
            self.arguments['backbone'] = metadata.storable(unwrapped)
        self.backbone: StagedBackbone = MODELS.build(unwrapped)
        self.tokenizer_source = tokenizer
        estimate_size = self.backbone.tokenizer_class.estimate_settings_size
        self._metadata_bytes = 4096 + estimate_size(self.backbone.vocab_size)
        self._shared = SharedMetadata()
        self._has_pixel_config = 'mean' in preprocessor or 'std' in preprocessor
        if self._has_pixel_config:
            pixels = {key: preprocessor.get(key, value) for key, value in IMAGENET_PIXELS.items()}
            self._shared.entries['pixels'] = metadata.storable(pixels)

    @property
    def tokenizer(self) -> Any:
        """The checkpoint's tokenizer, or else the configured one, which is loaded on first use."""
        if self._shared.tokenizer is None:
            tokenizer = self.backbone.tokenizer_class.load(self.tokenizer_source)
            if (size := len(tokenizer.vocabulary)) > self.backbone.vocab_size:
                raise InputError(
                    f'The tokenizer {self.tokenizer_source} has {size} tokens, and the encoder '
                    f'{self.backbone.vocab_size}. Raise model.backbone.vocab_size.'
                )
            self._shared.tokenizer = tokenizer
        return self._shared.tokenizer

    @classmethod
    def infer_arguments(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        """Infer constructor arguments, other than the backbone, from a checkpoint's weights.

        They are used only where the checkpoint stores no config for this class.
        """
        return {}

    @classmethod
    def inference_task(cls, checkpoint: Checkpoint) -> str | None:
        """Return the name of the class for inference on `checkpoint`, or None to use this class."""
        return None

    def resolved_arguments(self) -> dict[str, dict[str, Any]]:
        """Return the arguments that a checkpoint stores even if the config omits them.

        The result has one dict per component, such as 'backbone'. A resumed run's config sets these
        arguments explicitly. Always storing them makes its checkpoints equal to those of an
        uninterrupted run.
        """
        return {'backbone': self.backbone.resolved_arguments()}

    def adopt(self, fields: metadata.CheckpointMetadata) -> None:
        """Apply the settings that a checkpoint was trained with, as stored in its metadata.

        This base method restores the tokenizer. It also restores the pixel mean and std, unless the
        config sets either of them.
        """
        if tokenizer := fields.get('tokenizer'):
            self._shared.tokenizer = self.backbone.tokenizer_class(**tokenizer)
        if (pixels := fields.get('pixels')) and not self._has_pixel_config:
            self._shared.entries['pixels'] = pixels
            for name, values in pixels.items():
                if (buffer := getattr(self.data_preprocessor, name, None)) is not None:
                    buffer.copy_(torch.tensor(values).view_as(buffer))

    def require_trained(self) -> None:
        """Raise `InputError` if the loaded checkpoint did not train a part of this model."""
        if (report := self.load_report) is None:
            return
        if report.kind == siglip.KIND:
            siglip.require_no_new_weights(report.source, report.new)
        elif report.new or not self.has_head_weights:
            metadata.require_task(self, report.kind, report.source)
        report.require_trained(report.new)

    @property
    def starts_training(self) -> bool:
        """Whether `init_weights` has been called. See `CheckpointLoadingMixin`.

        The value is shared with the EMA copy of the model, which also loads the starting weights.
        """
        return self._shared.starts_training

    @starts_training.setter
    def starts_training(self, value: bool) -> None:
        self._shared.starts_training = value

    def encoder_settings(self) -> dict[str, Any]:
        """Return the backbone settings that are saved in a checkpoint and checked on loading."""
        return self.backbone.encoder_settings()

    def get_extra_state(self) -> Tensor:
        """Pack the task, its config and its tokenizer into an entry of the state dict."""
        tokenizer = self._shared.tokenizer
        config = {'type': type(self).__name__, **self.arguments}
        for part, resolved in self.resolved_arguments().items():
            config[part] = {**(config.get(part) or {}), **resolved}
        if tokenizer:
            config.pop('tokenizer', None)
        return metadata.pack(
            room=self._metadata_bytes,
            has_lora=self.backbone.has_lora,
            task=type(self).__name__,
            encoder=self.encoder_settings(),
            tokenizer=tokenizer and tokenizer.settings(),
            model=metadata.storable(config),
            **self._shared.entries,
        )

    def set_extra_state(self, state: Tensor) -> None:
        """Pass the metadata that `get_extra_state` packed to `adopt`."""
        self.adopt(metadata.unpack(state))
