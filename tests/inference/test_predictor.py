from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.dataset import Compose
from PIL import Image, ImageOps

from tests.shelf import write_checkpoint
from tests.support import write_lines
from vlc_mm import InputError, Predictor
from vlc_mm.apis import convert, load_config
from vlc_mm.datasets.images import read_bgr
from vlc_mm.datasets.transforms import StretchImage
from vlc_mm.inference import batching
from vlc_mm.inference.model import load_inference_model

PHRASES = ['the red circle', 'a square', 'the small blue shape left']


@pytest.fixture(scope='module')
def grounder(shelf):
    return Predictor(shelf / 'grounding.pth', batch_size=3)


def same(one, other):
    return one.box == other.box and np.allclose(one.affinity, other.affinity, atol=1e-5)


@pytest.mark.parametrize('number', [1, 3], ids=['upright', 'turned'])
def test_paths_pil_images_and_arrays_agree(grounder, shelf, number):
    path = shelf / f'photos/{number}.jpg'
    array = np.array(ImageOps.exif_transpose(Image.open(path)))
    opaque = np.dstack([array, np.full(array.shape[:2], 255, np.uint8)])
    forms = [str(path), Image.open(path), array, opaque, array[..., ::-1].copy()[..., ::-1]]
    expected = grounder.ground(path, 'red')
    assert all(same(found, expected) for found in grounder.ground(forms, 'red'))
    assert all(same(found, expected) for found in grounder.ground(np.stack([array] * 2), 'red'))
    assert not same(grounder.ground(array[..., ::-1], 'red'), expected)
    assert expected.mask.shape == array.shape[:2]
    assert 0 < expected.mask.mean() < 1


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from(PHRASES)), min_size=1, max_size=8))
@pytest.mark.filterwarnings('ignore:The image')
def test_a_list_keeps_its_places_whatever_the_batches(grounder, shelf, asked):
    asked = [(1, 'red'), *asked]  # There is no 0.jpg.
    paths = [shelf / f'photos/{number}.jpg' for number, _ in asked]
    found = grounder.ground(paths, [text for _, text in asked])
    for (number, text), path, result in zip(asked, paths, found, strict=True):
        assert same(result, grounder.ground(path, text)) if number else result is None


def test_threads_share_an_image_that_is_not_loaded_yet(desk):
    Image.effect_noise((1500, 1500), 80).save('large.jpg')
    model, photos = Predictor('grounding.pth'), [Image.open('large.jpg') for _ in range(2)]
    model._batcher._threads = 8  # As on a GPU.
    assert len({found.box for found in model.ground(photos * 3, 'red')}) == 1
    with Image.open('large.jpg') as closed:
        pass
    with pytest.raises(InputError, match=r'closed'):
        model.ground(closed, 'red')


def test_each_image_meets_each_text_and_is_decoded_once(grounder, shelf, monkeypatch):
    read, original = [], batching.load_photo
    monkeypatch.setattr(batching, 'load_photo', lambda photo: read.append(photo) or original(photo))
    found = grounder.ground(shelf / 'photos', PHRASES)
    expected = [(f'{number}.jpg', text) for number in range(1, 6) for text in PHRASES]
    assert [(Path(result.image).name, result.text) for result in found] == expected
    assert len(read) == 5
    assert grounder.ground([], 'red') == []


@pytest.mark.parametrize(
    ('images', 'phrases', 'message'),
    [
        (np.zeros((8, 8, 3)), 'red', 'uint8'),
        (np.zeros((3, 8, 8), np.uint8), 'red', r'\(height, width, 3\)'),
        (torch.zeros(3, 8, 8), 'red', 'is a Tensor'),
        (Image.new('RGB', (0, 0)), 'red', 'no pixels'),
        (['a.jpg', 'b.jpg'], ['red'], '2 and 1 entries'),
        ('a.jpg', None, 'No text'),
        ('a.jpg', [3], 'Give a string'),
        ('a.jpg', '', 'empty'),
        ('a.jpg', 'red', 'a.jpg does not exist'),
    ],
)
def test_mistakes(grounder, images, phrases, message):
    with pytest.raises(InputError, match=message):
        grounder.ground(images, phrases)


@pytest.mark.parametrize('task', ['grounding', 'captioner'])
def test_a_converted_checkpoint_keeps_its_sizing(desk, scenes, task):
    def score(checkpoint, **options):
        model = Predictor(checkpoint, **options)
        asked = (model.caption,) if task == 'captioner' else (model.ground, 'red')
        return asked[0]('photos/1.jpg', *asked[1:]).score

    write_checkpoint('wide.pth', task, scenes, image_size=[64, 96])
    convert('wide.pth', 'wide.safetensors')
    assert score('wide.safetensors') == score('wide.pth') == score('wide.pth', image_size=(64, 96))
    assert score('wide.pth') != score('wide.pth', image_size=(96, 64))


def test_the_sizing_is_that_of_the_configs_test_pipeline(desk, scenes):
    config = load_config('vlc_mm::vlc/vlc_base_pretrain.py', {'image_size': [32, 48]})
    steps = config.test_dataloader.dataset.pipeline
    write_checkpoint('cut.pth', 'pretrain', scenes, **{'test_dataloader.dataset.pipeline': steps})
    loaded, photo = load_inference_model('cut.pth'), read_bgr('photos/2.jpg')
    assert torch.equal(loaded.resize(photo), Compose(steps)({'img': photo})['inputs'])
    stretched = StretchImage((32, 48))({'img': photo})['img']
    assert np.array_equal(loaded.without_crop().resize(photo).permute(1, 2, 0), stretched)


def test_a_step_of_the_checkpoints_that_does_more_than_size_is_not_built(desk, scenes):
    steps = [dict(type='LoadPhoto'), dict(type='os.system'), dict(type='StretchImage', size=48)]
    write_checkpoint('odd.pth', 'grounding', scenes, **{'test_dataloader.dataset.pipeline': steps})
    with pytest.warns(UserWarning, match='has system, which is left out'):
        assert Predictor('odd.pth').ground('photos/1.jpg', 'red').affinity.shape == (6, 6)


def test_with_late_fusion_a_photos_stem_runs_once_for_all_its_phrases(desk, scenes, stems):
    write_checkpoint('late.pth', 'grounding', scenes, **{'model.backbone.fusion_depth': 1})
    predictor, phrases = Predictor('late.pth', batch_size=2), ['red', 'blue shape', 'the circle']
    found = predictor.ground('photos', phrases)
    assert (len(found), stems['image_stem']) == (15, 5)
    for each in found:
        alone = predictor.ground(each.image, each.text)
        np.testing.assert_allclose(each.affinity, alone.affinity, atol=1e-5)


def test_pairs_are_zipped_and_a_single_input_serves_them_all(desk):
    compare, (one, two) = Predictor('nlvr.pth').compare, ('photos/1.jpg', 'photos/2.jpg')
    results = compare([one, two], one, ['red', 'blue'])
    assert [(r.image, r.right, r.text) for r in results] == [(one, one, 'red'), (two, one, 'blue')]
    assert compare(two, one, 'blue').score == pytest.approx(results[1].score, abs=1e-5)
    assert len(compare('photos', one, 'red')) == 5
    with pytest.raises(InputError, match='5 and 2 entries'):
        compare('photos', [one, two], 'red')
    with pytest.raises(InputError, match='One image is given'):
        compare([one, two], sentences='red')


def test_each_faulty_text_is_named_once_with_its_line_up_to_ten(grounder, desk):
    rows = [dict(image='photos/1.jpg', text='zebra' + ' red' * (n // 2)) for n in range(24)]
    write_lines(Path('rows.jsonl'), rows)
    with pytest.warns(UserWarning, match='does not know') as caught:
        grounder.ground('rows.jsonl')
    messages = [str(warning.message) for warning in caught if 'not know' in str(warning.message)]
    assert messages[1] == "rows.jsonl, line 3: The model does not know 'zebra' in 'zebra red'."
    assert messages[10:] == ['2 more texts have words that the model does not know.']
