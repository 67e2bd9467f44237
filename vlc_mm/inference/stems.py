"""Run each stem once for an image or a text, however many queries it is part of."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vlc_mm.inference.queries import Query, get_image_key
from vlc_mm.models import VLCGrounding, VLCTask

_MAX_TEXTS = 2048  # 400 MB of SigLIP's longest texts, and 25 MB of the names of categories.


class _TextStemCache:
    """Serves as a model's `cached_text_states`, and computes the states that it lacks."""

    def __init__(self, model: VLCTask) -> None:
        self._model = model
        self._states: OrderedDict[tuple[int, ...], Tensor] = OrderedDict()

    def __call__(self, ids: Tensor, mask: Tensor) -> Tensor:
        lengths = mask.sum(dim=1).tolist()
        texts = [tuple(row[:length]) for row, length in zip(ids.tolist(), lengths, strict=True)]
        if missing := {text: row for row, text in enumerate(texts) if text not in self._states}:
            rows = list(missing.values())
            stem = self._model.backbone.text_stem(*self._model.text_inputs(ids[rows], mask[rows]))
            for text, states in zip(missing, stem.states, strict=True):
                self._states[text] = states[: len(text)].clone()
        batch = pad_sequence([self._states[text] for text in texts], batch_first=True)
        for text in texts:
            self._states.move_to_end(text)
        while len(self._states) > _MAX_TEXTS:
            self._states.popitem(last=False)
        return batch


@contextmanager
def _set_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name, None)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def reuse_stems(model: Any, queries: Sequence[Query]) -> Iterator[None]:
    """Let a model keep its stems' output between the batches of `queries`, in bounded memory."""
    with ExitStack() as stack:
        if isinstance(model, VLCTask):
            stack.enter_context(model.reuse_image_stems())
        if isinstance(model, VLCGrounding):  # Labelling asks every photo the same few texts.
            if len({query.text for query in queries}) < len(queries):
                cache = _TextStemCache(model)
                stack.enter_context(_set_attribute(model, 'cached_text_states', cache))
            if len({get_image_key(query.images[0]) for query in queries}) < len(queries):
                stack.enter_context(_set_attribute(model.data_preprocessor, 'hash_images', True))
        yield
