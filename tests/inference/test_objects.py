"""Results with none, one or many boxes, in Python and on the command line."""

import json
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask

from tests.shelf import write_with_threshold
from vlc_mm import InputError, Predictor
from vlc_mm.inference.results import Grounding
from vlc_mm.ops import decode_instances
from vlc_mm.ops.instances import decode_instance_masks
from vlc_mm.visualization.overlays import PREDICTED_COLOUR

PHOTO, PHRASE = 'photos/1.jpg', 'the red circle'
ASKED = f'{PHOTO} "{PHRASE}"'
NEVER = 'not trained to detect absent objects'

pytestmark = pytest.mark.usefixtures('desk')


@pytest.fixture
def candidates(desk, scenes):
    """Every object that many.pth sees. Its threshold lies between the second and the third."""
    write_with_threshold('many.pth', scenes, 0.0)
    result = Predictor('many.pth').ground(PHOTO, PHRASE)
    assert len(result.boxes) > 2
    write_with_threshold('many.pth', scenes, sum(result.scores[1:3]) / 2)
    return result


def test_the_stored_threshold_and_the_overrides_choose_among_the_decoded_objects(candidates):
    model = Predictor('many.pth')
    maps = torch.tensor(candidates.affinity)[None] * model.model.head.gain
    [(boxes, scores)] = decode_instances(maps, (48, 48), 0, **model.model.head.instance_search)
    np.testing.assert_allclose(candidates.boxes, boxes * torch.tensor([96, 56] * 2) / 48, atol=1e-4)
    np.testing.assert_allclose(candidates.scores, scores)
    for limits, count in (
        ({}, 2),
        (dict(max_boxes=1), 1),
        (dict(max_boxes=50), 2),
        (dict(min_score=candidates.scores[2]), 3),
        (dict(min_score=0, max_boxes=np.int64(2)), 2),
        (dict(min_score=1), 0),
    ):
        with warnings.catch_warnings():
            warnings.simplefilter('error', UserWarning)
            result = model.ground(PHOTO, PHRASE, **limits)
            assert result.found is (count > 0)
        assert (result.boxes, result.scores) == (
            candidates.boxes[:count],
            candidates.scores[:count],
        )
        assert (result.box, result.score) == (candidates.box, candidates.score)
        assert result.masks.shape == (count, 56, 96) and result.masks.dtype == bool
        assert model.predict(PHOTO, PHRASE, **limits) == result
    expected = decode_instance_masks(maps[0], torch.tensor(candidates.boxes), (56, 96))
    assert np.array_equal(candidates.masks, expected)


def test_a_model_with_no_threshold_gives_its_one_box_as_before():
    model = Predictor('grounding.pth')
    result = model.ground(PHOTO, PHRASE)
    assert result.boxes == [result.box] and np.array_equal(result.masks, [result.mask])
    scale = model.model.head.log_scale.exp().item()
    assert result.scores == pytest.approx([1 / (1 + np.exp(-scale * result.score))])
    assert list(result.to_dict()) == ['image', 'text', 'box', 'score']
    names = ('image', 'text', 'score', 'box', 'affinity', 'recipe')
    built = Grounding(**{name: getattr(result, name) for name in names})
    assert {built} == {result} and str(built) == str(result) and built.found
    assert 'box [1, 2, 3, 4]' in str(replace(result, box=(1, 2, 3, 4)))


def test_max_boxes_alone_leaves_such_a_model_a_box(monkeypatch):
    model = Predictor('grounding.pth')
    monkeypatch.setattr(model.model, 'affinity', lambda *_: -torch.rand(1, 1, 6, 6))
    assert len(model.ground(PHOTO, PHRASE, max_boxes=3).boxes) == 1
    with pytest.warns(UserWarning, match=NEVER):
        assert model.ground(PHOTO, PHRASE, max_boxes=3, min_score=0.5).boxes == []


@pytest.mark.parametrize('reliance', ['found', 'min_score'])
def test_python_warns_once_and_only_those_who_rely_on_absence(reliance):
    model = Predictor('grounding.pth')
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter('always')
        results = model.ground('photos', PHRASE, max_boxes=2)
        assert all(str(result) and result.to_dict() for result in results)
        assert not [warning for warning in caught if NEVER in str(warning.message)]
        for result in results:
            assert result.found if reliance == 'found' else model.ground(PHOTO, 'red', min_score=0)
    assert sum(NEVER in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize(
    ('checkpoint', 'limits', 'message'),
    [
        ('grounding.pth', dict(min_score=50), 'between 0 and 1'),
        ('grounding.pth', dict(min_score=float('nan')), 'between 0 and 1'),
        ('grounding.pth', dict(min_score='0.5'), 'Give a number'),
        ('grounding.pth', dict(max_boxes=0), '1 or more'),
        ('grounding.pth', dict(max_boxes=1.5), 'whole number'),
        ('vqa.pth', dict(max_boxes=1), 'cannot ground'),
    ],
)
def test_faulty_limits(checkpoint, limits, message):
    with pytest.raises(InputError, match=message):
        Predictor(checkpoint).predict(PHOTO, PHRASE, **limits)


def test_the_line_and_the_json_show_several_boxes_or_none(candidates, command):
    [line], said = command(f'ground many.pth {ASKED}')
    boxes = [str([round(edge) for edge in box]) for box in candidates.boxes]
    shown = [f'box {boxes[index]}  score {candidates.scores[index]:.3f}' for index in range(2)]
    assert (line, said) == (f"{PHOTO}  '{PHRASE}'  {shown[0]};  {shown[1]}", [])
    assert command(f'predict many.pth {ASKED} --max-boxes 1')[0][0].endswith(shown[0])
    assert command(f'ground many.pth {ASKED} --min-score 1')[0][0].endswith("'  not found")

    row = json.loads(*command(f'ground many.pth {ASKED} --json --masks --min-score 0')[0])
    assert (row['found'], row['scores']) == (True, candidates.scores)
    assert row['boxes'] == [list(box) for box in candidates.boxes]
    assert np.array_equal([coco_mask.decode(mask) for mask in row['masks']], candidates.masks)
    empty = json.loads(*command(f'ground many.pth {ASKED} --json --masks --min-score 1')[0])
    assert empty == row | dict(found=False, boxes=[], scores=[], masks=[])


@pytest.mark.slow
def test_pictures_outline_each_box_and_no_other(candidates):
    model = Predictor('many.pth')
    for limits, title in (({}, '2 found'), (dict(min_score=1), 'not found')):
        result = model.ground(PHOTO, PHRASE, **limits)
        panel, _ = result.panels()
        is_line = (panel.picture == PREDICTED_COLOUR).all(axis=2)
        assert title in panel.title and is_line.any() == result.found
        for left, top, right, _ in np.array(result.boxes).reshape(-1, 4) * 640 / 96:
            assert is_line[max(0, int(top) - 2) : int(top) + 4, int(left + right) // 2].any()
        assert min(result.draw().size) > 200


def test_commands_and_the_card_say_what_the_model_was_taught(scenes, command):
    write_with_threshold('taught.pth', scenes, 0.25)
    write_with_threshold('untaught.pth', scenes, 0.75, knows_absence=False)
    for name, min_score, boxes in (
        ('grounding', None, 'always one box'),
        ('untaught', 0.75, 'at least 0.75'),
        ('taught', 0.25, 'at least 0.25'),
    ):
        _, said = command(f'ground {name}.pth photos red --min-score 0.5')
        assert [NEVER in line for line in said] == [True] * (name != 'taught')
        command(f'convert {name}.pth {name}')
        for text in (' '.join(command(f'info {name}')[0]), Path(name, 'README.md').read_text()):
            assert boxes in text and (NEVER in text) == (name != 'taught')
        facts = json.loads(*command(f'info {name}.pth --json')[0])
        assert (facts['min_score'], facts['knows_absence']) == (min_score, name == 'taught')
    assert 'Objects' not in ' '.join(command('info vqa.pth')[0])
