"""Learning rate schedules with a warm-up, which adapt to the length of the run."""

import math
from typing import Any

from mmengine.optim.scheduler import _ParamScheduler
from mmpretrain.registry import PARAM_SCHEDULERS

from vlc_mm.errors import InputError, require_fraction


@PARAM_SCHEDULERS.register_module()
class WarmupLinearLR(_ParamScheduler):
    """Raises the learning rate linearly during a warm-up, then lowers it linearly to zero.

    The schedule covers the whole run, whatever its length. A resumed run takes its length, warm-up
    and peak learning rate from the config, so you can change them.

    Args:
        optimizer: The optimizer or its wrapper. The runner passes it.
        warmup: The length of the warm-up, as a fraction of all updates.
        **kwargs: Arguments of MMEngine's schedulers. They must include `by_epoch=False`.
    """

    def __init__(self, optimizer: Any, warmup: float = 0.1, **kwargs: Any) -> None:
        if kwargs.get('by_epoch', True):
            raise InputError(
                f'{type(self).__name__} counts updates. Add by_epoch=False to its config.'
            )
        self.warmup = require_fraction('param_scheduler.warmup', warmup, closed=True)
        super().__init__(optimizer, param_name='lr', **kwargs)

    @property
    def warmup_updates(self) -> int:
        """The length of the warm-up, in updates."""
        return round(self.warmup * (self.end - self.begin))

    def _decay(self, remaining: float) -> float:
        """Map the remaining fraction of the decay phase to a factor on the peak learning rate."""
        return remaining

    def _get_value(self) -> list[float]:
        total, warmup = self.end - self.begin, self.warmup_updates
        if self.last_step < warmup:
            factor = (self.last_step + 1) / warmup
        else:
            factor = self._decay((total - self.last_step) / (total - warmup))
        return [base * factor for base in self.base_values]

    def load_state_dict(self, state_dict: dict) -> None:
        """Restore the step, but keep the config's length, warm-up and peak learning rate.

        A resumed run can therefore be made longer, or be given a lower learning rate.
        """
        configured = {name: getattr(self, name) for name in ('end', 'warmup', 'base_values')}
        super().load_state_dict({**state_dict, **configured})
        self.last_step = min(self._global_step, self.end - 1) - self.begin
        if self.last_step >= 0:
            for group, lr in zip(self.optimizer.param_groups, self._get_value(), strict=True):
                group['lr'] = lr


@PARAM_SCHEDULERS.register_module()
class WarmupCosineLR(WarmupLinearLR):
    """Raises the learning rate linearly during a warm-up, then lowers it to zero along a cosine.

    It takes the same arguments as `WarmupLinearLR`, and resumes in the same way.
    """

    def _decay(self, remaining: float) -> float:
        return (1 - math.cos(math.pi * remaining)) / 2
