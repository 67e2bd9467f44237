"""Validates and tests in the precision that the config trains in, on a GPU.

MMEngine's loops evaluate in float32, which a GPU computes many times slower than half precision,
or with `fp16=True` in float16, which weights trained in bfloat16 may overflow.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from mmengine.device import get_device
from mmengine.hooks import Hook
from mmengine.runner import Runner, TestLoop, ValLoop

from vlc_mm.engine.mixed_precision import choose_dtype, has_native_bf16


def _find_training_dtype(runner: Runner) -> torch.dtype:
    """Read the precision from the config, since a test builds no optimizer wrapper."""
    wrapper = runner.cfg.get('optim_wrapper') or {}
    kind = str(wrapper.get('type'))
    if 'MixedPrecisionOptimWrapper' in kind:
        return choose_dtype(wrapper.get('dtype'), 'cuda')
    if 'AmpOptimWrapper' in kind:
        return choose_dtype(str(wrapper.get('dtype') or 'float16').removeprefix('torch.'), 'cuda')
    return torch.float32


def choose_gpu_dtype(runner: Runner, stage: str, fp16: bool) -> torch.dtype:
    """Return the precision in which a GPU evaluates.

    Args:
        runner: The run.
        stage: 'val' or 'test'.
        fp16: The loop's argument. True forces half precision. False forces float32 if the config
            says so itself.
    """
    if not fp16 and 'fp16' in (runner.cfg.get(f'{stage}_cfg') or {}):
        return torch.float32
    dtype = _find_training_dtype(runner)
    if dtype == torch.bfloat16 and not has_native_bf16('cuda'):
        dtype = torch.float32
    return choose_dtype(None, 'cuda') if fp16 and dtype == torch.float32 else dtype


@contextmanager
def _evaluate_in_gpu_dtype(runner: Runner, loop: ValLoop | TestLoop, stage: str) -> Iterator[None]:
    dtype, configured = choose_gpu_dtype(runner, stage, loop.fp16), loop.fp16
    loop.fp16 = dtype != torch.float32
    try:
        # The loop turns autocast on for the model alone, and takes the dtype from here.
        with torch.autocast('cuda', dtype if loop.fp16 else None, enabled=False):
            yield
    finally:
        loop.fp16 = configured


class EvaluationPrecisionHook(Hook):
    """Makes the validation and test loops run in `choose_gpu_dtype`. A CPU's are left alone."""

    def before_run(self, runner: Runner) -> None:
        """Wrap the loops that the runner has built, unless they are wrapped already."""
        if get_device() != 'cuda':
            return
        for stage, loop in dict(val=runner._val_loop, test=runner._test_loop).items():
            if isinstance(loop, ValLoop | TestLoop) and 'run' not in vars(loop):
                # Used as a decorator, a context manager is entered for each call.
                vars(loop)['run'] = _evaluate_in_gpu_dtype(runner, loop, stage)(loop.run)
