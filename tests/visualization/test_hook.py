import numpy as np
import pytest
import torch
from mmpretrain.registry import HOOKS
from mmpretrain.structures import DataSample
from PIL import Image

from tests.evaluation.predictions import SIZE, predicted
from vlc_mm.visualization import GroundingVisualizationHook, grounding, overlays

BOXES = [[10, 20, 70, 100], [110, 20, 170, 100], [210, 20, 270, 100]]


@pytest.mark.parametrize(('enable', 'names'), [(True, ['000000_a', '000002_a']), (False, [])])
def test_samples_are_drawn_at_the_interval(tmp_path, enable, names):
    Image.new('RGB', (30, 20)).save(image := tmp_path / 'a.jpg')
    fields = dict(img_path=str(image), ori_shape=(20, 30), text='it', pred_affinity=torch.eye(2))
    outputs = [DataSample(sample_idx=index, **fields) for index in range(3)]
    options = dict(enable=enable, interval=2, out_dir=str(tmp_path / 'out'))
    hook = HOOKS.build(dict(type=GroundingVisualizationHook.__name__, **options))
    hook.after_test_iter(None, 0, outputs=outputs)
    assert sorted(path.stem for path in tmp_path.glob('out/*.png')) == names


@pytest.fixture
def draw(tmp_path, monkeypatch):
    """Returns the two panels of a prediction on a black photo."""
    Image.new('RGB', SIZE[::-1]).save(photo := tmp_path / 'a.png')
    panels = []
    monkeypatch.setattr(grounding, 'render_sheet', lambda rows, _: panels.extend(rows[0]))

    def run(sample):
        grounding.draw_groundings([{**sample, 'img_path': str(photo)}])
        return panels[-2:]

    return run


def find_outlined(panel, colour):
    """Those of the three boxes whose lower edge has this colour."""
    scale = panel.picture.shape[1] / SIZE[1]
    edges = [panel.picture[int(b[3] * scale) - 1, int((b[0] + 30) * scale)] for b in BOXES]
    return [box for box, pixel in zip(BOXES, edges, strict=True) if tuple(pixel) == colour]


def test_the_found_boxes_are_drawn_and_an_empty_map_is_dark(draw):
    candidates = [[*BOXES[0], 0.9], [*BOXES[1], 0.5], [*BOXES[2], 0.4]]
    maps = dict(pred_affinity=[[-0.95, -0.9]], pred_masks=np.ones((1, *SIZE), bool))
    boxes, heat_map = draw(predicted(BOXES[2:], candidates, **maps))
    assert boxes.title == 'it\n1 true, 2 found (top score 0.90)'
    assert find_outlined(boxes, overlays.PREDICTED_COLOUR) == BOXES[:2]
    assert heat_map.picture.max() > 140

    boxes, heat_map = draw(predicted([], candidates, **maps, min_score=0.95))
    assert boxes.title == 'it\nnone true, none found (top score 0.90)'
    assert not boxes.picture.any() and heat_map.picture.max() < 40
    assert draw(predicted([], candidates, min_score=0.95))[1].title == 'no map was saved'


def test_a_phrase_has_one_colour_in_the_truth_and_the_prediction(draw):
    phrases = dict(phrase_spans=[[0, 4], [0, 4], [9, 12]], phrase_bboxes=BOXES)
    candidates = [[[*BOXES[2], 0.9], [*BOXES[1], 0.8]]] * 2 + [[[*BOXES[0], 0.1]]]
    truth, prediction = draw(
        dict(text='dogs and cat', ori_shape=SIZE, **phrases, pred_phrase_instances=candidates)
    )
    yellow, cyan = (255, 224, 0), (0, 229, 255)
    assert prediction.title.startswith('yellow: dogs; cyan: cat')
    assert [find_outlined(truth, colour) for colour in (yellow, cyan)] == [BOXES[:2], BOXES[2:]]
    assert [find_outlined(prediction, c) for c in (yellow, cyan)] == [BOXES[2:], BOXES[:1]]
