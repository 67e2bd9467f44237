"""The captioner's stages as whole runs."""

import json
import re
import shutil
import weakref
from itertools import pairwise

import pytest
import torch
from mmengine.runner import load_checkpoint
from mmpretrain.registry import DATASETS, MODELS

import vlc_mm
from tests.runs import NO_VALIDATION, SGD, Job, assert_identical, logged, weights
from tests.support import ARCH, ROOT, as_flags, small_model
from vlc_mm import InputError
from vlc_mm.apis import convert, evaluate, load_config, train
from vlc_mm.captioning.vocabulary import split_caption
from vlc_mm.cli import main
from vlc_mm.datasets import CaptioningDataset
from vlc_mm.datasets.images import ByteRange
from vlc_mm.datasets.scenes import write_captioned_scenes
from vlc_mm.engine.digests import compute_images_digest
from vlc_mm.evaluation import CaptionMetric, SelfRetrievalMetric
from vlc_mm.training.stages import list_stage_files, train_stages

pytestmark = pytest.mark.slow

FOLDER = ROOT / 'configs/self_retrieval'
FROZEN, WHOLE, MLE, REINFORCE = sorted(FOLDER.glob('tiny_scenes_[1-4]*.py'))
SHORT = {'train_cfg.max_iters': 4, 'train_cfg.max_epochs': None, 'train_cfg.global_batch_size': 8}
SHORT['default_hooks.logger.interval'] = 2
SHORT.update({'model.reward.pool_size': 8, 'default_hooks.checkpoint.interval': 2})


@pytest.fixture(scope='module')
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp('captioned')
    write_captioned_scenes(root, dict(train=40, val=6, test=9, unlabelled=300))
    return root


@pytest.fixture(scope='module')
def chained(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp('chain')
    flags = as_flags(dict(SHORT, data_root=data))
    assert main(['train', str(REINFORCE), '--chain', '--work-dir', str(folder), *flags]) == 0
    return {file: folder / file.stem / 'iter_4.pth' for file in (FROZEN, WHOLE, MLE, REINFORCE)}


def make_config(file, folder, data, start=None, **options):
    options = {key.replace('__', '.'): value for key, value in options.items()}
    options.update(data_root=str(data), work_dir=str(folder), load_from=start and str(start))
    config = load_config(file, json.loads(json.dumps({**SHORT, **options})))
    config.custom_imports.imports.append('tests.hooks')
    folder.mkdir(parents=True, exist_ok=True)
    config.dump(folder / 'config.py')
    return config


def test_each_stage_trains_its_own_parts(chained):
    states = [weights(file.parent, 4) for file in chained.values()]
    changed = [
        {key.split('.')[0] for key in after if not torch.equal(before[key], after[key])}
        for before, after in pairwise(states)
    ]
    assert [parts - {'_extra_state'} for parts in changed] == [
        {'image_encoder', 'retriever'},
        {'decoder'},
        {'decoder'},
    ]
    assert {'reward_cider', 'reward_retrieval', 'bad_endings'} <= {
        *logged(chained[REINFORCE].parent)[0]
    }


def test_an_interrupted_chain_resumes_to_the_same_weights(chained, data, tmp_path):
    last = tmp_path / 'last.py'
    last.write_text(
        f'_base_ = {str(REINFORCE)!r}\n'
        "custom_imports = dict(imports=['vlc_mm.registry', 'tests.hooks'])\n"
        "custom_hooks = [dict(type='SignalSelf', update=3)]\n"
    )
    flags = '--chain', '--work-dir', tmp_path, *as_flags(dict(SHORT, data_root=data))
    Job('train', last, *flags).ends_with(75)
    log = Job('train', last, *flags).ends_with()
    assert re.findall(r'Updates: 4 \((\d) done', log) == ['3']
    assert re.findall(r'(\d+) shard\(s\) to compute', log) == ['0', '0']
    assert_identical(weights(tmp_path / 'last', 4), weights(chained[REINFORCE].parent, 4))


@pytest.mark.parametrize(
    ('file', 'before', 'batch_size'), [(WHOLE, FROZEN, 4), (MLE, WHOLE, 2), (REINFORCE, MLE, 1)]
)
def test_two_ranks_equal_one(chained, data, tmp_path, file, before, batch_size):
    """In REINFORCE, a pool of 8 images then spans both ranks and two accumulation steps."""
    options = dict(NO_VALIDATION, optim_wrapper__optimizer=SGD, model__decoder__drop_rate=0.0)
    options.update(model__scheduled_sampling=0.0, model__reward__alpha=30.0)
    for ranks, size in ((1, 8), (2, batch_size)):
        folder = tmp_path / str(ranks) / 'run'
        make_config(
            file, folder, data, chained[before], train_dataloader__batch_size=size, **options
        )
        Job('train', folder / 'config.py', ranks=ranks).ends_with()
    one, two = weights(tmp_path / '1/run', 4), weights(tmp_path / '2/run', 4)
    torch.testing.assert_close(two, one, atol=2e-5, rtol=0)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(weights(tmp_path / '1/run', 2), one, atol=2e-4, rtol=0)


@pytest.mark.parametrize(('update', 'stage'), [(4, 'train'), (0, 'cache')])
def test_a_signal_at_either_end_of_a_stage_stops_the_chain(data, tmp_path, update, stage):
    hooks = [dict(type='SignalSelf', update=update, stage=stage), dict(type='SignalWhileLeaving')]
    hooks[0].update(priority='HIGHEST')
    make_config(FROZEN, tmp_path, data, custom_hooks=hooks, **NO_VALIDATION)
    last = tmp_path / 'last.py'
    last.write_text("_base_ = './config.py'\nprevious_stage = 'config.py'")
    Job('train', last, '--chain').ends_with(75)
    assert (tmp_path / 'config/finished').exists() == (stage == 'train')
    assert bool([*tmp_path.rglob('*.npy')]) == (stage == 'train')
    assert not (tmp_path / 'last').exists()


def test_chains_do_not_share_an_out_dir(data, tmp_path):
    config = make_config(FROZEN, tmp_path, data, default_hooks__checkpoint__out_dir=str(tmp_path))
    assert train_stages([config], tmp_path / 'x/a') != train_stages([config], tmp_path / 'x/b')


def test_other_images_under_the_same_names_get_other_shards(tmp_path):
    (tmp_path / 'a.tar').write_bytes(b'abcd')
    ranges = [ByteRange(str(tmp_path / 'a.tar'), offset, 2) for offset in (0, 2)]
    stored = [dict(img_path='0.png', img_stored=source) for source in [*ranges, b'ef', b'ab']]
    names = [compute_images_digest([record]) for record in stored]
    assert len(set(names)) == 3 and names[0] == names[3]


def test_cached_features_change_only_the_rounding(chained, data, tmp_path):
    states = []
    for cache in ('cache', None):
        options = dict(optim_wrapper__optimizer=SGD, default_hooks__captioning__feature_cache=cache)
        train(make_config(MLE, tmp_path, data, chained[WHOLE], **options))
        states.append(weights(tmp_path, 4))
    torch.testing.assert_close(*states, atol=1e-4, rtol=0)


def test_mle_centres_features_on_the_training_images_and_reinforce_keeps_that(
    chained, data, tmp_path
):
    options = dict(NO_VALIDATION, model__decoder__centre_features=True)
    runner = train(make_config(MLE, tmp_path / 'mle', data, chained[WHOLE], **options))
    dataset = runner.train_dataloader.dataset
    features = torch.cat([dataset.load_input(row, False) for row in range(len(dataset))]).float()
    expected = torch.nn.functional.layer_norm(features, features.shape[1:]).mean(dim=0)
    torch.testing.assert_close(runner.model.decoder.feature_mean, expected)
    train(make_config(REINFORCE, tmp_path / 'next', data, tmp_path / 'mle', **options))
    assert_identical(*(weights(tmp_path / f, 4)['decoder.feature_mean'] for f in ('mle', 'next')))
    with pytest.raises(InputError, match=r'does not fit this model at decoder\.feature_mean'):
        train(make_config(REINFORCE, tmp_path / 'uncentred', data, chained[MLE], **options))


def test_mined_negatives_fall_in_the_stated_range(chained, data, tmp_path, capsys, no_gradients):
    shutil.copytree(data, root := tmp_path / 'data')
    (root / 'unlabelled/broken.png').write_text('no image')
    (root / 'images/train_3.png').write_text('no image')
    options = dict(default_hooks__captioning__feature_cache=None, train_cfg__max_iters=5)
    with torch.enable_grad():
        runner = train(make_config(REINFORCE, tmp_path / 'run', root, chained[MLE], **options))
    log, model, dataset = capsys.readouterr().out, runner.model, runner.train_dataloader.dataset
    assert 'ranks 3 to 30 of 300 unlabelled images, scaled down from (100, 1000)' in log
    assert '1 unlabelled image(s) cannot be read' in log and 'train_3.png, which' in log
    images = torch.stack([dataset.load_input(row, True) for row in range(1, 301)])
    pool = model.encode_images(model.data_preprocessor({'inputs': images})['images'])[1]
    for index, negatives in enumerate(dataset.negatives):
        similarities = (
            model.embed_captions([*map(split_caption, dataset.get_texts(index))]) @ pool.T
        )
        for column, negative in enumerate(negatives):
            scores = similarities[column % 5]
            best, worst = ((scores > scores[negative - 1] + gap).sum() for gap in (1e-6, -1e-6))
            assert best + 1 <= 30 and worst >= 3


def test_labelled_images_are_never_taken_as_unlabelled(chained, data, tmp_path):
    options = dict(train_dataloader__dataset__unlabelled=str(tmp_path / 'link'))
    (tmp_path / 'link').symlink_to(data / 'images')
    runner = train(make_config(REINFORCE, tmp_path / 'a', data, chained[MLE], **options))
    assert runner.train_dataloader.dataset.count_images(unlabelled=True) == 6 + 9


def test_a_checkpoint_alone_writes_the_same_captions(chained, data, tmp_path, capsys):
    options = dict(test_evaluator=[dict(type='CaptionMetric', submission='captions.json')])
    config = make_config(REINFORCE, tmp_path, data, **options)
    convert(chained[REINFORCE], tmp_path / 'a.safetensors')
    scores = evaluate(config, tmp_path / 'a.safetensors')
    written = json.loads((tmp_path / 'captions.json').read_text())
    model, dataset = vlc_mm.load_model(tmp_path / 'a.safetensors'), config.test_dataloader.dataset
    item = DATASETS.build(dataset)[2]
    [prediction] = model.test_step({key: [value] for key, value in item.items()})
    assert written[2] == dict(image_id='test_2.png', caption=prediction.pred_caption)

    rows = [line.split(',') for line in (data / 'test.csv').read_text().splitlines()[1:]]
    (tmp_path / 'r.json').write_text(json.dumps([dict(image_id=i, caption=c) for i, c in rows]))
    capsys.readouterr()
    main(['score-captions', str(tmp_path / 'captions.json'), str(tmp_path / 'r.json'), '--json'])
    assert json.loads(capsys.readouterr().out).items() <= scores.items()


def test_uniqueness_novelty_and_recall(data):
    dataset = CaptioningDataset('test.csv', str(data), 'images', train_file='train.csv')
    metric = CaptionMetric()
    captions = ['a shape and a shape'] * 2 + ['new words', 'a shape and a']
    metric.dataset_meta = dataset.metainfo
    metric.process(None, [dict(pred_caption=text, gt_caption=['x']) for text in captions])
    scores = metric.evaluate(4)
    assert [scores[k] for k in ('uniqueness', 'novelty', 'bad_ending_rate')] == [0.75, 0.5, 0.25]

    metric, images = SelfRetrievalMetric(), torch.eye(8)
    captions = [images[:1], images[:1], *[torch.ones(1, 8)] * 6]  # Ranks 0, 1, and by ties 2 to 7.
    pairs = zip(images, captions, strict=True)
    metric.process(None, [dict(image_embedding=i, caption_embedding=c) for i, c in pairs])
    assert metric.evaluate(8) == dict(recall_1=1 / 8, recall_5=5 / 8, recall_10=1)


@pytest.fixture
def vlc(tmp_path):
    model = small_model('VLCRetrieval', backbone=dict(img_size=32), contrastive_head=dict(width=8))
    torch.save(model.state_dict(), tmp_path / 'vlc.pth')
    stored = {key: model.arguments[key] for key in ('backbone', 'contrastive_head')}
    return dict(_delete_=True, model=stored, pretrained=str(tmp_path / 'vlc.pth'))


def test_vlc_as_both_parts(data, tmp_path, vlc):
    options = dict(model__vocab_size=32, model__decoder__width=16, image_size=32)
    options.update(model__retriever=dict(vlc, type='VLCRetriever'), **NO_VALIDATION)
    options.update(
        train_dataloader__num_workers=0, train_dataloader__dataset__unlabelled='unlabelled'
    )
    options.update(train_dataloader__dataset__ann_file='train.csv')
    options.update(train_dataloader__dataset__data_prefix='images')
    files = list_stage_files(str(FOLDER / 'vlc_coco_2_reinforce.py'))
    last = train_stages([make_config(f, tmp_path, data, **options) for f in files], tmp_path)
    original = torch.load(vlc['pretrained'])['backbone.patch_embed.positions']
    (tmp_path / 'vlc.pth').unlink()
    model = vlc_mm.load_model(last)
    assert model.trained_stages == ['mle', 'reinforce'] and model.image_encoder is None
    assert torch.equal(model.retriever.model.backbone.patch_embed.positions, original)
    assert model.embed_captions([['red', 'cat']]).shape == (1, 8)


def test_either_part_alone_can_be_a_vlc(chained, data, tmp_path, vlc):
    swapped = dict(model__retriever=dict(vlc, type='VLCRetriever'))
    model = train(make_config(REINFORCE, tmp_path / 'a', data, chained[MLE], **swapped)).model
    assert model.retriever.model.load_report.new == []
    # A test takes the named retriever too, also in place of one of the same shape.
    other = small_model('VLCRetrieval', **vlc['model'])
    torch.save(other.state_dict(), vlc['pretrained'])
    for start in (chained[MLE], tmp_path / 'a/iter_4.pth'):
        model = MODELS.build(make_config(MLE, tmp_path / 'b', data, **swapped).model)
        load_checkpoint(model, str(start))
        assert_identical(model.retriever.model.backbone.state_dict(), other.backbone.state_dict())
    encoder = dict(vlc, type='VLCFeatures', model=dict(backbone=vlc['model']['backbone']))
    configs = [
        make_config(f, tmp_path, data, model__image_encoder=encoder) for f in (FROZEN, WHOLE)
    ]
    model = vlc_mm.load_model(train_stages(configs, tmp_path))
    assert model.image_encoder.model.backbone.arch == ARCH


@pytest.mark.parametrize(
    ('file', 'start', 'options', 'message'),
    [
        (WHOLE, None, {}, "stage 'retrieval_frozen'.*--chain"),
        (REINFORCE, WHOLE, {}, r"iter_4\.pth has not been through the stage 'mle'"),
        (MLE, WHOLE, dict(model__decoder__width=8), 'does not fit this model at decoder'),
        (FROZEN, None, dict(train_dataloader__batch_size=1), 'only the 1 image'),
        (FROZEN, None, dict(model__vocab_size=5), r'Raise model\.vocab_size'),
        (REINFORCE, MLE, dict(model__reward__pool_size=5), 'do not divide into pools of 5'),
        (REINFORCE, MLE, dict(train_dataloader__dataset__unlabelled='x'), 'no unlabelled images'),
        (REINFORCE, MLE, dict(model__reward__baseline='others'), 'This baseline needs 2'),
    ],
)
def test_a_stage_that_cannot_start(chained, data, tmp_path, file, start, options, message):
    with pytest.raises(InputError, match=message):
        train(make_config(file, tmp_path / 'a', data, chained.get(start), **options))


def test_weights_that_cannot_caption(chained, data, tmp_path, vlc):
    config = make_config(MLE, tmp_path, data)
    with pytest.raises(InputError, match="has not been through the stage 'mle'"):
        evaluate(config, chained[WHOLE])
    with pytest.raises(InputError, match=r"vlc\.pth is not a captioner's checkpoint"):
        evaluate(config, vlc['pretrained'])


def test_a_chain_keeps_one_stage_in_memory(data, tmp_path, monkeypatch):
    models, alive = [], []

    def train_and_watch(config, resume):
        alive.append(sum(model() is not None for model in models))
        runner = train(config, resume)
        models.append(weakref.ref(runner.model))
        return runner

    monkeypatch.setattr('vlc_mm.training.stages.train', train_and_watch)
    options = dict(train_cfg__max_iters=1, **NO_VALIDATION)
    train_stages([make_config(f, tmp_path, data, **options) for f in (FROZEN, WHOLE)], tmp_path)
    assert alive == [0, 0]
