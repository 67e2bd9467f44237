"""What a task tells inference, export and the command line about itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mmpretrain.structures import DataSample


def predicted_fields(sample: DataSample) -> dict[str, Any]:
    """Turn a sample's `pred_NAME` fields into plain values by `NAME`.

    A tensor with one element becomes a number, and any other a list. `score` is the maximum of
    `pred_score`, which for a classifier is the probability of the predicted label.
    """
    outputs = {}
    for key, value in sorted(sample.items()):
        if key.startswith('pred_'):
            value = value.max() if key == 'pred_score' and hasattr(value, 'max') else value
            plain = value.squeeze().tolist() if hasattr(value, 'tolist') else value
            outputs[key.removeprefix('pred_')] = plain
    return outputs


@dataclass(frozen=True)
class TaskSpec:
    """Describes a task to inference, export and the command line.

    A task sets one as its class attribute `spec`.

    Attributes:
        command: The subcommand and `Predictor` method for this kind of task: 'ground', 'ask',
            'caption', 'compare' or 'search'. It determines the class of the result. The default,
            'predict', works with every task.
        num_images: The number of images in one sample, 1 or 2.
        needs_text: Whether a sample has a text.
        outputs: A function that converts a predicted sample into the fields of a result.
        onnx_task: The task's name in an exported file, if the task implements `forward_onnx`.
    """

    command: str = 'predict'
    num_images: int = 1
    needs_text: bool = True
    outputs: Callable[[DataSample], dict[str, Any]] = predicted_fields
    onnx_task: str | None = None
