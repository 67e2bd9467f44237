"""Learning-rate schedules that span a run."""

import math
from typing import Any

from mmengine.optim.scheduler import _ParamScheduler
from mmpretrain.registry import PARAM_SCHEDULERS

from vlc_mm.errors import InputError, require_fraction


@PARAM_SCHEDULERS.register_module()
class WarmupLinearLR(_ParamScheduler):
    """Rises linearly for the first `warmup` share of the updates, then falls linearly to zero.

    It spans the whole run, so changing the run's length needs no change here. Its config must
    say `by_epoch=False`.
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
        return round(self.warmup * (self.end - self.begin))

    def _falling(self, left: float) -> float:
        return left

    def _get_value(self) -> list[float]:
        total, rising = self.end - self.begin, self.warmup_updates
        if self.last_step < rising:
            factor = (self.last_step + 1) / rising
        else:
            factor = self._falling((total - self.last_step) / (total - rising))
        return [base * factor for base in self.base_values]

    def load_state_dict(self, state_dict: dict) -> None:
        # The config decides, so that a resumed run can be made longer or given a lower rate.
        configured = {name: getattr(self, name) for name in ('end', 'warmup', 'base_values')}
        super().load_state_dict({**state_dict, **configured})
        self.last_step = min(self._global_step, self.end - 1) - self.begin
        if self.last_step >= 0:
            for group, rate in zip(self.optimizer.param_groups, self._get_value(), strict=True):
                group['lr'] = rate


@PARAM_SCHEDULERS.register_module()
class WarmupCosineLR(WarmupLinearLR):
    """Falls along half a cosine instead."""

    def _falling(self, left: float) -> float:
        return (1 - math.cos(math.pi * left)) / 2
