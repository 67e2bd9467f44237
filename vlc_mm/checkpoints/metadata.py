"""The checkpoint format, and the metadata that lets a model load without its config file.

A training run writes an MMEngine checkpoint, with the weights in `state_dict` and the run's config
in `meta['cfg']`. `vlc-mm convert` writes only the state dict, as a `.safetensors` file.

In both cases, the state dict has an entry named `_extra_state`. It is a uint8 tensor of UTF-8 JSON,
so tools that keep only the weights also keep the metadata. To read it:

```python
metadata = json.loads(state_dict['_extra_state'].numpy().tobytes())
```

The JSON object contains `format_version` and the keys of `CheckpointMetadata`. In an image
classifier, the entry is named `backbone._extra_state`. A vocabulary in the metadata takes
precedence over the config's `model.tokenizer`.

`format_version` is 1, or 2 if the checkpoint has LoRA adapters. A layer with an adapter stores
`original_layer.weight`, `original_layer.bias`, `lora_down.weight`, `lora_up.weight` and
`lora_scaling`.

A training checkpoint also has these entries in `message_hub['runtime_info']`:

| Key | Content |
|---|---|
| `vlc_mm_loop` | The training loop's `LoopState`, which has its own `format_version` (1) |
| `vlc_mm_training` | The weights that the run started from, and the sizes of its datasets |
| `vlc_mm_early_stopping` | The validation scores that early stopping has seen |
"""

import json
from typing import Any, TypedDict

import torch
from torch import Tensor

from vlc_mm.errors import InputError, require_format_version

FORMAT_VERSION = 1
# Only a checkpoint with LoRA's adapters has this version, so older releases open all the others.
LORA_FORMAT_VERSION = 2
# The key under which torch stores the result of a module's `get_extra_state`.
KEY = '_extra_state'
# The `kind` of a checkpoint that has our parameter names but no metadata.
UNDESCRIBED = 'no description'
_TRAINING_ONLY = ('init_cfg', 'pretrained', 'pretrained_words', 'train_cfg', 'with_cp', '_scope_')


class CheckpointMetadata(TypedDict, total=False):
    """The keys of a checkpoint's metadata. Any key may be absent.

    Attributes:
        task: The name of the model's class.
        model: The model's config. Most default values are left out.
        encoder: Backbone settings that change the output without changing a parameter's shape.
        tokenizer: The tokenizer's arguments, including its vocabulary. For SigLIP, this contains a
            whole `tokenizer.json`.
        pixels: The `mean` and `std` that normalize RGB values in [0, 255].
        steps: In a converted file, the configs of the transforms that resize test images.
        answers: The answer for each row of a visual question answering (VQA) head.
        answers_replaced: Whether training built a new answer list to replace the config's list.
        instances: Two settings of a grounding model. `min_score` is its score threshold.
            `knows_absence` is true if it was trained on phrases that match no object.
        vision_only: Whether the weights lack text embeddings, as MAE weights do.
        heads: The encoder's number of attention heads, for another project's weights.
        decoder_heads: The number of attention heads in the masked image modeling (MIM) decoder.
        norm_pix: Whether the MIM decoder was trained to predict normalized patches.
        words: A captioner's vocabulary.
        stages: The training stages that a captioner has been through.
        training: In a converted file, the `TrainingRecord` that the model card is generated from.
    """

    task: str
    model: dict[str, Any]
    encoder: dict[str, Any]
    tokenizer: dict[str, Any] | None
    pixels: dict[str, list[float]]
    steps: list[dict]
    answers: list[str] | None
    answers_replaced: bool
    instances: dict[str, Any]
    vision_only: bool
    heads: int | None
    decoder_heads: int | None
    norm_pix: bool
    words: list[str] | None
    stages: list[str]
    training: Any


def pack(room: int = 0, has_lora: bool = False, **fields: Any) -> Tensor:
    """Encode metadata as a uint8 tensor for the state dict.

    Args:
        room: Pad to this many bytes. EMA expects each entry of a state dict to keep its shape.
        has_lora: Whether the weights have adapters, which decides the format's version.
        **fields: The keys of `CheckpointMetadata`.
    """
    version = LORA_FORMAT_VERSION if has_lora else FORMAT_VERSION
    text = json.dumps({'format_version': version, **fields}, ensure_ascii=False)
    return torch.frombuffer(bytearray(text.encode().ljust(room)), dtype=torch.uint8).clone()


def unpack(packed: Tensor, source: str = 'The checkpoint') -> CheckpointMetadata:
    """Decode the result of `pack`. `source` names the checkpoint in errors."""
    try:
        fields = json.loads(packed.cpu().to(torch.uint8).numpy().tobytes())
        version = fields['format_version']
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f'{source} has a damaged `{KEY}` entry. If a tool averaged or rescaled the weights, '
            'copy that entry unchanged from the original checkpoint.'
        ) from error
    require_format_version(source, version, LORA_FORMAT_VERSION)
    return fields


def storable(config: Any) -> Any:
    """Copy a model's config as JSON data, without the keys that only matter to training."""
    if isinstance(config, dict):
        keys = sorted(config, key=str)
        return {key: storable(config[key]) for key in keys if key not in _TRAINING_ONLY}
    if isinstance(config, list | tuple):
        return [storable(item) for item in config]
    if config is None or isinstance(config, str | int | float):
        return config
    return getattr(config, '__name__', None) or str(config)


def require_task(model: Any, task: str, source: str) -> None:
    """Raise `InputError` unless `model` is of the class `task`, which `source` was saved from."""
    if task not in (type(model).__name__, UNDESCRIBED):
        raise InputError(
            f'{source} holds {task} weights, and the config is for {type(model).__name__}. Use the '
            f'config that trained it, or first train from it with --cfg-options load_from={source}'
        )
