"""One optimiser update of pretraining, from a loader's batch on the host."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from mmengine.optim import build_optim_wrapper
from mmpretrain.structures import DataSample
from torch import Tensor

from speed_cases import plain
from speed_cases.inputs import CAPTIONS, Setup, texts
from speed_cases.measuring import Side
from vlc_mm.compat.old_torch import grad_scaler
from vlc_mm.engine.accumulation import accumulate
from vlc_mm.engine.compiling import compile_blocks
from vlc_mm.engine.divergence import gradient_norm
from vlc_mm.models.tasks.corruption import Noise, swap_texts
from vlc_mm.ops.masking import choose_tokens

_BATCHES = 8


@cache
def loaded_batch(setup: Setup, number: int) -> dict[str, Any]:
    """Exactly half of its pairs are mismatched, as they are on average."""
    size, samples = setup.batch, list[DataSample]()
    true, false = (texts(CAPTIONS, size, [number, which]) for which in range(2))
    for seed in range(1000 * size * number, 1000 * size * (number + 1)):
        row = len(samples)
        sample = DataSample(metainfo={'seed': seed}, text=true[row], false_text=false[row])
        if bool(Noise.draw([sample], 0, 0, False).swap < 0.5) == row % 2:
            samples.append(sample)
        if len(samples) == size:
            break
    return {'inputs': setup.pixels(size, number), 'data_samples': samples}


def _as_the_release_loads(model: Any, data: dict) -> dict[str, Tensor]:
    """Its workers normalise, tokenise and mask, so none of that is timed on its side."""
    samples, (rows, columns) = data['data_samples'], model.backbone.grid
    noise = Noise.draw(samples, plain.TEXT_LENGTH, rows * columns, False)
    swapped, matched = swap_texts(samples, noise, model.itm_head.swap_ratio)
    tokens, others = model.tokenize([sample.text for sample in samples]), model.tokenize(swapped)
    chosen = choose_tokens(noise.choice, tokens.word_ids, model.mlm_head.mask_ratio, False)
    batch = dict(
        images=model.data_preprocessor(data)['images'].cpu(),
        ids=plain.padded(tokens.ids.masked_fill(chosen, model.tokenizer.mask_id)),
        labels=plain.padded(tokens.ids.masked_fill(~chosen, -100), -100),
        mask=plain.padded(tokens.mask),
        itm_ids=plain.padded(others.ids),
        itm_mask=plain.padded(others.mask),
        matched=matched.long(),
        noise=noise.patches.contiguous(),
        itm_noise=noise.matching_patches.contiguous(),
    )
    return {k: v.pin_memory() if data['inputs'].is_pinned() else v for k, v in batch.items()}


def _held(model: Any, optimizer: torch.optim.Optimizer) -> Iterator[Tensor]:
    yield from model.state_dict().values()
    yield from (tensor for state in optimizer.state.values() for tensor in state.values())


def _config(setup: Setup, shared: bool) -> Any:
    options: dict = {'model.shared_pass': shared, 'optim_wrapper.dtype': str(setup.dtype)[6:]}
    if setup.arch == 'tiny':
        options['model.mim_head'] = dict(width=32, depth=1)
    return setup.config('vlc_base_pretrain', **options)


def baseline(setup: Setup) -> Side:
    model = setup.model(_config(setup, False))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, (0.9, 0.98))
    scaler = grad_scaler(setup.device.type, enabled=setup.dtype == torch.float16)
    batches = [_as_the_release_loads(model, loaded_batch(setup, n)) for n in range(_BATCHES)]

    def forward(number: int) -> dict[str, Tensor]:
        moved = {
            name: values.to(setup.device, non_blocking=True)
            for name, values in batches[number % _BATCHES].items()
        }
        with setup.autocast():
            return plain.pretraining_losses(model, moved)

    def update(number: int) -> dict[str, float]:
        losses = forward(number)
        scaler.scale(sum(losses.values())).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return {name: loss.item() for name, loss in losses.items()}

    return Side(update, forward, 3, lambda: _held(model, optimizer))


def ours(setup: Setup, shared: bool = False) -> Side:
    """As `UpdateTrainLoop` makes an update, with the shipped config's model and optimiser."""
    config = _config(setup, shared)
    model = setup.model(config)
    wrapper = build_optim_wrapper(model, config.optim_wrapper)
    wrapper.device_type = setup.device.type
    if setup.compiled:
        compile_blocks(model)

    def forward(number: int) -> Any:
        return model(**model.data_preprocessor(loaded_batch(setup, number % _BATCHES)), mode='loss')

    def update(number: int) -> dict[str, float]:
        logs = accumulate(model, wrapper, [(loaded_batch(setup, number % _BATCHES), 1.0)])
        values = torch.stack([*logs.values(), gradient_norm(model)]).tolist()
        wrapper.step()
        wrapper.zero_grad()
        return dict(zip(logs, values, strict=False))

    return Side(update, forward, 3, lambda: _held(model, wrapper.optimizer))


@torch.no_grad()
def require_same_losses(setup: Setup) -> None:
    """In float32: at random weights, a missing block moves a loss less than bf16's rounding may."""
    full = replace(setup, dtype=torch.float32, compiled=False)

    def losses(side: Any, names: Iterable[str]) -> dict[str, Tensor]:
        found = side.forward(0)
        return {name: found[name] for name in names}

    expected = losses(baseline(full), ('loss_mlm', 'loss_mim', 'loss_itm'))
    torch.testing.assert_close(losses(ours(full), expected), expected, rtol=1e-4, atol=0)
    del expected['loss_itm']  # The shared pass changes what it sees.
    torch.testing.assert_close(losses(ours(full, True), expected), expected, rtol=1e-4, atol=0)
