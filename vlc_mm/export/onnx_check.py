"""Runs an exported graph in ONNX Runtime, and compares it with the model's own `predict`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnxruntime
import torch
from mmpretrain.structures import DataSample
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from vlc_mm.errors import InputError
from vlc_mm.export.onnx_graph import INPUTS, OnnxWrapper
from vlc_mm.inference.model import InferenceModel

_TOLERANCE = 2e-4  # A fraction of an output's greatest magnitude, or of 1 if that is more.


def _iter_test_batches(inference_model: InferenceModel) -> Iterator[tuple[Tensor, list[str], int]]:
    """Yield random batches that vary in size, text length, padding and aspect ratio.

    Each has uint8 BGR images `(B, 3, H, W)`, B texts, and how many tokens of padding to add after
    the longest text.
    """
    tokenizer, rng = inference_model.model.tokenizer, np.random.default_rng(0)
    tokens = [tokenizer.vocabulary[tokenizer.unknown_id], *rng.choice(tokenizer.vocabulary, 200)]
    # Each word must stay one token, between [CLS] and [SEP].
    words = [word for word in map(str, tokens) if tokenizer([word], 4).ids.shape[1] == 3]
    max_words = inference_model.model.backbone.max_text_length - 2
    half = (max_words + 1) // 2
    for lengths, padding, (height, width) in (
        ([1], 0, (400, 400)),
        ([max_words], 0, (600, 400)),
        ([half, max_words, 1], 0, (300, 400)),
        ([1, half], max_words - half, (30, 900)),
    ):
        # Coarse noise gives a heat map some structure, where fine noise would leave it flat.
        noise = rng.integers(0, 256, (len(lengths), 6, 6, 3), np.uint8)
        images = [np.array(Image.fromarray(pixels).resize((width, height))) for pixels in noise]
        texts = [' '.join(rng.choice(words, length)) for length in lengths]
        yield torch.stack([inference_model.resize(image) for image in images]), texts, padding


@torch.no_grad()
def _compute_expected(model: Any, images: Tensor, texts: list[str], inputs: tuple) -> dict:
    """Compute each output in PyTorch: by `predict` if that reports it, else by `forward_onnx`."""
    samples = [DataSample(metainfo={'defers_mask': True}, **{model.text_field: t}) for t in texts]
    samples = model.predict(model.data_preprocessor({'inputs': images})['images'], samples)
    predictions = [model.spec.outputs(sample) for sample in samples]
    traced = OnnxWrapper(model)(*inputs)
    expected = {}
    for name, value in predictions[0].items():
        if name in traced and not isinstance(value, str):
            expected[name] = torch.tensor(np.array([outputs[name] for outputs in predictions]))
    if model.spec.command == 'ground':
        boxes = torch.tensor([outputs['box'] for outputs in predictions])
        expected['box'] = boxes / torch.tensor([images.shape[3], images.shape[2]] * 2)
    return expected | {name: value for name, value in traced.items() if name not in expected}


def _score_boxes(head: Any, maps: Tensor, size: tuple[int, ...], boxes: Tensor) -> Tensor:
    """Compute what the head's search maximises, for xyxy boxes `(B, 4)` in image fractions."""
    grids = head.search_grid(maps, size).double()
    cells = (boxes * torch.tensor([grids.shape[2], grids.shape[1]] * 2)).round().long().tolist()
    scores = []
    for grid, (left, top, right, bottom) in zip(grids, cells, strict=True):
        inside = grid[top:bottom, left:right]
        scores.append(inside.sum() / (head.search['tightness'] * inside.numel() + grid.sum()))
    return torch.stack(scores)


def _is_tie(model: Any, size: tuple[int, ...], name: str, actual: Tensor, expected: dict) -> Tensor:
    """Return for each sample whether the graph's box or answer is as good as PyTorch's.

    Then rounding alone may have made the two choose differently.
    """
    if name == 'box' and model.spec.command == 'ground':
        scores = _score_boxes(model.head, expected['affinity'], size, actual)
        best = _score_boxes(model.head, expected['affinity'], size, expected['box'])
        return (scores - best).abs() < 1e-5 * best
    if name == 'answer' and 'logits' in expected:
        logits = expected['logits']
        return logits.amax(dim=1) - logits[range(len(actual)), actual] < _TOLERANCE
    return torch.zeros(len(actual), dtype=torch.bool)


def check_graph(content: bytes, inference_model: InferenceModel) -> dict[str, float]:
    """Check a serialised ONNX model against the PyTorch model that it was traced from.

    Returns:
        The greatest absolute difference in each output, by name.

    Raises:
        InputError: If ONNX Runtime fails, or an output differs by more than rounding explains.
    """

    def make_error(problem: str) -> InputError:
        return InputError(
            f'The export of {inference_model.source} fails its check, so no file is written: for '
            f'{len(ids)} text(s) of {ids.shape[1]} tokens, {problem}. If the weights are finite, '
            'upgrade torch, onnxscript and onnxruntime.'
        )

    model = inference_model.model
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Fatal errors only.
    options.intra_op_num_threads = torch.get_num_threads()
    session = None
    max_differences: dict[str, float] = {}
    for images, texts, padding in _iter_test_batches(inference_model):
        tokens = model.tokenize(texts)
        padding = min(padding, model.backbone.max_text_length - tokens.ids.shape[1])
        ids, mask = (F.pad(part.long(), (0, padding)) for part in (tokens.ids, tokens.mask))
        inputs = (images.flip(1).permute(0, 2, 3, 1).contiguous(), ids, mask)
        expected = _compute_expected(model, images, texts, inputs)
        feed = {name: tensor.numpy() for name, tensor in zip(INPUTS, inputs, strict=True)}
        try:
            if session is None:
                session = onnxruntime.InferenceSession(content, options, ['CPUExecutionProvider'])
            outputs = session.run(list(expected), feed)
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            reason = ' '.join(str(error).split())[:200]
            raise make_error(f'ONNX Runtime stops ({reason})') from error
        for name, actual in zip(expected, map(torch.from_numpy, outputs), strict=True):
            if actual.shape != expected[name].shape:
                raise make_error(f'`{name}` has the wrong shape, {list(actual.shape)}')
            differences = (actual - expected[name]).abs().reshape(len(actual), -1).amax(dim=1)
            is_close = differences <= _TOLERANCE * expected[name].abs().max().clamp(min=1)
            if not (is_close | _is_tie(model, images.shape[2:], name, actual, expected)).all():
                raise make_error(f"`{name}` is {differences.max():.1e} away from PyTorch's")
            max_differences[name] = max(max_differences.get(name, 0.0), float(differences.max()))
    return max_differences
