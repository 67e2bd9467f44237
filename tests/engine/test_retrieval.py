"""All-pairs scoring: exact, the same on any ranks, and resumable."""

import json

import pytest
import torch
from mmengine.dataset import default_collate
from mmpretrain.registry import DATASETS

import vlc_mm
from tests.runs import SGD, Job, weights, write_config
from tests.support import ROOT, as_flags
from vlc_mm import InputError
from vlc_mm.apis import evaluate, load_config, train

pytestmark = pytest.mark.slow

BASE = ROOT / 'configs/vlc/vlc_tiny_retrieval_scenes.py'
GALLERY = dict(ann_file='annotations/captions_train.json', indices=23)


def configure(folder, scenes, hooks=(), **options):
    settings = dict(test_dataloader__batch_size=2, test_dataloader__dataset=GALLERY)
    settings.update(val_dataloader__batch_size=1, test_cfg__pairs_at_once=40)
    return write_config(folder, scenes, BASE, hooks, **settings, **options)


@pytest.fixture(scope='module')
def trained(tmp_path_factory, scenes):
    folder = tmp_path_factory.mktemp('retrieval')
    config = load_config(configure(folder, scenes))
    train(config)
    evaluate(config, folder / 'iter_6.pth', str(folder / 'whole.json'))
    return folder / 'iter_6.pth', json.loads((folder / 'whole.json').read_text())


@pytest.mark.parametrize(('added', 'fusion_depth'), [(False, 4), (True, 4), (True, 2)])
def test_rankings_equal_scoring_each_pair_alone(
    trained, scenes, tmp_path, no_gradients, stems, added, fusion_depth
):
    options = dict(model__add_similarity=added, model__backbone__fusion_depth=fusion_depth)
    config = load_config(configure(tmp_path, scenes, **options))
    evaluate(config, trained[0], str(tmp_path / 'a.json'))
    if fusion_depth < 4:
        assert stems['image_stem'] == 23 and stems['text_stem'] <= 23 * 3
    results = json.loads((tmp_path / 'a.json').read_text())
    assert (results != trained[1]) == added
    model = vlc_mm.load_model(
        trained[0], add_similarity=added, backbone=dict(fusion_depth=fusion_depth)
    )
    gallery = DATASETS.build(config.test_dataloader.dataset)
    texts, rows = [text for image in results for text in image['texts']], []
    for index in range(23):
        samples = [gallery[index] for _ in texts]
        for sample, text in zip(samples, texts, strict=True):
            sample['data_samples'].text = text
        rows.append(torch.cat([s.pred_score for s in model.test_step(default_collate(samples))]))
    scores = torch.stack(rows)
    ranked_texts = torch.tensor([image['pred_texts'] for image in results])
    ranked_images = torch.tensor([top for image in results for top in image['pred_images']])
    torch.testing.assert_close(scores.gather(1, ranked_texts), scores.topk(10).values)
    torch.testing.assert_close(scores.T.gather(1, ranked_images), scores.T.topk(10).values)


@pytest.mark.parametrize(
    ('name', 'status', 'first', 'then'), [('SIGTERM', 75, 2, 1), ('SIGKILL', -9, 1, 3)]
)
def test_an_interrupted_run_resumes_to_the_same_result(
    trained, scenes, tmp_path, name, status, first, then
):
    checkpoint, whole = trained
    stop = dict(type='SignalWhileScoring', count=9, name=name)
    config = configure(tmp_path, scenes, [stop], test_cfg__save_interval=0)
    Job('test', config, checkpoint, ranks=first).ends_with(status)
    assert len([*tmp_path.glob('*.progress')]) == 1
    out = tmp_path / 'out.json'
    log = Job('test', configure(tmp_path, scenes), checkpoint, '--out', out, ranks=then).ends_with()
    assert f'{12 if first == 2 else 4} images are done' in log and 'eta: ' in log
    assert json.loads(out.read_text()) == whole
    assert not [*tmp_path.glob('*.progress')]


def test_progress_is_not_taken_for_other_weights_or_when_damaged(trained, scenes, tmp_path):
    checkpoint, whole = trained
    stopped = configure(tmp_path, scenes, [dict(type='SignalWhileScoring', count=3)])
    Job('test', stopped, checkpoint).ends_with(75)
    [progress], config = tmp_path.glob('*.progress'), configure(tmp_path, scenes)
    assert (
        'images are done' not in Job('test', config, checkpoint.with_name('iter_4.pth')).ends_with()
    )
    late = as_flags({'model.backbone.fusion_depth': 2})
    assert 'images are done' not in Job('test', config, checkpoint, *late).ends_with()
    config = configure(tmp_path, scenes)  # That run dumped its own settings over the file.
    progress.write_bytes(progress.read_bytes()[:-100])
    assert 'is damaged' in Job('test', config, checkpoint, '--out', tmp_path / 'a.json').ends_with()
    assert json.loads((tmp_path / 'a.json').read_text()) == whole


def test_a_signal_in_validation(scenes, tmp_path):
    stop = dict(type='SignalWhileScoring', count=2)
    Job('train', configure(tmp_path, scenes, [stop])).ends_with(75)
    log = Job('train', configure(tmp_path, scenes), '--resume').ends_with()
    assert '2 images are done' in log and 'image_recall_1' in log


def test_a_shortlist_keeps_scores_and_drops_pairs(trained, scenes, tmp_path):
    checkpoint, whole = trained
    config, results = configure(tmp_path, scenes), {}
    for size, ranks in ((69, 1), (10, 1), (10, 2)):
        flags = '--out', tmp_path / 'a.json', *as_flags({'test_cfg.shortlist': size})
        log = Job('test', config, checkpoint, *flags, ranks=ranks).ends_with()
        results[size, ranks] = json.loads((tmp_path / 'a.json').read_text())
        assert ('Scored 1587 of 1587' in log) == (size == 69)
    assert results[69, 1] == whole and results[10, 1] == results[10, 2] != whole


def test_the_contrastive_loss_is_the_same_on_two_ranks(scenes, tmp_path):
    options = dict(optim_wrapper__optimizer=SGD, model__backbone__drop_path_rate=0.0)
    options.update(model__hardest=False)  # The hardest are sought within a rank's batch.
    for ranks in (1, 2):
        config = configure(
            tmp_path / str(ranks), scenes, train_dataloader__batch_size=8 // ranks, **options
        )
        Job('train', config, '--no-validate', ranks=ranks).ends_with()
    torch.testing.assert_close(weights(tmp_path / '2'), weights(tmp_path / '1'), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(test_cfg__shortlist=5), 'Give 10 or more'),
        (
            dict(test_cfg__shortlist=10, model__contrastive_head=None, model__hardest=False),
            'shortlist=None',
        ),
        (dict(test_cfg=dict(_delete_=True)), 'needs rankings'),
    ],
)
def test_settings_that_cannot_work(trained, scenes, tmp_path, options, message):
    config = load_config(
        configure(tmp_path, scenes), {k.replace('__', '.'): v for k, v in options.items()}
    )
    with pytest.raises(InputError, match=message):
        evaluate(config, trained[0])
