"""Warns of `custom_keys` that match no parameter. Unlike other settings, they need the model."""

from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import nn

from vlc_mm.engine.wrappers import unwrap_model

# The SigLIP recipe sets this key, and the recipes for other backbones inherit it.
_INHERITED_KEY = 'towers'


def list_unmatched_keys(model: nn.Module, optim_wrapper: dict) -> list[str]:
    """Return the keys of `paramwise_cfg.custom_keys` that are part of no parameter's name."""
    keys = (optim_wrapper.get('paramwise_cfg') or {}).get('custom_keys') or {}
    # MMEngine puts a dot before the names of the model's own parameters.
    names = [f'.{name}' for name, _ in model.named_parameters(remove_duplicate=False)]
    return [key for key in keys if key != _INHERITED_KEY and not any(key in name for name in names)]


class ParameterKeysHook(Hook):
    """Warns, before the first update, of a learning rate or a decay that applies to nothing."""

    def before_train(self, runner: Runner) -> None:
        """Compare the keys with the names of the model's parameters."""
        model = unwrap_model(runner.model)
        for key in list_unmatched_keys(model, runner.cfg.get('optim_wrapper') or {}):
            parts = sorted({'.'.join(name.split('.')[:2]) for name, _ in model.named_parameters()})
            runner.logger.warning(
                f'optim_wrapper.paramwise_cfg.custom_keys has {key!r}, which is in the name of no '
                f'parameter. The names start with {", ".join(parts)}.'
            )
