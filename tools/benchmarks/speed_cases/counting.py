"""Count a training step's FLOPs and memory at any size, on tensors that have shapes but no data."""

import weakref
from typing import Any

import torch
from mmengine.config import Config
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten
from torch.utils.flop_counter import FlopCounterMode

from speed_cases.inputs import CAPTION_LENGTHS, EXPRESSION_LENGTHS, make_texts
from vlc_mm.compat.old_torch import force_math_attention

_LONGEST_TEXT = {max(CAPTION_LENGTHS): 1}


class _LiveBytes(TorchDispatchMode):
    """Follows the fake tensors that operations allocate, and keeps their `peak` total size."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        inputs = _list_storages([args, kwargs])
        for key, storage in _list_storages(result).items():
            if key not in inputs:  # Otherwise it is a view, or was changed in place.
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def _list_storages(values: Any) -> dict[int, torch.UntypedStorage]:
    leaves, _ = tree_flatten(values)
    storages = (v.untyped_storage() for v in leaves if isinstance(v, FakeTensor))
    return {id(storage): storage for storage in storages}


def make_samples(config: Config, count: int, longest: bool = False) -> list[DataSample]:
    """Make samples with the labels of every task, and texts of typical or greatest length."""
    lengths = EXPRESSION_LENGTHS if config.model.type == 'VLCGrounding' else CAPTION_LENGTHS
    samples = []
    for row in range(count):
        text, *others = make_texts(_LONGEST_TEXT if longest else lengths, 16, row)
        sample = DataSample(metainfo=dict(seed=row, img_path=f'{row}.jpg', ori_shape=(480, 640)))
        sample.set_data(dict(text=text, false_text=others[0], false_texts=others, question=text))
        sample.set_data(dict(gt_answer=[f'w{n} w0' for n in range(10)], gt_bboxes=[[0, 0, 99, 99]]))
        samples.append(sample.set_gt_label(0))
    return samples


class StepCounter:
    """A config's model with fake weights, which counts the costs of training on a micro-batch.

    Attributes:
        weight_bytes: The size of the weights, in float32.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        with torch.device('meta'):
            self._model = MODELS.build(config.model)
        with self._fake:
            self._model.to_empty(device='cpu')
            for weight in self._model.parameters():
                weight.grad = torch.empty_like(weight)  # As in every accumulation step but one.
        self.weight_bytes = sum(weight.nbytes for weight in self._model.parameters())

    def _make_batch(self, size: int, longest: bool) -> dict[str, Any]:
        side = self._config.image_size
        with self._fake:
            images: Tensor | list = torch.empty(size, 3, side, side, dtype=torch.uint8)
        if self._config.model.type == 'VLCNLVR':
            images = [images, images]
        return dict(inputs=images, data_samples=make_samples(self._config, size, longest))

    def _compute_loss(self, batch: dict[str, Any]) -> Tensor:
        model = self._model
        losses = model._run_forward(model.data_preprocessor(batch, True), mode='loss')
        return model.parse_losses(losses)[0]

    def count_flops(self, size: int) -> float:
        """Return the FLOPs for one sample of `size`, as three times those of the forward pass."""
        batch = self._make_batch(size, longest=False)
        with torch.no_grad(), force_math_attention(), FlopCounterMode(display=False) as counter:
            self._compute_loss(batch)
        return 3 * counter.get_total_flops() / size

    def count_peak_bytes(self, size: int, half: bool = True) -> int:
        """Return the most that the two passes allocate at once, for `size` of the longest texts."""
        batch = self._make_batch(size, longest=True)
        with _LiveBytes() as counter:
            # float16 has bfloat16's size, and on a CPU it takes fused attention, as a GPU does.
            with torch.autocast('cpu', torch.float16, half):
                loss = self._compute_loss(batch)
            loss.backward()
        return counter.peak
