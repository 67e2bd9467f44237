"""The paper's learning-rate schedule."""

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
            raise InputError('WarmupLinearLR counts updates. Add by_epoch=False to its config.')
        self.warmup = require_fraction('param_scheduler.warmup', warmup, closed=True)
        super().__init__(optimizer, param_name='lr', **kwargs)

    def _get_value(self) -> list[float]:
        total = self.end - self.begin
        rising = round(self.warmup * total)
        if self.last_step < rising:
            factor = (self.last_step + 1) / rising
        else:
            factor = (total - self.last_step) / (total - rising)
        return [base * factor for base in self.base_values]

    def load_state_dict(self, state_dict: dict) -> None:
        # A resumed run may have been made longer, so its length comes from the config.
        super().load_state_dict({**state_dict, 'end': self.end})
        self.last_step = min(self._global_step, self.end - 1) - self.begin
        if self.last_step >= 0:
            for group, rate in zip(self.optimizer.param_groups, self._get_value(), strict=True):
                group['lr'] = rate
