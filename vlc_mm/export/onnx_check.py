"""Compares a graph in ONNX Runtime with the model's own `predict`."""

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
from vlc_mm.export.onnx_wrapper import INPUTS, OnnxWrapper
from vlc_mm.inference.model import InferenceModel

# A share of an output's greatest magnitude, or of 1 if that is more.
_TOLERANCE = 2e-4
_FATAL_ONLY = 4


def _batches(inference_model: InferenceModel) -> Iterator[tuple[Tensor, list[str], int]]:
    """BGR images, their texts, and the padding to add beyond the longest text."""
    tokenizer, random = inference_model.model.tokenizer, np.random.default_rng(0)
    drawn = [
        tokenizer.vocabulary[tokenizer.unknown_id],
        *random.choice(tokenizer.vocabulary, 200).tolist(),
    ]
    words = [word for word in drawn if tokenizer([word], 4).ids.shape[1] == 3]
    most = inference_model.model.backbone.max_text_length - 2
    half = (most + 1) // 2
    for lengths, padding, photo_size in (
        ([1], 0, (400, 400)),
        ([most], 0, (600, 400)),
        ([half, most, 1], 0, (300, 400)),
        ([1, half], most - half, (30, 900)),
    ):
        # Blots give a map some structure, where fine noise would leave it flat.
        blots = random.integers(0, 256, (len(lengths), 6, 6, 3), np.uint8)
        photos = [np.array(Image.fromarray(each).resize(photo_size[::-1])) for each in blots]
        texts = [' '.join(random.choice(words, length)) for length in lengths]
        yield torch.stack([inference_model.resize(photo) for photo in photos]), texts, padding


@torch.no_grad()
def _expected_outputs(
    model: Any, images: Tensor, texts: list[str], inputs: tuple
) -> dict[str, Tensor]:
    """Take each output from `predict` where that reports it, and else from `forward_onnx`."""
    samples = [DataSample(metainfo={'defers_mask': True}, **{model.text_field: t}) for t in texts]
    samples = model.predict(model.data_preprocessor({'inputs': images})['images'], samples)
    predicted = [model.spec.outputs(sample) for sample in samples]
    traced = OnnxWrapper(model)(*inputs)
    expected = {
        name: torch.tensor(np.array([outputs[name] for outputs in predicted]))
        for name, value in predicted[0].items()
        if name in traced and not isinstance(value, str)
    }
    if model.spec.command == 'ground':
        boxes = torch.tensor([outputs['box'] for outputs in predicted])
        expected['box'] = boxes / torch.tensor([images.shape[3], images.shape[2]] * 2)
    return expected | {name: value for name, value in traced.items() if name not in expected}


def _criteria(head: Any, maps: Tensor, size: tuple[int, int], boxes: Tensor) -> Tensor:
    """What the head's search maximises, for each box in fractions of the image."""
    planes = head.search_grid(maps, size).double()
    cells = (boxes * torch.tensor([planes.shape[2], planes.shape[1]] * 2)).round().long().tolist()
    criteria = []
    for values, (left, top, right, bottom) in zip(planes, cells, strict=True):
        inside = values[top:bottom, left:right]
        criteria.append(inside.sum() / (head.search['tightness'] * inside.numel() + values.sum()))
    return torch.stack(criteria)


def _tied(model: Any, size: tuple[int, int], name: str, found: Tensor, due: dict) -> Tensor:
    """For each sample, whether rounding alone may have chosen another box or answer."""
    if name == 'box' and model.spec.command == 'ground':
        ours, theirs = (_criteria(model.head, due['affinity'], size, b) for b in (found, due[name]))
        return (ours - theirs).abs() < 1e-5 * theirs
    if name == 'answer' and 'logits' in due:
        return due['logits'].amax(dim=1) - due['logits'][range(len(found)), found] < _TOLERANCE
    return torch.zeros(len(found), dtype=torch.bool)


def _refusal(inference_model: InferenceModel, problem: str) -> InputError:
    return InputError(
        f'The export of {inference_model.source} fails its check, so no file is written: {problem}. If the '
        'weights are finite, upgrade torch, onnxscript and onnxruntime.'
    )


def checked_differences(content: bytes, inference_model: InferenceModel) -> dict[str, float]:
    """The greatest difference in each output of a serialised graph. Too great a one raises."""
    model, differences = inference_model.model, dict[str, float]()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = torch.get_num_threads()
    session = None
    for images, texts, padding in _batches(inference_model):
        tokens = model.tokenize(texts)
        padding = min(padding, model.backbone.max_text_length - tokens.ids.shape[1])
        ids, mask = (F.pad(part.long(), (0, padding)) for part in (tokens.ids, tokens.mask))
        inputs = (images.flip(1).permute(0, 2, 3, 1).contiguous(), ids, mask)
        due = _expected_outputs(model, images, texts, inputs)
        size = (images.shape[2], images.shape[3])
        case = f'for {len(ids)} text(s) of {ids.shape[1]} tokens'
        try:
            session = session or onnxruntime.InferenceSession(
                content, options, ['CPUExecutionProvider']
            )
            feed = {name: part.numpy() for name, part in zip(INPUTS, inputs, strict=True)}
            outputs = session.run([*due], feed)
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            reason = ' '.join(str(error).split())[:200]
            raise _refusal(inference_model, f'{case}, ONNX Runtime stops ({reason})') from error
        for name, found in zip(due, map(torch.from_numpy, outputs), strict=True):
            if found.shape != due[name].shape:
                raise _refusal(inference_model, f'{case}, `{name}` has the shape {[*found.shape]}')
            gaps = (found - due[name]).abs().reshape(len(found), -1).amax(dim=1)
            near = gaps <= _TOLERANCE * due[name].abs().max().clamp(min=1)
            if not (near | _tied(model, size, name, found, due)).all():
                raise _refusal(
                    inference_model, f"{case}, `{name}` is {gaps.max():.1e} from PyTorch's"
                )
            differences[name] = max(differences.get(name, 0.0), float(gaps.max()))
    return differences
