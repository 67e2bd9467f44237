"""Turns a GPU's running out of memory into a message that names the settings to change."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from mmengine.runner import Runner
from torch import nn

from vlc_mm.engine.optimizer import FusedAdamW
from vlc_mm.engine.retrieval_loop import RetrievalLoop
from vlc_mm.engine.wrappers import unwrap_model
from vlc_mm.errors import InputError
from vlc_mm.models import SelfRetrievalCaptioner, VLCContrastiveHead, VLCEncoder, VLCPretraining


def _halve(key: str, size: int | None) -> list[str]:
    return [f'{key}={size // 2} (it is {size})'] if size and size > 1 else []


def _loss_depends_on_batch_size(model: nn.Module) -> bool:
    """Return whether the model takes negatives from the micro-batch."""
    return (
        any(isinstance(module, VLCContrastiveHead) for module in model.modules())
        or (isinstance(model, VLCPretraining) and model.negatives > 0)
        or (isinstance(model, SelfRetrievalCaptioner) and model.stage.startswith('retrieval'))
    )


def _list_training_remedies(runner: Runner) -> list[str]:
    loop, model, remedies = runner.train_loop, unwrap_model(runner.model), []
    backbone = getattr(model, 'backbone', None)
    if isinstance(backbone, VLCEncoder) and not backbone.transformer.with_cp:
        remedies.append('model.backbone.with_cp=True, which recomputes activations')
    optimizer = getattr(runner.optim_wrapper, 'optimizer', None)
    if runner.world_size > 1 and isinstance(optimizer, FusedAdamW):
        remedies.append('optim_wrapper.optimizer.type=ShardedAdamW')
    size = getattr(loop, 'batch_size', None) or loop.dataloader.batch_size
    for smaller_batch in _halve('train_dataloader.batch_size', size):
        if _loss_depends_on_batch_size(model):
            remedies.append(f'{smaller_batch}, which gives the loss fewer negatives')
        elif hasattr(loop, 'accumulation_steps'):
            remedies.insert(0, f'{smaller_batch}, with the same global batch size')
        else:
            remedies.insert(0, smaller_batch)
    return remedies


def _list_remedies(runner: Runner) -> list[str]:
    stage = runner.message_hub.get_info('loop_stage')
    if stage not in ('val', 'test'):
        return _list_training_remedies(runner) if stage == 'train' else []
    loop = getattr(runner, f'{stage}_loop')
    if isinstance(loop, RetrievalLoop):
        return _halve(f'{stage}_cfg.pairs_at_once', loop.pairs_at_once)
    return _halve(f'{stage}_dataloader.batch_size', loop.dataloader.batch_size)


@contextmanager
def explain_out_of_memory(runner: Runner) -> Iterator[None]:
    """Raise `InputError` with the remedies for the running loop, if a GPU runs out of memory."""
    try:
        yield
    except torch.cuda.OutOfMemoryError as error:
        remedy = 'Use a smaller model, smaller images or a larger GPU'
        if remedies := _list_remedies(runner):
            remedy = f'Give --cfg-options {"; or ".join(remedies)}'
        facts = '. '.join(str(error).split('. ')[:3]).rstrip('.')  # The rest is about fragments.
        raise InputError(f'{facts}. {remedy}.') from error
