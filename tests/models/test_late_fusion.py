"""`fusion_depth`, frozen stages, and that a photo's stem runs once."""

import copy
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from mmpretrain.registry import MODELS
from safetensors.torch import save_file

from tests.models import plain
from tests.support import ARCH, jitter, sample, small_model
from vlc_mm import InputError, load_model
from vlc_mm.checkpoints import loading
from vlc_mm.models import VLCEncoder
from vlc_mm.models.tasks import base

LATE = dict(arch=dict(ARCH, depth=5), fusion_depth=3)
TEXTS = ['the red cat', 'dog', 'a blue dog on the mat', 'the red cat']


def encoder(**options):
    return jitter(VLCEncoder(img_size=(24, 32), patch_size=8, vocab_size=20, **{**LATE, **options}))


@contextmanager
def counting_photos(model):
    counts = []
    hook = model.backbone.patch_embed.register_forward_hook(
        lambda *call: counts.append(len(call[2]))
    )
    yield counts
    hook.remove()


@pytest.mark.parametrize('options', [{}, dict(embedding='release'), dict(skip_text_stem=True)])
def test_stems_computed_once_equal_the_equations_for_every_pair(options):
    model, images = encoder(**options).double(), torch.randn(2, 3, 24, 32, dtype=torch.float64)
    ids = torch.tensor([[2, 7, 3, 0], [2, 9, 8, 3], [2, 3, 0, 0]])
    image_rows, text_rows = torch.tensor([0, 0, 0, 1, 1, 1]), torch.tensor([0, 1, 2, 0, 1, 2])
    image, text = model.image_stem(images), model.text_stem(ids, ids > 0)
    fused = model.fuse(image.select(image_rows), text.select(text_rows))
    ours = torch.cat([fused.text[:, :1], fused.patches], dim=1)
    pairs = zip(images[image_rows], ids[text_rows], strict=True)
    states = [plain.encode(model, pixels, tokens[tokens > 0]) for pixels, tokens in pairs]
    expected = torch.stack([torch.cat([words[:1], patches]) for words, _, patches in states])
    weights = torch.randn_like(ours)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(
        *(plain.gradients(model, (s * weights).sum()) for s in (ours, expected))
    )


def test_late_fusion_is_another_model_and_all_blocks_is_the_default():
    late, images, ids = encoder(), torch.randn(1, 3, 24, 32), torch.tensor([[2, 7, 3]])
    default, full = encoder(fusion_depth=None), encoder(fusion_depth=5)
    for model in (default, full):
        model.load_state_dict(late.state_dict())
    assert torch.equal(default(images, ids).patches, full(images, ids).patches)
    assert not torch.allclose(late(images, ids).patches, full(images, ids).patches, atol=1e-2)


def batch_of(photos, order):
    box = np.array([[3.0, 5, 20, 21]])
    samples = [sample(t, photo, gt_bboxes=box) for t, photo in zip(TEXTS, order, strict=True)]
    return dict(inputs=photos[order], data_samples=samples)


@pytest.mark.parametrize('task', ['VLCGrounding', 'VLCRetrieval'])
def test_a_training_batch_runs_each_photos_stem_once(task):
    options = dict(contrastive_head={}) if task == 'VLCRetrieval' else {}
    model = small_model(task, LATE, **options).double()
    photos = 255 * torch.rand(2, 3, 24, 32, dtype=torch.float64)
    inputs = model.data_preprocessor(batch_of(photos, [0, 1, 0, 0]), True)
    inputs['images'] = inputs['images'].double()
    with counting_photos(model) as counts:
        shared = model.parse_losses(model(**inputs, mode='loss'))[0]
    assert counts == [2]
    apart = model.parse_losses(model.loss(inputs['images'], inputs['data_samples']))[0]
    torch.testing.assert_close(shared, apart)
    torch.testing.assert_close(plain.gradients(model, shared), plain.gradients(model, apart))


def test_one_photo_augmented_in_two_ways_is_two_photos():
    model, photos = small_model('VLCGrounding', LATE), 255 * torch.rand(2, 3, 24, 32)
    batch = batch_of(photos, [0, 0, 0, 0])
    batch['inputs'][2] = batch['inputs'][2].flip(-1)
    with counting_photos(model) as counts:
        model(**model.data_preprocessor(batch, True), mode='loss')
    assert counts == [2]


@pytest.mark.parametrize(
    'options',
    [{}, dict(shared_pass=True), dict(wpa_head=dict(type='VLCWPAHead')), dict(negatives=3)],
)
def test_false_pairs_reuse_the_stem_of_the_first_pass(options):
    model, samples = small_model(backbone=LATE, **options), [*map(sample, 'abcd', range(4))]
    with counting_photos(model) as counts:
        model.loss(torch.randn(4, 3, 24, 32), samples)
    assert counts == [4]


@torch.no_grad()
@pytest.mark.parametrize(('room', 'stems'), [(2**20, [2, 1]), (2 * 12 * 32 * 4, [2, 1, 1])])
def test_stems_are_remembered_between_batches_as_far_as_there_is_room(monkeypatch, room, stems):
    monkeypatch.setattr(base, '_STEM_CACHE_BYTES', room)
    model, photos = small_model('VLCGrounding', LATE).eval(), 255 * torch.rand(3, 3, 24, 32)
    orders = [0, 0, 1, 1], [1, 1, 2, 2], [0, 2, 2, 0]

    def maps():
        predicted = [model.test_step(batch_of(photos, order)) for order in orders]
        return [item.pred_affinity for batch in predicted for item in batch]

    with counting_photos(model) as counts, model.reuse_image_stems():
        remembered = maps()
    assert counts == stems
    model.data_preprocessor.hash_images = False
    torch.testing.assert_close(remembered, maps())


def test_frozen_stages_neither_learn_nor_drop_paths():
    model = encoder(frozen_stages=2, drop_path_rate=0.9).train()
    frozen = {
        '.'.join(n.split('.')[:3]) for n, p in model.named_parameters() if not p.requires_grad
    }
    assert {name for name in frozen if not name.startswith('patch_embed')} == {
        'transformer.blocks.0',
        'transformer.blocks.1',
    }
    assert not any(p.requires_grad for p in model.patch_embed.parameters())
    states = model.image_stem(torch.randn(1, 3, 24, 32).expand(32, -1, -1, -1)).states
    torch.testing.assert_close(states, states[:1].expand_as(states))
    assert model.frozen_image_stem() is not None
    assert encoder(frozen_stages=1).frozen_image_stem() is None


def test_the_words_start_as_berts(tmp_path):
    from transformers import BertConfig, BertModel

    sizes = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=4, intermediate_size=8)
    bert = jitter(BertModel(BertConfig(vocab_size=20, **sizes))).eval()
    save_file(dict(bert.state_dict()), tmp_path / 'bert.safetensors')
    ids, options = torch.tensor([[2, 7, 11, 3]]), dict(LATE, patch_size=8, vocab_size=20)
    options.update(pretrained_words=str(tmp_path / 'bert.safetensors'))
    for embedding in ('paper', 'release'):
        model = VLCEncoder(embedding=embedding, **options)
        model.init_weights()
        torch.testing.assert_close(model.text_embed(ids), bert.embeddings(ids))
    with pytest.raises(InputError, match='no word embeddings of 21 x 32'):
        VLCEncoder(**{**options, 'vocab_size': 21}).init_weights()


def test_a_checkpoint_keeps_its_fusion_depth_under_another_head(tmp_path, monkeypatch):
    logged = []
    monkeypatch.setattr(loading, 'print_log', lambda message, **_: logged.append(message))
    model = small_model(backbone=dict(LATE, skip_text_stem=True)).eval()
    torch.save(model.state_dict(), tmp_path / 'late.pth')
    inputs = torch.randn(1, 3, 24, 32), torch.tensor([[2, 7, 3]])
    matching = load_model(tmp_path / 'late.pth', 'VLCMatching')
    torch.testing.assert_close(matching.encode(*inputs).text, model.encode(*inputs).text)
    assert 'was trained with' not in str(logged)
    small_model(backbone=dict(arch=LATE['arch'])).load_state_dict(copy.deepcopy(model.state_dict()))
    assert 'needs model.backbone.fusion_depth=3' in str(logged)


@pytest.mark.parametrize(
    'options',
    [dict(fusion_depth=0), dict(fusion_depth=6), dict(fusion_depth=0.5), dict(frozen_stages=6)],
)
def test_bad_depths(options):
    with pytest.raises(InputError, match=f'{next(iter(options))} is .* has 5 blocks'):
        MODELS.build(dict(type='VLCEncoder', **{**LATE, **options}))


def test_there_is_no_text_stem_to_skip_with_full_fusion():
    with pytest.raises(InputError, match='no stem to skip'):
        encoder(fusion_depth=None, skip_text_stem=True)
