"""The authors' tiny checkpoints, against what their own code computed."""

import json
import sys
import types

import pytest
import torch
from safetensors.torch import load_file

import vlc_mm
from tests.support import assert_near
from vlc_mm import InputError
from vlc_mm.apis import convert
from vlc_mm.ops.patches import gather_rows
from vlc_mm.ops.transport import compute_transport_distance

pytestmark = pytest.mark.usefixtures('no_gradients')


@pytest.fixture(scope='module')
def expected(real_data):
    return load_file(real_data / 'authors-release/expected.safetensors')


@pytest.fixture(params=['as released', 'converted'])
def load(request, real_data, tmp_path):
    def load(name, task=None, **options):
        file = real_data / 'authors-release' / name
        if request.param == 'converted':
            convert(file, file := tmp_path / 'published.safetensors', force=True)
        return vlc_mm.load_model(file, task, **options)

    return load


def inputs(expected):
    return expected['in.image'], expected['in.text_ids'], expected['in.text_mask']


def test_states_and_the_vqa_head(load, expected):
    model = load('tiny.ckpt')
    assert type(model).__name__ == 'VLCVQA' and not model.training
    encoding = model.encode(*inputs(expected))
    assert_near(encoding.text, expected['full.text'])
    assert_near(torch.cat([encoding.class_token, encoding.patches], 1), expected['full.image'])
    pooled = model.pooler(encoding.text[:, 0])
    assert_near(pooled, expected['full.pooled'])
    assert_near(model.vqa_head(pooled), expected['full.vqa_logits'])


def test_the_pretraining_heads(load, expected):
    model = load('tiny.ckpt', 'VLCPretraining')
    images, ids, mask = inputs(expected)
    encoding = model.encode(images, ids, mask)
    assert_near(model.mlm_head(encoding.text), expected['full.mlm_logits'])
    assert_near(model.itm_head(encoding.text[:, 0]), expected['full.itm_logits'])
    place = torch.arange(ids.shape[1])
    is_word = (place > 0) & (place < mask.sum(dim=1, keepdim=True) - 1)
    distances = compute_transport_distance(encoding.text, encoding.patches, is_word)
    assert_near(distances, expected['full.wpa_distance'])

    is_hidden = expected['masked.patch_is_hidden']
    visible, hidden = (part.nonzero()[:, 1].view(3, -1) for part in (~is_hidden, is_hidden))
    encoding = model.backbone(images, ids, mask, visible=visible)
    pixels = model.mim_head(encoding, visible, hidden)
    assert_near(pixels, gather_rows(expected['masked.pixels'], hidden))
    # The head decodes only the rows that it is asked for, so ask for the visible ones as well.
    rows = []
    hook = model.mim_head.transformer.register_forward_pre_hook(lambda _, a: rows.append(a[0]))
    loss = model.mim_head.score(encoding, images, visible, hidden).losses.mean()
    hook.remove()
    shown = model.mim_head.transformer(rows[0], None, None)[:, 1 : 1 + visible.shape[1]]
    assert_near(model.mim_head.predict(shown), gather_rows(expected['masked.pixels'], visible))
    assert_near(loss[None], expected['masked.mim_loss'])


def test_nlvr2(load, expected):
    model, (images, ids, mask) = load('tiny_nlvr2.ckpt'), inputs(expected)
    pairs = torch.stack([images, expected['in.second_image']], dim=1)
    assert_near(model.pair_logits(pairs, ids, mask.bool()), expected['nlvr2.logits'])


def test_retrieval(load, expected):
    model, (images, ids, mask) = load('tiny_retrieval.ckpt'), inputs(expected)
    scores = model.score(model.match_logits(images, ids, mask.bool()))
    assert_near(scores, expected['retrieval.scores'])


def test_a_whole_lightning_file_opens_and_runs_no_code(real_data, expected, tmp_path, monkeypatch):
    checkpoint = torch.load(real_data / 'authors-release/tiny.ckpt')
    names = ('pytorch_lightning', 'pytorch_lightning.callbacks')
    with monkeypatch.context() as patch:
        for name in names:
            patch.setitem(sys.modules, name, types.ModuleType(name))
        callback = type('ModelCheckpoint', (), {'__module__': names[1]})
        sys.modules[names[1]].ModelCheckpoint = callback
        checkpoint['callbacks'] = {callback: {'best_model_score': torch.tensor(0.5)}}
        checkpoint['optimizer_states'] = [{'state': {0: {'step': 3, 'exp_avg': torch.ones(2)}}}]
        checkpoint['state_dict']['text_embeddings.position_ids'] = torch.arange(40)[None]
        torch.save(checkpoint, tmp_path / 'whole.ckpt')
    model = vlc_mm.load_model(tmp_path / 'whole.ckpt')
    assert_near(model.encode(*inputs(expected)).text, expected['full.text'])

    class Writer:
        def __reduce__(self):
            return open, (str(tmp_path / 'ran'), 'w')

    torch.save({**checkpoint, 'callbacks': Writer()}, tmp_path / 'code.ckpt')
    with pytest.raises(InputError, match=r'code\.ckpt'):
        vlc_mm.load_model(tmp_path / 'code.ckpt')
    assert not (tmp_path / 'ran').exists()


def test_their_vqa_head_needs_a_list_that_fits(real_data, tmp_path):
    file, answers = real_data / 'authors-release/tiny.ckpt', tmp_path / 'answers.json'
    with pytest.raises(InputError, match=r'tiny\.ckpt has no answer list.*ans2label'):
        _ = vlc_mm.load_model(file).answers
    with pytest.raises(InputError, match=r'ans2label\.json lists 3129 answers.*head has 11'):
        vlc_mm.load_model(file, answers=str(real_data / 'vqa-mini/ans2label.json'))
    answers.write_text(json.dumps({str(row): 10 - row for row in range(11)}))
    convert(file, tmp_path / 'vqa.safetensors', answers=str(answers))
    answers.unlink()
    assert vlc_mm.load_model(tmp_path / 'vqa.safetensors').answers[:3] == ['10', '9', '8']


def test_a_head_that_the_file_lacks(load):
    with pytest.raises(InputError, match='VLCNLVR weights, and the config is for VLCMatching'):
        load('tiny_nlvr2.ckpt', 'VLCMatching')
