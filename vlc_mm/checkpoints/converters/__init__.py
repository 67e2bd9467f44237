"""Converters between other projects' parameter names and ours, one module for each project.

`vlc_mm.checkpoints.checkpoint` chooses the converter for a file. The helpers here serve them all.
"""

import re

from torch import Tensor

StateDict = dict[str, Tensor]


def rename_keys(state: StateDict, rules: dict[str, str]) -> StateDict:
    """Apply each `{regular expression: replacement}` of `rules`, in order, to every key."""
    for pattern, replacement in rules.items():
        state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    return state


def select_prefix(state: StateDict, prefix: str) -> StateDict:
    """Return the weights whose keys start with `prefix`, with that prefix removed."""
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
