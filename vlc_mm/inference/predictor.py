"""One object that answers from a checkpoint."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from typing import Any

import torch
from mmpretrain.structures import DataSample

from vlc_mm.inference import results
from vlc_mm.inference.batching import InferenceBatcher, PreprocessedQuery, require_finite
from vlc_mm.inference.model import load
from vlc_mm.inference.queries import ImageInputs, Query, Request, Texts, pair_request, request
from vlc_mm.inference.search import SHORTLIST, search
from vlc_mm.inference.truncation import truncate_texts
from vlc_mm.models import (
    VLCNLVR,
    VLCVQA,
    SelfRetrievalCaptioner,
    VLCAnswerGeneration,
    VLCGrounding,
    VLCMatching,
    VLCTask,
)


def _grounding(sample: DataSample, query: Query, **facts: Any) -> results.Result:
    return results.Grounding(
        box=tuple(sample.pred_bboxes[0].tolist()),
        affinity=sample.pred_affinity.float().cpu().numpy(),
        recipe=sample.mask_recipe,
        **facts,
    )


def _answer(sample: DataSample, query: Query, **facts: Any) -> results.Result:
    return results.Answer(answer=sample.pred_answer, **facts)


def _caption(sample: DataSample, query: Query, **facts: Any) -> results.Result:
    return results.Caption(caption=sample.pred_caption, **facts)


def _verdict(sample: DataSample, query: Query, **facts: Any) -> results.Result:
    return results.NLVRResult(right=query.images[1], answer=bool(sample.pred_label), **facts)


# The models that can do each job, its name in a refusal, and what makes its result.
_JOBS: dict[str, tuple[Any, str, Callable[..., results.Result]]] = {
    'ground': (VLCGrounding, 'ground a phrase', _grounding),
    'ask': ((VLCVQA, VLCAnswerGeneration), 'answer a question', _answer),
    'caption': (SelfRetrievalCaptioner, 'write a caption', _caption),
    'compare': (VLCNLVR, 'compare two images', _verdict),
}


def _predicted_batches(
    batcher: InferenceBatcher, queries: Sequence[Query], label: str
) -> Iterator[tuple[list[PreprocessedQuery], list[DataSample]]]:
    model = batcher.inference_model.model
    with model.remembering_stems() if isinstance(model, VLCTask) else nullcontext():
        for batch in batcher.batches(queries, label):
            with torch.no_grad(), batcher.inference_model.computing():
                samples = model.test_step(batcher.inputs(batch))
            yield batch, samples


def predictions(
    batcher: InferenceBatcher, job: str, queries: Sequence[Query]
) -> Iterator[tuple[int, Any]]:
    """Each readable query's place and result, as soon as its batch is done."""
    inference_model, (able, purpose, result_of) = batcher.inference_model, _JOBS[job]
    inference_model.require(able, purpose)
    cuts: dict[Any, str] = {}
    if job == 'caption':
        inference_model.model.require_stage('mle')
    else:
        cuts = truncate_texts(inference_model.model, queries)
    fitting = [replace(q, text=cuts[q.text]) if q.text in cuts else q for q in queries]
    for batch, samples in _predicted_batches(batcher, fitting, job.capitalize()):
        for item, sample in zip(batch, samples, strict=True):
            require_finite(sample.pred_score, inference_model)
            query = queries[item.place]
            facts = dict(image=query.images[0], text=query.text, cut_to=cuts.get(query.text))
            score = float(sample.pred_score[-1])
            yield item.place, result_of(sample, query, score=score, id=query.id, **facts)


class Predictor:
    """Predicts with a checkpoint's own task, vocabulary and image sizing.

    An image is a path, a PIL image or a uint8 RGB array, and gives one result. A list, a folder or
    a manifest gives a list. Two lists go together place by place; otherwise each image meets each
    text. An unreadable image is named in a warning. It is left out of a folder's or a manifest's
    results, and gives None in a list's.

    Args:
        checkpoint: As for `load_model`.
        device: By default a GPU, where there is one.
        image_size: In place of the size at which the checkpoint was tested.
        image_root: Where a manifest's images are, if not beside it.
        precision: Or, for speed, 'bfloat16', 'float16', or on a CPU 'int8'.
        progress: Show a bar during a long job.
        options: Arguments of the model, as for `load_model`.
    """

    def __init__(
        self,
        checkpoint: str | PathLike,
        device: str | torch.device | None = None,
        *,
        batch_size: int | None = None,
        image_size: int | Sequence[int] | None = None,
        image_root: str | PathLike | None = None,
        precision: str = 'float32',
        progress: bool = True,
        **options: Any,
    ) -> None:
        inference_model = load(checkpoint, device, image_size, **options).in_precision(precision)
        self._batcher = InferenceBatcher(inference_model, batch_size, progress)
        self._root = None if image_root is None else str(image_root)
        self.model = self._batcher.inference_model.model

    def _answer(self, job: str, asked: Request) -> Any:
        found = dict(predictions(self._batcher, job, asked.queries))
        if asked.single:
            return found[0]
        return [*map(found.get, range(len(asked.queries)))] if asked.listed else [*found.values()]

    def ground(self, images: ImageInputs, phrases: Texts = None) -> Any:
        """`box`, `score`, `mask` and `affinity`."""
        return self._answer('ground', request(images, phrases, True, self._root))

    def ask(self, images: ImageInputs, questions: Texts = None) -> Any:
        """`answer` and `score`."""
        return self._answer('ask', request(images, questions, True, self._root))

    def caption(self, images: ImageInputs) -> Any:
        """`caption` and `score`."""
        return self._answer('caption', request(images, None, False, self._root))

    def compare(
        self, left: ImageInputs, right: ImageInputs | None = None, sentences: Texts = None
    ) -> Any:
        """`answer`, whether the sentence is true of the two images, and `score`."""
        return self._answer('compare', pair_request(left, right, sentences, self._root))

    def search(
        self,
        images: ImageInputs,
        text: str,
        top: int = 5,
        *,
        index: str | PathLike | bool = True,
        shortlist: int = SHORTLIST,
    ) -> list[results.Match]:
        """The `top` images that fit `text` best, each with its `rank` and `score`.

        Args:
            index: The file that spares later searches of a folder or manifest their decoding.
                True keeps it in the cache folder, and False keeps none.
            shortlist: With a contrastive head, score only this many nearest images; 0 for all.
        """
        self._batcher.inference_model.require(VLCMatching, 'search by text')
        with self._batcher.inference_model.computing():
            return search(self._batcher, images, text, top, index, shortlist, self._root)
