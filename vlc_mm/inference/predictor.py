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
    """Runs a trained model on images. The checkpoint supplies the task, tokenizer and image size.

    ```python
    model = vlc_mm.Predictor('grounding.pth')
    print(model.ground('photo.jpg', 'the dog').box)
    ```

    An image is a path, a PIL image or a uint8 RGB array `(H, W, 3)`. Convert OpenCV's BGR arrays
    with `array[..., ::-1]`. One image with one text gives one result. A list, a folder or a
    manifest gives a list of results. Folders are searched recursively. Given two lists, image i is
    paired with text i. Otherwise, every image is paired with every text.

    A manifest is a JSON Lines, JSON, CSV or TSV file with an `image`, a `text` and an optional `id`
    in each row. It can also be a `.txt` file of paths. The `text` field may instead be named
    `question`, `phrase`, `expression`, `sentence`, `caption` or `query`. A text that you pass
    replaces the manifest's texts. For image pairs, each row has either `left` and `right` fields,
    or an `images` list of two paths.

    An unreadable image causes a warning. It is left out of the results for a folder or a manifest,
    and gives None in the results for a list. A text that is too long is truncated with a warning.
    Other invalid input raises `vlc_mm.InputError`.

    Args:
        checkpoint: A checkpoint file, a work directory, or anything else that `load_model` accepts.
        device: The device to run on. The default is a GPU if one is available.
        batch_size: The default is 8 on a CPU and 32 on a GPU.
        image_size: The input size, as the side length of a square or as (height, width). The
            default is the size in the test pipeline of the checkpoint.
        image_root: The folder that a manifest's paths are relative to. The default is the
            manifest's folder.
        precision: 'float32', 'bfloat16', 'float16' or, on a CPU, 'int8'. Lower precision changes
            the results slightly. It is faster on hardware that supports it, and much slower on a
            CPU that emulates it.
        progress: Show a progress bar during a long job.
        **options: Overrides of the model's arguments, as for `load_model`. For example, the
            authors' VQA checkpoints need `answers='ans2label.json'`.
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
        """Run the checkpoint's task, whichever task that is.

        Args:
            images: An image, a list of images, a folder or a manifest. For a task that takes two
                images, these are the left images.
            texts: A text or a list of texts, if the task needs text.
            right: The right images, for a task that takes two images.
            min_score: For a grounding model only. See `ground`.
            max_boxes: For a grounding model only. See `ground`.

        Returns:
            The same results as `ground`, `ask`, `caption` or `compare`, depending on the task. Any
                other task gives a `Prediction`. For an image-text matching model, the `Prediction`
                contains the pair's `score`. For a classifier, it contains the `label`, with the
                label's probability as `score`.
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
        """Find the boxes and masks of the objects that each phrase refers to.

        With SigLIP or late fusion, each image and each phrase is encoded only once, so additional
        phrases for an image are cheap. If the model sets `zoom` (a second pass on a crop around the
        first box), the image is encoded again for each phrase.

        Args:
            images: An image, a list of images, a folder or a manifest.
            phrases: A phrase or a list of phrases. With None, they come from the manifest.
            min_score: Keep the objects that score at least this threshold, from 0 to 1. The default
                is the checkpoint's threshold. If there is no threshold, the single best box is
                returned.
            max_boxes: Keep at most this many objects for each phrase, best first. The upper limit
                is 100. If you set `max_boxes` and there is no threshold, the result contains the
                best object and any others that score at least 0.5.

        Returns:
            A `Grounding`, or a list of them.
        """
        limits = BoxFilter(min_score, max_boxes)
        return self._run('ground', to_request(images, phrases, True, self._root), limits)

    def ask(self, images: ImageInputs, questions: Texts = None) -> OneOrMany[results.Answer]:
        """Answer questions about images, with a VQA or answer generation checkpoint.

        Args:
            images: An image, a list of images, a folder or a manifest.
            questions: A question or a list of questions. With None, they come from the manifest.

        Returns:
            An `Answer`, or a list of them.
        """
        return self._run('ask', to_request(images, questions, True, self._root))

    def caption(self, images: ImageInputs) -> OneOrMany[results.Caption]:
        """Generate a caption for each image.

        The captioner must have completed its cross-entropy training stage, 'mle'.

        Args:
            images: An image, a list of images, a folder or a manifest.

        Returns:
            A `Caption`, or a list of them.
        """
        return self._run('caption', to_request(images, None, False, self._root))

    def compare(
        self, left: ImageInputs, right: ImageInputs | None = None, sentences: Texts = None
    ) -> OneOrMany[results.NLVRResult]:
        """Decide whether each sentence is true of a pair of images, with an NLVR2 checkpoint.

        Args:
            left: An image, a list of images or a folder. It can also be a manifest of pairs.
            right: An image, a list of images or a folder. Two folders are paired by file name. Use
                None if `left` is a manifest.
            sentences: A sentence or a list of sentences. With None, they come from the manifest.

        Returns:
            An `NLVRResult`, or a list of them.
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
        """Find the images that best match a text, with a retrieval or pretraining checkpoint.

        VLC encodes an image together with a text, so a search runs the model on every candidate. An
        index caches the results that do not depend on the text. What it stores varies by model:

        - With a contrastive head, it stores an embedding of about 1 kB for each image. Only the
          `shortlist` nearest images are scored.
        - With late fusion, it stores the image stem's output, in addition to any embedding. That is
          885 kB per image for VLC-Base at 384 pixels.
        - Otherwise, it stores the resized image, which is 442 kB at 384 pixels.

        Each search adds the images that are new or whose size or modification time changed, and
        removes the images that were deleted. An interrupted search keeps its progress. One index
        file can be shared by several checkpoints and folders, and still works if a folder is moved.
        Entries for old checkpoints are never removed, so delete the file to free space. The index
        is an SQLite database, and needs a file system that supports locks.

        Args:
            images: A folder, a manifest or a list of images. A list is not indexed.
            text: The text to search for.
            top: The number of matches to return.
            index: The path of the index file. True uses `search/` under `$VLC_MM_CACHE`, which
                defaults to `~/.cache/vlc_mm`. False disables the index.
            shortlist: With a contrastive head and an index, score only this many nearest images.
                Use 0 to score all images.

        Returns:
            The matches, best first.
        """
        self._batcher.inference_model.require('search')
        with torch.no_grad(), self._batcher.inference_model.autocast():
            return ImageSearch(self._batcher, images, text, self._root).run(top, index, shortlist)

    def embed(
        self, images: ImageInputs | None = None, texts: Texts = None, *, patches: bool = False
    ) -> embedding.Features:
        """Compute an embedding for each image and each text. This works with any task.

        Images and texts are encoded separately. The kind of embedding depends on the model:

        | Model | Embedding | `joint_space` |
        |---|---|---|
        | Retrieval with a contrastive head | The head's unit vector | True |
        | A captioner | Its retriever's unit vector | True |
        | Any other SigLIP-based model | SigLIP's unit vector, without the fusion blocks | True |
        | Any other model | The mean of the last hidden states | False |

        The result's `joint_space` says whether image and text embeddings can be compared directly.
        If it is false, use `search` or `predict` to match images with texts.
        MMPretrain's `FeatureExtractor` gives the same image embeddings.

        Args:
            images: An image, a folder, a manifest, or a list of those.
            texts: A text or a list of texts. They are not paired with the images.
            patches: Also return an embedding for every patch. These are kept in memory, and take
                1.8 MB per image for VLC-Base at 384 pixels. SigLIP's patch embeddings are in the
                same space as its text embeddings.

        Returns:
            The embeddings as NumPy arrays.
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
