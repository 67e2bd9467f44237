"""Draw grounding predictions: the phrase, the boxes and the mask, beside the heat map."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np

from vlc_mm.datasets.images import read_photo
from vlc_mm.evaluation.instances import to_array
from vlc_mm.evaluation.masks import decode_segmentation
from vlc_mm.evaluation.phrases import read_phrases
from vlc_mm.visualization import overlays
from vlc_mm.visualization.sheets import Panel, render_sheet, split_into_rows

_PHRASE_COLOURS = {
    'yellow': (255, 224, 0),
    'cyan': (0, 229, 255),
    'orange': (255, 128, 0),
    'pink': (255, 128, 200),
    'blue': (60, 90, 255),
    'red': (235, 30, 30),
}


def make_heat_map_panel(
    image: np.ndarray,
    affinity: np.ndarray,
    label: str = 'affinity',
    limits: tuple[float, float] | None = None,
) -> Panel:
    """Make a panel of a heat map over an RGB image, titled with `label` and the map's range.

    The colours span that range, or else `limits`, with which an empty map looks empty.
    """
    title = f'{label}, {affinity.min():.2f} to {affinity.max():.2f}'
    return Panel(overlays.draw_heat_map(image, affinity, limits=limits), title)


def draw_phrase_boxes(
    image: np.ndarray, text: str, spans: Sequence[Sequence[int]], boxes: np.ndarray
) -> Panel:
    """Outline boxes in a colour for each phrase, under a title that names the colours.

    Args:
        image: An RGB image.
        text: The text that holds the phrases.
        spans: The start and end of each box's phrase. A span repeats for each of its boxes.
        boxes: `(K, 4)`, xyxy as fractions of the image.
    """
    pairs, legend = [tuple(span) for span in spans], []
    for span, name in zip(dict.fromkeys(pairs), cycle(_PHRASE_COLOURS)):
        own_boxes = boxes[[pair == span for pair in pairs]]
        image = overlays.draw_boxes(image, own_boxes, colour=_PHRASE_COLOURS[name], width=3)
        legend.append(f'{name}: {text[slice(*span)]}')
    return Panel(image, '; '.join(legend))


def _to_fractions(boxes: Any, sample: Mapping[str, Any]) -> np.ndarray:
    height, width = sample['ori_shape']
    return to_array(boxes, 4) / [width, height, width, height]


def _make_phrase_panels(image: np.ndarray, sample: Mapping[str, Any]) -> list[Panel]:
    """Draw the true boxes of a text's phrases, and beside them each phrase's best box."""
    text, phrases = sample['text'], read_phrases(sample)
    gt_boxes = _to_fractions(sample['phrase_bboxes'], sample)
    truth = draw_phrase_boxes(image, text, sample['phrase_spans'], gt_boxes)
    boxes = _to_fractions([phrase.boxes[0] for phrase in phrases], sample)
    predicted = draw_phrase_boxes(image, text, [phrase.span for phrase in phrases], boxes)
    return [
        truth._replace(title=f'{text}\nTrue boxes'),
        predicted._replace(title=f'{predicted.title}\nPredicted boxes'),
    ]


def _make_panels(sample: Mapping[str, Any]) -> list[Panel]:
    size = tuple(sample['ori_shape'])
    image = overlays.resize_for_display(read_photo(sample['img_path'], size).pixels[..., ::-1])
    if 'gt_bboxes' not in sample and 'pred_phrase_instances' in sample:
        return _make_phrase_panels(image, sample)

    title, limits = sample['text'], None
    gt_boxes = _to_fractions(sample.get('gt_bboxes', ()), sample)
    boxes, scores = _to_fractions(sample.get('pred_bboxes', ()), sample), np.empty(0)
    mask = next(iter(sample.get('pred_masks', ())), None)
    if 'pred_instance_bboxes' in sample:
        scores = to_array(sample['pred_instance_scores'])
        found = scores >= np.float32(sample['min_score'])
        counts = [f'{len(gt_boxes) or "none"} true'] * ('gt_bboxes' in sample)
        counts.append(f'{found.sum() or "none"} found (top score {scores.max(initial=0):.2f})')
        title += f'\n{", ".join(counts)}'
        limits = None if found.any() else overlays.COSINE_RANGE
        boxes, scores = _to_fractions(sample['pred_instance_bboxes'], sample)[found], scores[found]
    if isinstance(mask, dict):
        mask = decode_segmentation(mask, size, sample['img_path'])

    crowds = _to_fractions(sample.get('crowd_bboxes', ()), sample)
    drawn = overlays.draw_boxes(image, crowds, colour=overlays.CROWD_COLOUR)
    drawn = overlays.draw_boxes(drawn, gt_boxes, colour=overlays.GROUND_TRUTH_COLOUR, width=7)
    drawn = overlays.draw_boxes(drawn, boxes, mask if len(boxes) else None, scores=scores.tolist())
    if 'pred_affinity' not in sample:
        return [Panel(drawn, title), Panel(np.full_like(image, 255), 'no map was saved')]
    affinity = np.array(sample['pred_affinity'])
    return [Panel(drawn, title), make_heat_map_panel(image, affinity, limits=limits)]


def draw_groundings(samples: Sequence[Mapping[str, Any]], columns: int = 3) -> np.ndarray:
    """Draw grounding predictions in a grid.

    Args:
        samples: Dicts such as those that `vlc-mm test --out` saves. Each needs `img_path`,
            `ori_shape` and `text`, and may have `pred_affinity`, `pred_masks`, and `pred_bboxes`
            and `gt_bboxes` as xyxy in the original image's pixels. Those `pred_instance_bboxes`
            that reach `min_score` are drawn in place of `pred_bboxes`.
        columns: The number of samples in a row.

    Returns:
        An `(H, W, 3)` uint8 RGB image.
    """
    panels = [panel for sample in samples for panel in _make_panels(sample)]
    legend = ''
    if any('gt_bboxes' in sample or 'pred_phrase_instances' not in sample for sample in samples):
        legend = 'Magenta: the predicted box and mask. Green: the true box.'
    if any('crowd_bboxes' in sample for sample in samples):
        legend += ' White: a crowd.'
    return np.array(render_sheet(split_into_rows(panels, 2 * columns), legend))
