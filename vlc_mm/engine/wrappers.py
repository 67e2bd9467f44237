"""Finds the model inside a DDP wrapper, and the data sets inside MMEngine's data set wrappers."""

from collections.abc import Iterator
from typing import Any

from mmengine.model import is_model_wrapper


def unwrap_model(model: Any) -> Any:
    """Return the module inside a wrapper such as DDP, or `model` itself if it is not wrapped."""
    return model.module if is_model_wrapper(model) else model


def iter_leaf_datasets(dataset: Any) -> Iterator[Any]:
    """Yield the data sets inside wrappers such as `ConcatDataset` and `RepeatDataset`.

    A data set with a pipeline of its own counts as a leaf, even if it reads from another.
    """
    children = getattr(dataset, 'datasets', None) or [getattr(dataset, 'dataset', None)]
    if hasattr(dataset, 'pipeline') or children[0] is None:
        yield dataset
    else:
        for child in children:
            yield from iter_leaf_datasets(child)
