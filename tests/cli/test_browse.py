from pathlib import Path

import numpy as np
import pytest
from mmpretrain.registry import MODELS
from PIL import Image

from tests.support import ROOT, sample, write_lines
from vlc_mm.visualization import overlays, samples

GROUNDING = 'vlc_mm::vlc/vlc_base_grounding_from_mae.py --cfg-options data_root=.'


@pytest.fixture
def panels(monkeypatch):
    """The panels that have been put on sheets. No model may be built meanwhile."""
    drawn, render = [], samples.render_sheet

    def record(rows, title):
        drawn.extend(panel for row in rows for panel in row)
        return render(rows[:1], title)

    monkeypatch.setattr(samples, 'render_sheet', record)
    monkeypatch.setattr(MODELS, 'build', lambda *_: pytest.fail('A model is built.'))
    return drawn


@pytest.fixture
def blocks(tmp_path, monkeypatch):
    """A red block at the left of a dark photo, which is both trained on and scored."""
    monkeypatch.chdir(tmp_path)
    pixels = np.zeros((120, 200, 3), np.uint8)
    pixels[30:70, 40:80, 0] = 255
    for name in ('train', 'val'):
        Image.fromarray(pixels).save(f'{name}.png')
        row = dict(image=f'{name}.png', text='the left block', bbox=[40, 30, 40, 40])
        half = [[40, 30, 80, 30, 80, 50, 40, 50]]
        write_lines(Path(f'{name}.jsonl'), [dict(row, segmentation=half)] * 6)


def find_extent(is_inside):
    rows, columns = np.nonzero(is_inside)
    return np.array([columns.min(), rows.min(), columns.max(), rows.max()])


@pytest.mark.slow
def test_a_box_stays_on_its_object_through_crops_and_flips(blocks, panels, command):
    command(f'browse {GROUNDING} --count 6')
    assert Image.open('sheet.png').width > 1000
    sides, widths = set(), set()
    for picture, title in panels:
        red = find_extent((picture[..., 0] > 128) & (picture[..., 2] < 40))
        outline = find_extent((picture == overlays.GROUND_TRUTH_COLOUR).all(axis=-1))
        assert np.abs(outline - red).max() <= 9  # Of 640 pixels. The line is 6 wide.
        side = 'left' if red[0] + red[2] < picture.shape[1] else 'right'
        assert title == f'[train.png]\nthe {side} block'
        sides.add(side)
        widths.add(red[2] - red[0])
    assert len(sides) == 2 and len(widths) > 2


def test_several_targets_none_and_phrases_are_named():
    left, right = [20, 20, 60, 60], [120, 20, 160, 60]

    def draw(**fields):
        arrays = {key: np.reshape(v, (-1, 4)) for key, v in fields.items() if 'bboxes' in key}
        packed = sample('two dogs', size=(100, 200), **fields | arrays)
        image = np.full((3, 100, 200), 9, np.uint8)
        picture, title = samples.make_sample_panel(dict(inputs=image, data_samples=packed))
        return [tuple(picture[128, x]) for x in (64, 383)], title.splitlines()[2:]

    dark, green = (9, 9, 9), overlays.GROUND_TRUTH_COLOUR
    assert draw(gt_bboxes=[]) == ([dark, dark], ['no target'])
    assert draw(gt_bboxes=[left, right]) == ([green, green], ['2 targets'])
    crowd = draw(gt_bboxes=[left], crowd_bboxes=[right])
    assert crowd == ([green, overlays.CROWD_COLOUR], ['white: a crowd'])
    colours, lines = draw(phrase_spans=[[4, 8]] * 2, phrase_bboxes=[left, right])
    assert colours[0] == colours[1] != dark and lines == ['yellow: dogs']


@pytest.mark.slow
def test_a_mask_the_stem_cache_and_the_seed(blocks, panels, command):
    line = 'browse vlc_mm::vlc/vlc_siglip_grounding.py --count 1 --cfg-options data_root=.'
    command(f'{line} --split val')
    tinted, plain = panels[0].picture[[210, 320], 190]
    assert tinted[1] > 80 and tuple(plain) == (255, 0, 0)
    for seed in (1, 1, 2):
        command(f'browse {GROUNDING} --count 1 --seed {seed}')
    first, again, other = (panel.picture for panel in panels[1:])
    assert (first == again).all() and (first != other).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ('task', 'split', 'words', 'num_images'),
    [
        ('pretrain', 'train', '\nfalse: ', 1),
        ('generation', 'train', '\nright choice: ', 1),
        ('vqa', 'test', '\nanswers: ', 1),
        ('nlvr', 'train', ('\nlabel: true', '\nlabel: false'), 2),
        ('retrieval', 'val', '\n', 1),
        ('classification', 'train', '\nlabel: ', 1),
    ],
)
def test_every_task_is_drawn(scenes, tmp_path, panels, command, task, split, words, num_images):
    config = ROOT / f'configs/vlc/vlc_tiny_{task}_scenes.py'
    flags = f'--out {tmp_path}/a.jpg --split {split} --count 1 --cfg-options data_root={scenes}'
    command(f'browse {config} {flags}')
    [(picture, title)] = panels
    assert any(word in title for word in np.atleast_1d(words))
    assert task != 'retrieval' or title.count('\n') >= 2  # A photo has several captions.
    assert title.count('.jpg') == round(picture.shape[1] / picture.shape[0]) == num_images


@pytest.mark.slow
def test_no_input_is_replaced_and_mistakes_are_named(blocks, command):
    for name in ('train.png', 'val.png'):
        before = Path(name).read_bytes()
        assert 'is also an input' in command(f'browse {GROUNDING} --out {name}', 2)[1][-1]
        assert Path(name).read_bytes() == before
    assert 'neither a folder nor' in command(f'browse {GROUNDING} --out val.jsonl', 2)[1][-1]
    assert '--count is 0' in command(f'browse {GROUNDING} --count 0', 2)[1][-1]
    untrained = 'vlc_mm::vlc/vlc_siglip_grounding_untrained.py'
    assert 'no val_dataloader' in command(f'browse {untrained} --split val', 2)[1][-1]
