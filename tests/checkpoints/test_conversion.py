"""`load_model` and `vlc-mm convert` on our own checkpoints."""

import ast
import json

import pytest
import torch
from mmengine import Config
from mmpretrain.registry import MODELS

import vlc_mm
from tests.support import ARCH, VOCABULARY, assert_near, jitter, sample, small_model
from vlc_mm import InputError
from vlc_mm.checkpoints import metadata
from vlc_mm.cli import main

pytestmark = pytest.mark.usefixtures('no_gradients')
TASKS = {
    'VLCPretraining': {},
    'VLCGrounding': dict(head=dict(method='push'), zoom=2),
    'VLCRetrieval': dict(contrastive_head=dict(width=8)),
    'VLCVQA': dict(answers=['cat', 'dög', '']),
    'VLCNLVR': dict(second_type=True, pooler=True),
    'VLCAnswerGeneration': dict(decoder=dict(arch=ARCH, max_length=5)),
}


def save(model, folder, **meta):
    torch.save({'meta': meta, 'state_dict': model.state_dict()}, folder / 'own.pth')
    return str(folder / 'own.pth')


def predictions(model):
    torch.manual_seed(1)
    images = torch.randn(2, 2, 3, 24, 32)
    samples = [sample(text, row, question=text) for row, text in enumerate(['a cat', 'red dogs'])]
    images = images if type(model).__name__ == 'VLCNLVR' else images[:, 0]
    return repr([sorted(s.to_dict().items()) for s in model.eval()(images, samples, 'predict')])


@pytest.mark.parametrize('task', TASKS)
def test_a_checkpoint_alone_gives_the_same_model(tmp_path, task):
    model = small_model(task, **TASKS[task])
    source, target = save(model, tmp_path), str(tmp_path / 'new/model.safetensors')
    assert main(['convert', source, target]) == 0
    for file in (source, target):
        loaded = vlc_mm.load_model(file)
        assert type(loaded) is type(model) and loaded.tokenizer.vocabulary == VOCABULARY
        assert predictions(loaded) == predictions(model)


@pytest.mark.parametrize('with_config', [True, False])
def test_the_earliest_files_open(tmp_path, with_config):
    """Their description is written out here, as release 0.1.0 wrote it."""
    model = small_model('VLCGrounding')
    model.head.activation = 'minmax'  # That release's default.
    fields = dict(format_version=1, task='VLCGrounding', encoder=dict(arch=ARCH, embedding='paper'))
    fields['tokenizer'] = dict(vocabulary=VOCABULARY, lowercase=True)
    packed = torch.tensor([*json.dumps(fields).encode()], dtype=torch.uint8)
    config = Config(dict(model=dict(model.arguments, type='VLCGrounding')))
    meta = {'cfg': config.pretty_text} if with_config else {}
    state = {**model.state_dict(), '_extra_state': packed}
    torch.save({'meta': meta, 'state_dict': state}, tmp_path / 'old.pth')
    assert predictions(vlc_mm.load_model(tmp_path / 'old.pth')) == predictions(model)


@pytest.mark.parametrize('embedding', ['paper', 'release', 'vilt'])
def test_vision_weights_for_mmpretrain(tmp_path, embedding, capsys):
    model, images = small_model(backbone=dict(embedding=embedding)), torch.randn(2, 3, 24, 32)
    target = str(tmp_path / 'vit.pth')
    assert main(['convert', save(model, tmp_path), target, '--to', 'mmpretrain']) == 0
    printed = ast.literal_eval(capsys.readouterr().out.rpartition('backbone = ')[2])
    theirs = MODELS.build({**printed, 'out_type': 'featmap'})
    theirs.init_weights()
    assert_near(theirs(images)[0].flatten(2).mT, model.encode(images).patches)
    assert len(torch.load(target, weights_only=True)['state_dict']) == len(theirs.state_dict())


def classifier_config():
    backbone = dict(type='VLCBackbone', arch=ARCH, img_size=(24, 32), patch_size=8)
    head = dict(type='LinearClsHead', num_classes=3, in_channels=32)
    return dict(type='ImageClassifier', backbone=backbone, head=head)


def test_a_classifier(tmp_path):
    model, images = jitter(MODELS.build(classifier_config())), torch.randn(2, 3, 24, 32)
    source = save(model, tmp_path, cfg=Config(dict(model=classifier_config())).pretty_text)
    assert main(['convert', source, str(tmp_path / 'c.safetensors')]) == 0
    for file in (source, tmp_path / 'c.safetensors'):
        assert torch.equal(vlc_mm.load_model(file)(images), model(images))


@pytest.mark.parametrize('kind', ['os.system', 'HuggingFaceClassifier', 'mmpretrain.TIMMBackbone'])
def test_a_checkpoint_cannot_name_any_class(tmp_path, kind):
    state = small_model('VLCGrounding').state_dict()
    fields = metadata.unpack(state[metadata.KEY])
    fields['model']['head'] = dict(type=kind)
    torch.save({**state, metadata.KEY: metadata.pack(**fields)}, tmp_path / 'odd.pth')
    with pytest.raises(InputError, match=r'odd\.pth names a .* import its module first'):
        vlc_mm.load_model(tmp_path / 'odd.pth')


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (['out.pth'], '--to mmpretrain'),
        (['own.pth', '--to', 'mmpretrain', '--force'], 'is also an input'),
        (['out.safetensors', '--answers', 'list.json'], 'no VQA head'),
        (['out.safetensors', '--tokenizer', 'vocab.txt'], 'needs no vocabulary'),
        (['own.pth/out.safetensors'], 'cannot be written'),
    ],
)
def test_bad_conversions_change_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    save(small_model(), tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert main(['convert', 'own.pth', *arguments]) == 2
    assert message in capsys.readouterr().err
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
