"""Draw the samples that a pipeline gives a model: their images, texts and targets."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from vlc_mm.datasets.records import get_image_paths
from vlc_mm.evaluation.masks import decode_segmentation
from vlc_mm.visualization import overlays
from vlc_mm.visualization.grounding import draw_phrase_boxes
from vlc_mm.visualization.sheets import Panel, render_sheet, split_into_rows

# What the fields of the shipped tasks are called on the sheet. Other fields keep their names.
_LABELS = {
    'text': '',
    'question': '',
    'gt_caption': '',
    'gt_answer': 'answers: ',
    'gt_label': 'label: ',
    'false_text': 'false: ',
    'false_texts': 'false: ',
}
_SHOWN_OTHERWISE = ('gt_bboxes', 'crowd_bboxes', 'phrase_bboxes', 'phrase_spans', 'gt_choice')
_GAP_PIXELS = 4


def _to_rgb(image: Any) -> np.ndarray:
    """Convert a packed `(C, H, W)` BGR tensor. One that is normalised is stretched to 0..255."""
    pixels = np.asarray(image).transpose(1, 2, 0)[..., ::-1]
    if pixels.dtype != np.uint8 and (pixels.min() < 0 or pixels.max() <= 1):
        pixels = 255 * (pixels - pixels.min()) / max(float(np.ptp(pixels)), 1e-6)
    pixels = np.broadcast_to(pixels.clip(0, 255), (*pixels.shape[:2], 3))
    return overlays.resize_for_display(pixels.astype(np.uint8))


def _list_images(inputs: Any) -> list[Any]:
    """Return a sample's one or more `(C, H, W)` images."""
    return list(inputs) if isinstance(inputs, list | tuple) or inputs.ndim == 4 else [inputs]


def _join_images(images: Sequence[np.ndarray]) -> np.ndarray:
    """Put images side by side, with a thin white gap."""
    height = max(image.shape[0] for image in images)
    padding = [((0, height - image.shape[0]), (0, _GAP_PIXELS), (0, 0)) for image in images]
    padded = [np.pad(i, pad, constant_values=255) for i, pad in zip(images, padding, strict=True)]
    return np.hstack(padded)[:, :-_GAP_PIXELS]


def _draw_regions(image: np.ndarray, sample: Any) -> tuple[np.ndarray, list[str]]:
    """Draw a grounding sample's boxes and mask, and return lines that explain them."""
    if 'ori_shape' not in sample:
        return image, []
    height, width = sample.ori_shape
    scale = np.array([width, height] * 2)  # The model scales the boxes in the same way.
    lines = []
    if 'crowd_bboxes' in sample:
        crowds = np.asarray(sample.crowd_bboxes) / scale
        image = overlays.draw_boxes(image, crowds, colour=overlays.CROWD_COLOUR)
        lines.append('white: a crowd')
    if 'gt_bboxes' in sample:
        mask = sample.get('segmentation') or None
        if mask is not None:
            mask = decode_segmentation(mask, (height, width), sample.img_path)
        boxes = np.asarray(sample.gt_bboxes).reshape(-1, 4) / scale
        image = overlays.draw_boxes(image, boxes, mask, overlays.GROUND_TRUTH_COLOUR)
        if len(boxes) != 1:
            lines.insert(0, f'{len(boxes)} targets' if len(boxes) else 'no target')
    if len(spans := sample.get('phrase_spans', ())):
        boxes = np.asarray(sample.phrase_bboxes) / scale
        image, legend = draw_phrase_boxes(image, sample.text, spans, boxes)
        lines.append(legend)
    return image, lines


def _describe_fields(sample: Any, classes: Sequence[str]) -> list[str]:
    """Return a line for each text and target of a sample, with the texts first."""
    fields = {key: value for key, value in sample.items() if key not in _SHOWN_OTHERWISE}
    fields = {key: v.tolist() if hasattr(v, 'tolist') else v for key, v in fields.items()}
    if classes and 'gt_label' in fields:
        fields['gt_label'] = [classes[label] for label in np.ravel(fields['gt_label'])]
    if 'gt_choice' in sample:
        fields['right choice'] = sample.choices[sample.gt_choice]
    if 'place' in sample:  # In a matching test, this says which of a group's pairs it is.
        fields['place'] = sample.place
    lines = []
    for key in [*(key for key in _LABELS if key in fields), *sorted(fields.keys() - _LABELS)]:
        values = fields[key] if isinstance(fields[key], list | tuple) else [fields[key]]
        counts = Counter(' '.join(str(value).split()) for value in values)
        texts = [text if count == 1 else f'{text} (x{count})' for text, count in counts.items()]
        separator = '\n' if key == 'gt_caption' else ' | '
        lines.append(_LABELS.get(key, f'{key}: ') + separator.join(texts))
    return lines


def make_sample_panel(packed: Mapping[str, Any], classes: Sequence[str] = ()) -> Panel:
    """Make the panel of one sample: its images, under its file names, texts and targets.

    Args:
        packed: A pipeline's output, with `inputs` and `data_samples`.
        classes: The name of each value of `gt_label`.
    """
    sample = packed['data_samples']
    images = [_to_rgb(image) for image in _list_images(packed['inputs'])]
    images[0], regions = _draw_regions(images[0], sample)
    paths = get_image_paths({'img_path': sample.get('img_path') or []})
    names = f'[{", ".join(map(os.path.basename, paths))}]' if paths else ''
    lines = [names, *_describe_fields(sample, classes), *regions]
    return Panel(_join_images(images), '\n'.join(filter(None, lines)))


def draw_samples(
    samples: Sequence[Mapping[str, Any]], title: str, classes: Sequence[str] = ()
) -> Image.Image:
    """Draw a sheet of `make_sample_panel`s. The size of the images is added to the `title`."""
    images = [_list_images(sample['inputs']) for sample in samples]
    sizes = {tuple(image.shape[-2:]) for group in images for image in group}
    if len(sizes) == 1:
        height, width = sizes.pop()
        title = f'{title}, at {width} x {height} pixels'
    columns = 4 if max(map(len, images)) == 1 else 3
    panels = [make_sample_panel(sample, classes) for sample in samples]
    return render_sheet(split_into_rows(panels, columns), title)
