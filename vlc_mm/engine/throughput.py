"""Logs training throughput, time spent waiting for data, memory use and FLOPs utilization."""

import copy
import re
import resource
import sys
from typing import Any

import torch
from mmengine.dist import all_gather_object
from mmengine.hooks import IterTimerHook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS
from torch.utils.flop_counter import FlopCounterMode

from vlc_mm.compat.old_torch import force_eager, force_math_attention
from vlc_mm.engine.loop import UpdateTrainLoop
from vlc_mm.engine.wrappers import unwrap_model

# The vendors' half-precision TFLOPS without sparsity, by words in the device's name. The first
# match counts. An MI250X shows as two devices.
_PEAK_TFLOPS = {
    'H100 PCIe': 756, 'H100 NVL': 835, 'H100': 989, 'H200 NVL': 835, 'H200': 989, 'B200': 2250,
    'A100': 312, 'A40': 149.7, 'A10': 125, 'L40S': 362, 'L40': 181, 'L4': 121,
    'V100 PCIE': 112, 'V100': 125, 'T4': 65, 'MI250X': 191.5, 'MI300X': 1307,
}  # fmt: skip


def look_up_peak_tflops(device_name: str) -> float | None:
    """Return a GPU's half-precision peak in TFLOPS, or None for an unknown or partitioned one."""
    words = set(re.split(r'\W+', device_name))
    if 'MIG' in words:
        return None
    return next((_PEAK_TFLOPS[name] for name in _PEAK_TFLOPS if set(name.split()) <= words), None)


def count_training_flops(model: Any, batch: Any) -> int:
    """Estimate the FLOPs of training on `batch`, as three times those of the forward pass.

    Recomputed activations therefore do not count. The model is left in training mode. A
    contrastive loss communicates, so every rank must call this.
    """
    model.eval()
    batch = copy.deepcopy(batch)  # Mixup, for one, changes the samples' labels in place.
    counter = FlopCounterMode(display=False)
    # The counter does not know every fused attention kernel.
    with torch.no_grad(), force_eager(), force_math_attention(), counter:
        model._run_forward(model.data_preprocessor(batch, True), mode='loss')
    model.train()
    return 3 * counter.get_total_flops()


@HOOKS.register_module()
class ThroughputHook(IterTimerHook):
    """Extends MMEngine's timer to log throughput and memory use, under `UpdateTrainLoop`.

    It logs these values:

    - `pairs_per_second`: the samples trained on per second, across all ranks.
    - `data_time`: the seconds that an update waited for the data loader, averaged over the ranks.
    - `host_memory`: the peak host memory of rank 0, in MB.
    - `mfu`: model FLOPs utilization, which is the training FLOP/s divided by the device's peak
      FLOP/s. Training FLOPs are estimated as three times those of the forward pass.

    Args:
        peak_tflops: The peak TFLOP/s of one device, which `mfu` needs. The default is looked up by
            name for common GPUs, if the run is in half precision.
    """

    def __init__(self, peak_tflops: float | None = None) -> None:
        super().__init__()
        self.peak_tflops = peak_tflops
        self._flops: int | None = None
        self._counts_flops = False

    def before_train(self, runner: Runner) -> None:
        """Look up the device's peak, if none was given and the run is in half precision."""
        super().before_train(runner)
        half = getattr(runner.optim_wrapper, 'cast_dtype', torch.float32) != torch.float32
        if self.peak_tflops is None and half and torch.cuda.is_available():
            self.peak_tflops = look_up_peak_tflops(torch.cuda.get_device_name())
        # The ranks' devices may differ, and all count or none does.
        self._counts_flops = any(all_gather_object(self.peak_tflops))

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        """Count the FLOPs of an update, the first time only."""
        if not isinstance(loop := runner.train_loop, UpdateTrainLoop):
            super().before_train_iter(runner, batch_idx, data_batch)
        elif self._counts_flops and self._flops is None:
            model = unwrap_model(runner.model)
            self._flops = loop.accumulation_steps * count_training_flops(model, data_batch)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: dict | None = None
    ) -> None:
        """Log the figures for this update."""
        super().after_train_iter(runner, batch_idx, data_batch, outputs)
        if not isinstance(loop := runner.train_loop, UpdateTrainLoop):
            return
        hub = runner.message_hub
        seconds = hub.get_scalar('train/time').mean(runner.log_processor.window_size)
        hub.update_scalar('train/data_time', loop.data_wait)
        hub.update_scalar('train/pairs_per_second', loop.global_batch_size / seconds)
        if self._flops and self.peak_tflops:
            hub.update_scalar('train/mfu', self._flops / seconds / (self.peak_tflops * 1e12))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        # macOS reports bytes, and Linux KiB.
        hub.update_scalar('train/host_memory', peak >> (20 if sys.platform == 'darwin' else 10))
