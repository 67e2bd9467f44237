"""Learning-rate schedules with a warm-up, which stretch to the length of the run."""

import math
from typing import Any

from mmengine.optim.scheduler import _ParamScheduler
from mmpretrain.registry import PARAM_SCHEDULERS

from vlc_mm.errors import InputError, require_fraction


@PARAM_SCHEDULERS.register_module()
class WarmupLinearLR(_ParamScheduler):
    """Raises the learning rate linearly during a warm-up, then lowers it linearly to zero.

    It spans the whole run, so changing the run's length needs no change here.

    Args:
        optimizer: The optimizer or its wrapper.
        warmup: The fraction of the updates that the warm-up takes.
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
    """Like `WarmupLinearLR`, but the learning rate decays along half a cosine."""

    def _decay(self, remaining: float) -> float:
        return (1 - math.cos(math.pi * remaining)) / 2
