"""One optimiser update of pretraining, starting from a loader's batch on the CPU."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from mmengine.optim import build_optim_wrapper
from mmpretrain.structures import DataSample
from torch import Tensor

from speed_cases import reference_model
from speed_cases.inputs import CAPTION_LENGTHS, Setup, make_texts
from speed_cases.measuring import Candidate
from vlc_mm.compat.old_torch import make_grad_scaler
from vlc_mm.engine.accumulation import accumulate_gradients
from vlc_mm.engine.compiling import compile_blocks
from vlc_mm.engine.divergence import compute_gradient_norm
from vlc_mm.models.tasks.sampling import PretrainingNoise, swap_texts
from vlc_mm.ops.masking import choose_tokens

_BATCHES = 8


@cache
def make_batch(setup: Setup, number: int) -> dict[str, Any]:
    """Make batch `number`, with seeds chosen so that ITM mismatches exactly half its pairs."""
    size = setup.batch
    samples: list[DataSample] = []
    captions, false_captions = (
        make_texts(CAPTION_LENGTHS, size, [number, which]) for which in range(2)
    )
    for seed in range(1000 * size * number, 1000 * size * (number + 1)):
        row = len(samples)
        sample = DataSample(
            metainfo={'seed': seed}, text=captions[row], false_text=false_captions[row]
        )
        if bool(PretrainingNoise.draw([sample], 0, 0, False).swap < 0.5) == row % 2:
            samples.append(sample)
        if len(samples) == size:
            break
    return {'inputs': setup.make_images(size, number), 'data_samples': samples}


def _prepare_baseline_batch(model: Any, data: dict) -> dict[str, Tensor]:
    """Normalise, tokenize and mask a batch untimed, since the authors' loader workers do that."""
    samples = data['data_samples']
    rows, columns = model.backbone.grid
    noise = PretrainingNoise.draw(samples, reference_model.TEXT_LENGTH, rows * columns, False)
    swapped, matched = swap_texts(samples, noise, model.itm_head.swap_ratio)
    tokens = model.tokenize([sample.text for sample in samples])
    itm_tokens = model.tokenize(swapped)
    chosen = choose_tokens(noise.choice, tokens.word_ids, model.mlm_head.mask_ratio, False)
    batch = dict(
        images=model.data_preprocessor(data)['images'].cpu(),
        ids=reference_model.pad_text(tokens.ids.masked_fill(chosen, model.tokenizer.mask_id)),
        labels=reference_model.pad_text(tokens.ids.masked_fill(~chosen, -100), -100),
        mask=reference_model.pad_text(tokens.mask),
        itm_ids=reference_model.pad_text(itm_tokens.ids),
        itm_mask=reference_model.pad_text(itm_tokens.mask),
        matched=matched.long(),
        noise=noise.patches.contiguous(),
        itm_noise=noise.matching_patches.contiguous(),
    )
    return {k: v.pin_memory() if data['inputs'].is_pinned() else v for k, v in batch.items()}


def _get_held_tensors(model: Any, optimizer: torch.optim.Optimizer) -> Iterator[Tensor]:
    yield from model.state_dict().values()
    yield from (tensor for state in optimizer.state.values() for tensor in state.values())


def _load_config(setup: Setup, shared: bool = False, fast: bool = False) -> Any:
    options: dict = {'optim_wrapper.dtype': str(setup.dtype).removeprefix('torch.')}
    if shared:
        options['model.shared_pass'] = True
    if setup.arch == 'tiny':
        options['model.mim_head'] = dict(width=32, depth=1)
    return setup.load_config('vlc_base_pretrain_fast' if fast else 'vlc_base_pretrain', **options)


def make_baseline(setup: Setup) -> Candidate:
    """Make an update with the reference model and torch's default AdamW."""
    model = setup.build_model(_load_config(setup))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, (0.9, 0.98))
    scaler = make_grad_scaler(setup.device.type, enabled=setup.dtype == torch.float16)
    batches = [_prepare_baseline_batch(model, make_batch(setup, n)) for n in range(_BATCHES)]

    def forward(number: int) -> dict[str, Tensor]:
        moved = {
            name: values.to(setup.device, non_blocking=True)
            for name, values in batches[number % _BATCHES].items()
        }
        with setup.autocast():
            return reference_model.compute_pretraining_losses(model, moved)

    def update(number: int) -> dict[str, float]:
        losses = forward(number)
        scaler.scale(sum(losses.values())).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return {name: loss.item() for name, loss in losses.items()}

    return Candidate(update, forward, 3, lambda: _get_held_tensors(model, optimizer))


def make_ours(setup: Setup, shared: bool = False, fast: bool = False) -> Candidate:
    """Make an update as our training loop does, with the shipped config's model and optimiser.

    Args:
        setup: The benchmark's settings.
        shared: Whether all three objectives share one encoder pass.
        fast: Use `vlc_base_pretrain_fast.py`, whose model is not the baseline's.
    """
    config = _load_config(setup, shared, fast)
    model = setup.build_model(config)
    wrapper = build_optim_wrapper(model, config.optim_wrapper)
    wrapper.device_type = setup.device.type
    if setup.compiled:
        compile_blocks(model)

    def forward(number: int) -> Any:
        return model(**model.data_preprocessor(make_batch(setup, number % _BATCHES)), mode='loss')

    def update(number: int) -> dict[str, float]:
        logs = accumulate_gradients(model, wrapper, [(make_batch(setup, number % _BATCHES), 1.0)])
        values = torch.stack([*logs.values(), compute_gradient_norm(model)]).tolist()
        wrapper.step()
        wrapper.zero_grad()
        return dict(zip(logs, values, strict=False))

    return Candidate(update, forward, 3, lambda: _get_held_tensors(model, wrapper.optimizer))


@torch.no_grad()
def check_same_losses(setup: Setup) -> None:
    """Raise unless the baseline and ours compute the same losses.

    The check is in float32: with random weights, a missing block moves a loss less than bf16's
    rounding may.
    """
    float32_setup = replace(setup, dtype=torch.float32, compiled=False)

    def compute_losses(candidate: Any, names: Iterable[str]) -> dict[str, Tensor]:
        all_losses = candidate.forward(0)
        return {name: all_losses[name] for name in names}

    expected = compute_losses(make_baseline(float32_setup), ('loss_mlm', 'loss_mim', 'loss_itm'))
    torch.testing.assert_close(
        compute_losses(make_ours(float32_setup), expected), expected, rtol=1e-4, atol=0
    )
    del expected['loss_itm']  # The shared pass changes what ITM sees.
    torch.testing.assert_close(
        compute_losses(make_ours(float32_setup, True), expected), expected, rtol=1e-4, atol=0
    )
