"""Compares a setting's value with the annotation of the argument that it is given to."""

import os
import types
from collections.abc import Sequence
from inspect import Parameter
from numbers import Number
from typing import Any, Union, get_args, get_origin

from torch import Tensor

_KINDS = {
    bool: 'True or False',
    Number: 'a number',
    str: 'a text',
    Sequence: 'a list',
    dict: 'a dict',
}


def _get_kind(cls: Any) -> type | None:
    cls = get_origin(cls) or cls
    if not isinstance(cls, type):
        return None
    return (
        str
        if issubclass(cls, os.PathLike)
        else next((k for k in _KINDS if issubclass(cls, k)), None)
    )


def _list_accepted_types(parameter: Parameter) -> list:
    annotation = parameter.annotation
    if annotation is Parameter.empty:  # Only a flag's default says what else it may be.
        return [bool] if isinstance(parameter.default, bool) else [Any]
    is_union = get_origin(annotation) in (Union, types.UnionType)
    options = get_args(annotation) if is_union else [annotation]
    # No config holds a tensor.
    return [option for option in options if option not in (type(None), Tensor)]


def describe_wrong_value(value: Any, parameter: Parameter, is_exact: bool) -> str | None:
    """Say what `parameter` takes, if `value` is clearly something else.

    Args:
        value: The setting. None is always let through, since it often turns a feature off.
        parameter: The argument that receives it.
        is_exact: Whether the annotation is known to be complete. Many of OpenMMLab's are not, so
            otherwise only a text in place of a flag or a number counts.
    """
    kind, accepted = _get_kind(type(value)), list(map(_get_kind, _list_accepted_types(parameter)))
    if kind is None or kind in accepted or None in accepted or not accepted:
        return None
    if (bool in accepted and value in (0, 1)) or value == parameter.default:
        return None
    if Number in accepted and value == 'inf':  # PyTorch takes this text for a norm's order.
        return None
    if not is_exact and not (kind is str and set(accepted) <= {bool, Number}):
        return None
    if kind is dict and Sequence in accepted:  # MMEngine often takes one config for a list of them.
        return None
    remedy = ' or '.join(_KINDS[kind] for kind in dict.fromkeys(accepted) if kind)
    if parameter.default is None:
        remedy += ', or None'
    if str in accepted:
        return f"""Give {remedy}. On the command line, quote a text twice: KEY="'TEXT'"."""
    return f'Give {remedy}.'
