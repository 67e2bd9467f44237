"""AdamW with as few kernel launches as its settings allow."""

from collections.abc import Iterable
from typing import Any

import torch
from mmpretrain.registry import OPTIMIZERS


def _merged(groups: list[dict]) -> list[dict]:
    merged: dict[str, dict] = {}
    for group in groups:
        settings = {k: v for k, v in group.items() if k not in ('params', 'param_name')}
        key = repr(sorted(settings.items()))
        merged.setdefault(key, {**settings, 'params': []})['params'].extend(group['params'])
    return list(merged.values())


@OPTIMIZERS.register_module()
class FusedAdamW(torch.optim.AdamW):
    """OpenMMLab's constructors make a group of each parameter, and fusing works within a group.

    This joins the groups whose settings are equal.
    """

    def __init__(self, params: Iterable, **kwargs: Any) -> None:
        entries = list(params)
        groups = _merged([e if isinstance(e, dict) else {'params': [e]} for e in entries])
        devices = {parameter.device.type for group in groups for parameter in group['params']}
        super().__init__(groups, **{'fused': devices <= {'cuda', 'cpu'}, **kwargs})
