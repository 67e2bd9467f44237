import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import vlc_mm
from tests.support import small_vilt, write_lines
from vlc_mm import apis
from vlc_mm.analysis import figures
from vlc_mm.datasets.images import read_bgr
from vlc_mm.inference.model import load_inference_model
from vlc_mm.ops import decode_boxes
from vlc_mm.visualization import draw_groundings, overlays
from vlc_mm.visualization.overlays import (
    GROUND_TRUTH_COLOUR,
    PREDICTED_COLOUR,
    draw_boxes,
    draw_heat_map,
)

pytestmark = pytest.mark.usefixtures('desk', 'no_gradients')
PHOTO = 'photos/1.jpg'


def spy(monkeypatch, name, module=figures):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(a) or original(*a, **k))
    return calls


def pixels(photo=PHOTO):
    return np.array(Image.open(photo).resize((48, 48), Image.Resampling.BICUBIC))


def cosines(checkpoint, text, photo=PHOTO):
    """`(tokens, 6, 6)`, written plainly."""
    model = vlc_mm.load_model(checkpoint)
    images = torch.tensor(pixels(photo)).permute(2, 0, 1)[None]
    images = (images - model.data_preprocessor.mean) / model.data_preprocessor.std
    states = model.encode(images, model.tokenize(text).ids)
    return F.cosine_similarity(states.text[0, :, None], states.patches[0], dim=-1).view(-1, 6, 6)


def test_a_words_map_is_the_mean_of_its_tokens_cosines(monkeypatch):
    drawn, text = spy(monkeypatch, 'make_heat_map_panel'), 'a red circle and a Red square'
    apis.draw_words(['pretrain.pth', 'grounding.pth'], PHOTO, text, ['red', 'red square'])
    assert [label for *_, label in drawn] == ['"red"', '"Red"', '"Red square"'] * 2
    for calls, checkpoint in ((drawn[:3], 'pretrain.pth'), (drawn[3:], 'grounding.pth')):
        every = cosines(checkpoint, text)
        expected = torch.stack([every[2], every[6], every[6:8].mean(dim=0)])
        np.testing.assert_allclose([values for _, values, _ in calls], expected, atol=1e-5)


def test_words_beyond_the_cut_get_no_map(monkeypatch):
    drawn = spy(monkeypatch, 'make_heat_map_panel')
    with pytest.warns(UserWarning, match='is cut'):
        apis.draw_words('pretrain.pth', PHOTO, 'blue' + ' red' * 40 + ' circle', ['blue', 'circle'])
    assert [label for *_, label in drawn] == ['"blue"']


@pytest.mark.filterwarnings('ignore:.*model does not know')
def test_vilt_beside_vlc_keeps_the_photos_proportions(monkeypatch):
    small_vilt('ImageAndTextRetrieval', Path('vilt'))
    drawn = spy(monkeypatch, 'make_heat_map_panel')
    apis.draw_words(['./vilt', 'pretrain.pth'], PHOTO, 'a red cat', 'red')
    assert [values.shape for _, values, _ in drawn] == [(3, 6), (6, 6)]


def test_push_shrinks_from_the_whole_photo_to_the_decoders_box(monkeypatch):
    drawn = spy(monkeypatch, 'draw_boxes', overlays)
    apis.draw_push('grounding.pth', PHOTO, 'the circle', head=dict(tightness=20))
    *path, best = (boxes[0] * 48 for _, boxes in drawn)
    scale = apis.load_model('grounding.pth').head.log_scale.detach().exp()
    maps = cosines('grounding.pth', 'the circle')[:1] * scale / 2
    assert path[0].tolist() == [0, 0, 48, 48]
    assert len(path) > 2
    assert (np.diff(path, axis=0) * [1, 1, -1, -1] >= 0).all()
    assert path[-1] == pytest.approx(
        decode_boxes(maps, (48, 48), 'push', step=2, tightness=20)[0].numpy()
    )
    assert best == pytest.approx(
        decode_boxes(maps, (48, 48), 'exact', step=2, tightness=20)[0].numpy()
    )


@pytest.mark.parametrize('norm_pix', [False, True])
def test_a_reconstruction_shows_what_the_loss_scores(norm_pix):
    options = {'mim_head.norm_pix': norm_pix, 'mim_head.mask_ratio': 0.75}
    loaded = load_inference_model('pretrain.pth', with_mim_head=True, **options)
    predict = loaded.model.mim_head.predict
    predict.weight.mul_(0.05), predict.bias.mul_(0.05)  # So that no pixel is clipped.
    seen, filled, loss = figures.reconstruct(loaded, read_bgr(PHOTO), 'a red circle', None, 0)

    def tiles(picture):
        return picture.reshape(6, 8, 6, 8, 3).swapaxes(1, 2).reshape(36, 64, 3).astype(float)

    true = tiles(pixels())
    hidden = (tiles(seen) != true).any(axis=(1, 2))
    assert hidden.sum() == 27
    assert (tiles(filled)[~hidden] == true[~hidden]).all()
    mean, std = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
    errors = (tiles(filled) - true)[hidden] / std
    if norm_pix:
        errors /= ((true[hidden] - mean) / std).std(axis=(1, 2), ddof=1, keepdims=True)
    assert (errors**2).mean() == pytest.approx(loss, rel=0.02)


def test_clusters_part_what_looks_different():
    loaded = load_inference_model('grounding.pth')
    loaded.model.backbone.patch_embed.positions.zero_()
    expected = np.array([[0] * 6] * 3 + [[1, 1, 1, 1, 2, 2]] * 3)
    colours = np.array([[250, 0, 0], [0, 250, 0], [0, 0, 250]], np.uint8)
    photo = colours[expected].repeat(8, axis=0).repeat(8, axis=1)
    assert figures.cluster_patches(loaded, photo, 3).tolist() == expected.tolist()


def test_noun_similarity_by_domain(command):
    captions = {1: 'a red circle', 2: 'the blue square and a triangle', 4: 'a small circle'}
    domains = {1: 'out-domain', 2: 'in-domain', 4: 'out-domain'}
    images = [dict(id=n, file_name=f'{n}.jpg', domain=domain) for n, domain in domains.items()]
    annotations = [dict(image_id=n, caption=text) for n, text in captions.items()]
    Path('nocaps.json').write_text(json.dumps(dict(images=images, annotations=annotations)))
    rows = [dict(image=f'{n}.jpg', text=captions[n], domain=domains[n]) for n in captions]
    write_lines(Path('own.jsonl'), rows)
    flags = '--image-root photos --parser rules --json --beside grounding.pth'
    [line], _ = command(f'draw nouns pretrain.pth nocaps.json {flags}')
    assert command(f'draw nouns pretrain.pth own.jsonl {flags}')[0] == [line]
    for checkpoint, found in json.loads(line)['models'].items():
        maps = {n: cosines(checkpoint, text, f'photos/{n}.jpg') for n, text in captions.items()}
        nouns = {'in-domain': maps[2][[3, 6]], 'out-domain': torch.stack([maps[1][3], maps[4][3]])}
        assert [*found] == [*nouns]
        for domain, own in nouns.items():
            means = dict(every_patch=own.mean(), nearest_patch=own.amax(dim=(1, 2)).mean())
            expected = {'nouns': 2, **{name: float(mean) for name, mean in means.items()}}
            assert found[domain] == pytest.approx(expected, abs=1e-5)
    assert Image.open('nouns.png').width == 800


def extent(picture, colour):
    rows, columns = np.nonzero(np.abs(picture.astype(int) - colour).max(axis=2) < 12)
    return np.array([columns.min(), rows.min(), columns.max(), rows.max()])


def test_marks_lie_where_they_belong():
    black, mask = np.zeros((300, 640, 3), np.uint8), np.zeros((30, 64), bool)
    mask[3:9, 48:60] = True
    marked = draw_boxes(black, [[0.25, 0.5, 0.5, 0.9]], mask)
    assert extent(marked, PREDICTED_COLOUR) == pytest.approx([160, 150, 320, 270], abs=4)
    assert marked[60, 540].tolist() == [102, 24, 96]
    assert not marked[60, 470].any()
    heat = draw_heat_map(black, mask.astype(float)).sum(axis=2)
    assert heat[60, 540] == heat.max() > heat[200, 100] == heat.min()


def test_the_test_tools_picture_tells_the_true_box_from_the_predicted():
    Image.new('RGB', (96, 56)).save('black.png')
    sample = dict(img_path='black.png', ori_shape=(56, 96), text='x', pred_affinity=[[0.0]])
    sample.update(gt_bboxes=[[10, 10, 30, 50]], pred_bboxes=[[60, 20, 90, 30]])
    picture = draw_groundings([sample])
    (left, top, right, bottom), predicted = (
        extent(picture, GROUND_TRUTH_COLOUR),
        extent(picture, PREDICTED_COLOUR),
    )
    scale = (predicted[2] - left) / 80
    assert (right - left, bottom - top) == pytest.approx((20 * scale, 40 * scale), abs=7)
    assert predicted[1] - top == pytest.approx(10 * scale, abs=4)
