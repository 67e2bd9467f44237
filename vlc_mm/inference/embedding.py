"""Collects the features of many images and texts into arrays, for `Predictor.embed`."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike

import numpy as np
from torch import Tensor

from vlc_mm import features
from vlc_mm.errors import InputError
from vlc_mm.files import atomic_write_output
from vlc_mm.inference.batching import InferenceBatcher
from vlc_mm.inference.model import InferenceModel
from vlc_mm.inference.queries import Query, Request, get_image_name
from vlc_mm.inference.truncation import truncate_texts
from vlc_mm.models import VLCTask

FORMAT_VERSION = 1
_LARGE_BYTES = 4e9


@dataclass(frozen=True, kw_only=True)
class Features:
    """The float32 embeddings of N images and M texts. Fields that were not requested are None.

    Attributes:
        joint_space: Whether the image and text embeddings are unit vectors in one space. If so,
            `image_features @ text_features.T` measures how well images and texts match.
        image_features: The image embeddings `(N, D)`. An unreadable image in a list or a manifest
            gets a row of NaN. An unreadable image in a folder is left out.
        image_paths: The path of each image, or '(in memory)'.
        patch_features: The patch embeddings `(N, rows, columns, C)`. If the model preserves aspect
            ratios, smaller grids are padded with NaN at the bottom and the right.
        text_features: The text embeddings `(M, D)`.
        texts: The texts, as they were given.
    """

    joint_space: bool
    image_features: np.ndarray | None = None
    image_paths: list[str] | None = None
    patch_features: np.ndarray | None = None
    text_features: np.ndarray | None = None
    texts: list[str] | None = None

    def save(self, file: str | PathLike) -> None:
        """Write the fields that are not None to an `.npz` file, together with a `format_version`.

        Args:
            file: The path to write. The file contains no pickled objects.
        """
        arrays: dict = {name: value for name, value in vars(self).items() if value is not None}
        with atomic_write_output(str(file)) as stream:
            np.savez(stream, format_version=FORMAT_VERSION, **arrays)


def _to_array(model: InferenceModel, tensor: Tensor) -> np.ndarray:
    model.require_finite(tensor)
    return tensor.float().cpu().numpy()


def _stack_padded(rows: Sequence[np.ndarray | None]) -> np.ndarray:
    """Stack arrays, with NaN in the place of a missing one and beyond the end of a smaller one."""
    shape = np.max([row.shape for row in rows if row is not None], axis=0)
    stacked = np.full((len(rows), *shape), np.nan, np.float32)
    for target, row in zip(stacked, rows, strict=True):
        if row is not None:
            target[tuple(map(slice, row.shape))] = row
    return stacked


def embed_images(batcher: InferenceBatcher, request: Request, with_patches: bool) -> dict:
    """Return the image fields of `Features`. Call it without gradients, under autocast."""
    model, queries = batcher.inference_model, request.queries
    vectors: dict[int, np.ndarray] = {}
    patches: dict[int, np.ndarray] = {}
    for number, batch in enumerate(batcher.batches(queries, 'Embed')):
        indices = [item.index for item in batch]
        pooled, maps = features.embed_images(model.model, model.collate(batch), with_patches)
        vectors.update(zip(indices, _to_array(model, pooled), strict=True))
        if not with_patches:
            continue
        patches.update((i, _to_array(model, grid)) for i, grid in zip(indices, maps, strict=True))
        if number == 0 and (size := 2 * patches[indices[0]].nbytes * len(queries)) > _LARGE_BYTES:
            message = f'The patch features will take {size / 1e9:.0f} GB of memory.'
            warnings.warn(f'{message} If that is too much, give fewer images.', stacklevel=1)
    # Whoever listed the images relies on their positions. Nobody has listed a folder's.
    rows = list(vectors) if request.folders else range(len(queries))
    return dict(
        image_features=_stack_padded([vectors.get(row) for row in rows]),
        image_paths=[get_image_name(queries[row].images[0]) for row in rows],
        patch_features=_stack_padded([patches.get(row) for row in rows]) if with_patches else None,
    )


def embed_texts(batcher: InferenceBatcher, texts: list[str]) -> dict:
    """Return the text fields of `Features`. Call it without gradients, under autocast."""
    model, size = batcher.inference_model, batcher.batch_size
    if model.checkpoint.vision_only:
        raise InputError(f'{model.source} has never been trained on text. Give only images.')
    for number, text in enumerate(texts, 1):
        if not text.strip():
            raise InputError(f'Text {number} is empty. Write one, or leave it out.')
    inputs = texts
    if isinstance(model.model, VLCTask):
        truncated = truncate_texts(model.model, [Query((), text) for text in texts])
        inputs = [truncated.get(text, text) for text in texts]
    batches = (inputs[start : start + size] for start in range(0, len(inputs), size))
    vectors = [_to_array(model, features.embed_texts(model.model, batch)) for batch in batches]
    return dict(text_features=np.concatenate(vectors), texts=texts)
