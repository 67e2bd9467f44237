"""Looking through the wrappers of models and data sets."""

from collections.abc import Iterator
from typing import Any

from mmengine.model import is_model_wrapper


def unwrap_model(model: Any) -> Any:
    return model.module if is_model_wrapper(model) else model


def leaf_datasets(dataset: Any) -> Iterator[Any]:
    """The data sets inside any joining, repeating or balancing ones."""
    inner = getattr(dataset, 'datasets', None) or [getattr(dataset, 'dataset', None)]
    for each in inner:
        yield from [dataset] if each is None else leaf_datasets(each)
