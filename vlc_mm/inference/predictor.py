"""`Predictor`, the Python interface for inference, and the loop that it shares with the CLI."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, TypeAlias, TypeVar

import torch

from vlc_mm.errors import InputError
from vlc_mm.features import has_joint_space
from vlc_mm.inference import embedding, results
from vlc_mm.inference.batching import InferenceBatcher
from vlc_mm.inference.model import InferenceModel, load_inference_model
from vlc_mm.inference.objects import BoxFilter
from vlc_mm.inference.queries import (
    ImageInputs,
    Query,
    Request,
    Texts,
    check_texts,
    to_pair_request,
    to_request,
)
from vlc_mm.inference.search import SHORTLIST, ImageSearch
from vlc_mm.inference.stems import reuse_stems
from vlc_mm.inference.truncation import truncate_texts

_Result = TypeVar('_Result', bound=results.Result)
# One result for one image and text. Otherwise a list, in which None marks an unreadable image.
OneOrMany: TypeAlias = _Result | list[_Result | None]
_NO_LIMITS = BoxFilter()


def _describe_grounder(inference_model: InferenceModel) -> dict[str, Any]:
    """Return the fields of a `Grounding` that come from the model, not from one prediction."""
    head = getattr(inference_model.model, 'head', None)
    return dict(gain=float(getattr(head, 'gain', 1)), notice=inference_model.absence_notice)


def run_queries(
    batcher: InferenceBatcher,
    command: str,
    queries: Sequence[Query],
    limits: BoxFilter = _NO_LIMITS,
) -> Iterator[tuple[int, results.Result]]:
    """Yield the index and result of each query with readable images, as its batch finishes.

    Raises:
        InputError: If the model cannot serve the subcommand `command`, or `limits` are set for
            a task other than grounding.
    """
    inference_model = batcher.inference_model
    inference_model.require(command)
    model, spec = inference_model.model, inference_model.spec
    if limits.is_set:
        inference_model.require('ground')
    truncated: dict[Any, str] = truncate_texts(model, queries) if spec.needs_text else {}
    inputs = [replace(query, text=truncated.get(query.text, query.text)) for query in queries]
    with reuse_stems(model, inputs):
        for batch in batcher.batches(inputs, command.capitalize()):
            with torch.no_grad(), inference_model.autocast():
                samples = model.test_step(inference_model.collate(batch, limits.is_set))
            for item, sample in zip(batch, samples, strict=True):
                inference_model.require_finite(torch.as_tensor(sample.get('pred_score', 0)))
                query = queries[item.index]
                cut_to, outputs = truncated.get(query.text), spec.outputs(sample)
                if spec.command == 'ground':
                    outputs = limits.apply(model, outputs) | _describe_grounder(inference_model)
                yield item.index, results.make_result(spec.command, query, cut_to, outputs)


class Predictor:
    """Predicts with a checkpoint's own task, vocabulary and image size.

    An image is a path, a PIL image or a uint8 RGB array `(H, W, 3)`. One image with one text gives
    one result. A list, a folder or a manifest gives a list of results. Given two lists, image i is
    paired with text i; otherwise, every image is paired with every text. A manifest may supply
    the texts.

    An unreadable image is named in a warning. It is left out of the results for a folder or a
    manifest, and gives None in those for a list.

    Args:
        checkpoint: As for `load_model`.
        device: Default: a GPU if there is one.
        batch_size: Default: 8 on a CPU and 32 on a GPU.
        image_size: A side or (height, width), in place of the size that it was tested at.
        image_root: The folder of a manifest's images, if they are not beside it.
        precision: 'float32', or for speed 'bfloat16', 'float16' or, on a CPU, 'int8'.
        progress: Show a progress bar during a long job.
        **options: Arguments of the model, as for `load_model`.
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
        inference_model = load_inference_model(checkpoint, device, image_size, **options)
        inference_model = inference_model.to_precision(precision)
        self._batcher = InferenceBatcher(inference_model, batch_size, progress)
        self._root = None if image_root is None else str(image_root)
        self.model = inference_model.model

    def _run(self, command: str, inputs: Request, limits: BoxFilter = _NO_LIMITS) -> Any:
        notice = self._batcher.inference_model.absence_notice
        if notice and limits.min_score is not None:
            notice.warn()
        by_index = dict(run_queries(self._batcher, command, inputs.queries, limits))
        if inputs.single:
            return by_index[0]
        if inputs.keeps_positions:
            return [by_index.get(index) for index in range(len(inputs.queries))]
        return list(by_index.values())

    def predict(
        self,
        images: ImageInputs,
        texts: Texts = None,
        *,
        right: ImageInputs | None = None,
        min_score: float | None = None,
        max_boxes: int | None = None,
    ) -> OneOrMany[results.Result]:
        """Run the checkpoint's task, whichever it is.

        Args:
            images: The images, or the left ones for a task that takes two.
            texts: The texts, for a task that reads one.
            right: The right images, for a task that takes two.
            min_score: As for `ground`, and only for a grounding model.
            max_boxes: Likewise.

        Returns:
            What the task's own method below returns. Any other task gives a `Prediction`.
        """
        spec, source = self._batcher.inference_model.spec, self._batcher.inference_model.source
        limits = BoxFilter(min_score, max_boxes)
        if texts is not None and not spec.needs_text:
            raise InputError(f'The task of {source} reads no text. Give only images.')
        if spec.num_images == 2:
            pairs = to_pair_request(images, right, texts, self._root, spec.needs_text)
            return self._run('predict', pairs, limits)
        if right is not None:
            raise InputError(f'The task of {source} takes one image at a time. Leave out `right`.')
        return self._run('predict', to_request(images, texts, spec.needs_text, self._root), limits)

    def ground(
        self,
        images: ImageInputs,
        phrases: Texts = None,
        *,
        min_score: float | None = None,
        max_boxes: int | None = None,
    ) -> OneOrMany[results.Grounding]:
        """Find the boxes and the masks of what each phrase refers to.

        Args:
            images: The images.
            phrases: What to find.
            min_score: Keep the objects that score at least this, from 0 to 1. The default is the
                checkpoint's threshold. A model that has none gives its one best box.
            max_boxes: Keep at most this many objects for each phrase, the best first.
        """
        limits = BoxFilter(min_score, max_boxes)
        return self._run('ground', to_request(images, phrases, True, self._root), limits)

    def ask(self, images: ImageInputs, questions: Texts = None) -> OneOrMany[results.Answer]:
        """Answer questions about images."""
        return self._run('ask', to_request(images, questions, True, self._root))

    def caption(self, images: ImageInputs) -> OneOrMany[results.Caption]:
        """Write a caption for each image."""
        return self._run('caption', to_request(images, None, False, self._root))

    def compare(
        self, left: ImageInputs, right: ImageInputs | None = None, sentences: Texts = None
    ) -> OneOrMany[results.NLVRResult]:
        """Say whether each sentence is true of a pair of images.

        Two folders are paired by file name. A manifest of pairs is given as `left` alone.
        """
        return self._run('compare', to_pair_request(left, right, sentences, self._root))

    def search(
        self,
        images: ImageInputs,
        text: str,
        top: int = 5,
        *,
        index: str | PathLike | bool = True,
        shortlist: int = SHORTLIST,
    ) -> list[results.Match]:
        """Find the images that match a text best.

        Args:
            images: A folder, a manifest or a list of images.
            text: What to look for.
            top: How many matches to return, best first.
            index: A file that saves later searches of a folder or manifest from decoding it again.
                True keeps it in the cache folder, and False keeps none.
            shortlist: With a contrastive head, score only this many nearest images; 0 for all.
        """
        self._batcher.inference_model.require('search')
        with torch.no_grad(), self._batcher.inference_model.autocast():
            return ImageSearch(self._batcher, images, text, self._root).run(top, index, shortlist)

    def embed(
        self, images: ImageInputs | None = None, texts: Texts = None, *, patches: bool = False
    ) -> embedding.Features:
        """Compute a vector for each image alone, and for each text alone. Any task can.

        Args:
            images: An image, a folder, a manifest, or a list of those.
            texts: A text or a list of texts. They are not paired with the images.
            patches: Also return the features of every patch.
        """
        batcher, fields = self._batcher, {}
        request = to_request([] if images is None else images, None, False, self._root)
        text_list = [] if texts is None else check_texts(texts, required=True)
        if not request.queries and patches:
            raise InputError('Patch features need images. Give some.')
        if not request.queries and not text_list:
            raise InputError('There is nothing to embed. Give images or texts.')
        with torch.no_grad(), batcher.inference_model.autocast():
            if text_list:
                fields.update(embedding.embed_texts(batcher, text_list))
            if request.queries:
                fields.update(embedding.embed_images(batcher, request, patches))
        return embedding.Features(joint_space=has_joint_space(self.model), **fields)
