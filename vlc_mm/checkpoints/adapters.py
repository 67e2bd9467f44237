"""LoRA's adapters in a checkpoint: merging them, and fitting them to a model that has its own.

An adapted layer stores the tensors of MMPretrain's `LoRALinear`, and its scaling. Once merged, it
has only the `weight` and `bias` of a plain linear layer.
"""

from collections.abc import Iterator

import torch

from vlc_mm.checkpoints.converters import StateDict
from vlc_mm.errors import InputError

SCALING = 'lora_scaling'
_DOWN, _UP, _ORIGINAL = 'lora_down.weight', 'lora_up.weight', 'original_layer.'
_PARTS = (f'{_ORIGINAL}weight', f'{_ORIGINAL}bias', _DOWN, _UP, SCALING)


def _list_layers(state: StateDict) -> list[str]:
    """Return the name of each adapted layer, with a final dot."""
    return [key.removesuffix(SCALING) for key in state if key.endswith(f'.{SCALING}')]


def merge_adapters(state: StateDict, source: str) -> tuple[StateDict, StateDict]:
    """Replace each adapted layer by a plain one whose weight is `W + scaling * up @ down`.

    Returns:
        The plain model's weights, and the adapted layers' tensors as they were.
    """
    merged, adapted = dict(state), {}
    for layer in _list_layers(state):
        try:
            parts = {layer + name: merged.pop(layer + name) for name in _PARTS}
            weight, bias, down, up, scaling = parts.values()
            merged[f'{layer}weight'] = weight + scaling * (up @ down)
        except (KeyError, RuntimeError) as error:
            raise InputError(
                f'{source} has a damaged LoRA layer, {layer[:-1]} ({error}). Copy it again.'
            ) from error
        merged[f'{layer}bias'] = bias
        adapted.update(parts)
    return merged, adapted


def adapter_mismatches(adapted: StateDict, initial: StateDict) -> Iterator[str]:
    """Compare a checkpoint's `adapted` layers with a model's, if both have any."""

    def describe(state: StateDict) -> dict[str, tuple[int, float]]:
        layers = _list_layers(state)
        return {name: (len(state[name + _DOWN]), float(state[name + SCALING])) for name in layers}

    stored, expected = describe(adapted), describe(initial)
    if stored and expected and (differing := sorted(stored.items() ^ expected.items())):
        yield (
            f'was trained with other LoRA targets, rank or alpha, as at {differing[0][0][:-1]}. '
            'Match model.backbone.lora to `vlc-mm info`, or to start new adapters, first merge '
            'these with `vlc-mm convert`.'
        )


def fit_adapters(stored: StateDict, adapted: StateDict, initial: StateDict) -> StateDict:
    """Give merged weights the adapted layers of a model whose state dict is `initial`.

    A layer that is not among the checkpoint's `adapted` ones gets an adapter that adds nothing.
    """
    fitted = dict(stored)
    for layer in _list_layers(initial):
        for name in ('weight', 'bias'):
            if layer + name in fitted:
                fitted[layer + _ORIGINAL + name] = fitted.pop(layer + name)
        fitted[layer + _UP] = torch.zeros_like(initial[layer + _UP])
        fitted.update({layer + name: initial[layer + name] for name in (_DOWN, SCALING)})
        if layer + SCALING in adapted and adapted[layer + _UP].shape == initial[layer + _UP].shape:
            fitted.update({layer + name: adapted[layer + name] for name in _PARTS})
    return fitted
