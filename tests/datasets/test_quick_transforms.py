import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.dataset import Compose
from mmpretrain.datasets import PackInputs
from mmpretrain.datasets.transforms.auto_augment import RANDAUG_POLICIES
from mmpretrain.registry import TRANSFORMS
from PIL import Image

from vlc_mm.apis import load_config
from vlc_mm.datasets import LoadPhoto, PackQuestionInputs, StretchImage
from vlc_mm.engine.config_changes import compare_training
from vlc_mm.training.settings import find_problems


def both(name, image, seed=1, **options):
    for kind in (f'Quick{name}', name):
        np.random.seed(seed)
        yield TRANSFORMS.build(dict(type=kind, **options))({'img': image}), np.random.rand()


@given(
    name=st.sampled_from(['AutoContrast', 'Equalize', 'Contrast']),
    limits=st.lists(st.integers(0, 255), min_size=2, max_size=2).map(sorted),
    side=st.sampled_from([1, 9, 70]),
    prob=st.sampled_from([0.0, 1.0, 1.0, 1.0]),
    magnitude=st.floats(0, 0.9),
)
def test_colour_steps_give_mmpretrains_bytes(name, limits, side, prob, magnitude):
    shares = np.random.default_rng(side).random((side, 2 * side, 3)) ** [1, 3, 0.3]
    image = (limits[0] + shares * (limits[1] - limits[0])).astype(np.uint8)[:, ::2]
    options = dict(magnitude=magnitude) if name == 'Contrast' else {}
    (ours, next_draw), (theirs, their_draw) = both(name, image, prob=prob, **options)
    assert np.array_equal(ours['img'], theirs['img'])
    assert next_draw == their_draw


@pytest.mark.parametrize('policy', RANDAUG_POLICIES['timm_increasing'], ids=lambda p: p['type'])
@pytest.mark.parametrize('layout', ['plain', 'flipped', 'float'])
def test_rand_augment_gives_mmpretrains_pixels(policy, layout):
    image = np.random.randint(20, 240, (40, 50, 3), np.uint8)
    image = dict(plain=image, flipped=image[:, ::-1], float=image.astype(np.float32))[layout]
    if layout == 'float' and policy['type'] in ('AutoContrast', 'Equalize', 'Posterize'):
        image = image.astype(np.uint8)  # MMCV takes only bytes for these.
    options = dict(policies=[policy], num_policies=1, magnitude_level=9, magnitude_std=0.5)
    changed = []
    for seed in range(8):
        (ours, next_draw), (theirs, their_draw) = both('RandAugment', image, seed, **options)
        difference = np.abs(ours['img'].astype(float) - theirs['img'])
        assert difference.max() <= (policy['type'] == 'Sharpness')
        assert difference.mean() < 0.02
        assert (next_draw, ours['img'].dtype) == (their_draw, theirs['img'].dtype)
        changed.append(not np.array_equal(ours['img'], image))
    assert 0 < sum(changed) < len(changed)


@pytest.mark.parametrize(('name', 'scale'), [('ResizeEdge', 32), ('RandomResizedCrop', (24, 32))])
@pytest.mark.parametrize('shape', [(97, 61), (40, 130), (20, 23)])
def test_the_resize_is_pillows(name, scale, shape):
    image = np.random.randint(0, 256, (*shape, 3), np.uint8)[..., ::-1]
    options = dict(scale=scale, backend='pillow', interpolation='bicubic')
    (ours, next_draw), (theirs, their_draw) = both(name, image, **options)
    difference = np.abs(ours.pop('img').astype(int) - theirs.pop('img'))
    assert (ours, next_draw) == (theirs, their_draw)
    assert difference.max() <= 2
    assert difference.mean() < 0.1


def test_a_quick_stretch_is_close_to_pillows_and_has_caches_of_its_own():
    image = np.random.randint(50, 200, (97, 61, 3), np.uint8)[5:, 3:]  # Nothing is clipped.
    plain, quick = StretchImage((32, 80)), StretchImage((32, 80), quick=True)
    expected = np.array(Image.fromarray(image).resize((80, 32), Image.Resampling.BICUBIC))
    assert np.array_equal(plain({'img': image})['img'], expected)
    assert np.abs(quick({'img': image})['img'].astype(int) - expected).max() <= 2
    assert vars(plain) == {'size': (32, 80)} != vars(quick)


def test_erasing_fills_mmpretrains_rectangle_with_its_kind_of_noise():
    def erase(kind):
        options = dict(fill_color=[40, 120, 230], fill_std=[50, 20, 30], min_area_ratio=0.39)
        step = TRANSFORMS.build(dict(options, type=kind, erase_prob=1.0, mode='rand'))
        np.random.seed(0)
        return step({'img': np.full((700, 700, 3), 255, np.uint8)})['img']

    ours, again, theirs = map(erase, ['QuickRandomErasing'] * 2 + ['RandomErasing'])
    erased = theirs[..., 1] < 255
    assert np.array_equal(ours, again)
    assert np.array_equal(ours[..., 1] < 255, erased)
    for statistic in (np.mean, np.std):
        expected = statistic(theirs[erased], axis=0)
        assert statistic(ours[erased], axis=0) == pytest.approx(expected, abs=0.35)


def test_packing_gives_mmpretrains_tensor():
    image = np.random.randint(0, 256, (5, 7, 3), np.uint8)
    views = image[:, ::-1], image[..., ::-1], image[1:2], image[:, 2:3], image[..., 0]
    for pixels in (image, *views, image.astype(np.float32)):
        ours, theirs = (pack()({'img': pixels}) for pack in (PackQuestionInputs, PackInputs))
        assert torch.equal(ours['inputs'], theirs['inputs'])


def test_a_large_jpeg_is_decoded_no_larger_than_needed(tmp_path):
    exif, file = Image.Exif(), str(tmp_path / 'large.jpg')
    exif[0x0112] = 6
    planes = Image.linear_gradient('L'), Image.radial_gradient('L'), Image.new('L', (256, 256), 9)
    Image.merge('RGB', planes).resize((800, 560)).save(file, exif=exif)
    whole, small = (LoadPhoto(side)({'img_path': file})['img'] for side in (None, 100))
    assert small.shape == (200, 140, 3)
    assert np.abs(whole.reshape(200, 4, 140, 4, 3).mean(axis=(1, 3)) - small).mean() < 1.5
    for notes in ({'height': 800, 'width': 560}, {'gt_bboxes': [[0, 0, 9, 9]]}, {'instances': []}):
        assert np.array_equal(LoadPhoto(100)({'img_path': file, **notes})['img'], whole)


def test_the_least_side_follows_the_image_size():
    config = load_config('vlc_mm::vlc/vlc_base_pretrain.py', {'image_size': [96, 512]})
    load, resize, *_ = config.train_dataloader.dataset.pipeline
    assert load.min_side == resize.scale == 512


@pytest.mark.parametrize('task', ['vqa', 'imagenet', 'grounding_refcoco'])
def test_quick_steps_follow_the_image_size_and_train_as_the_plain_ones(task, scenes):
    config = load_config(f'vlc_mm::vlc/vlc_base_{task}.py', {'image_size': [32, 64]})
    sample = dict(img_path=str(next(scenes.rglob('*.jpg'))), text='a', gt_bboxes=np.ones((1, 4)))
    steps = config.train_dataloader.dataset.pipeline
    assert Compose(steps)(sample)['inputs'].shape == (3, 32, 64)
    quick = config.pretty_text
    for step in steps:
        step.pop('quick', None), step.pop('min_side', None)
        step.type = step.type.removeprefix('Quick')
    assert quick != config.pretty_text
    assert compare_training(config.pretty_text, quick) == {}
    del steps[1]
    assert compare_training(config.pretty_text, quick)


def test_a_misspelt_setting_of_rand_augment_is_found():
    config = load_config('vlc_mm::vlc/vlc_base_imagenet.py')
    config.train_dataloader.dataset.pipeline[3].hparams.pad_value = 0
    config.train_dataloader.dataset.pipeline[3].magnitude_levle = 1
    problems = str(find_problems(config))
    assert 'pad_value' in problems
    assert 'magnitude_levle' in problems
