import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.dataset import DefaultSampler, InfiniteSampler
from mmengine.optim import OptimWrapper

from tests.runs import NO_VALIDATION, logged, write_config
from tests.support import (
    GROUNDING,
    PRETRAIN,
    sample,
    scene_options,
    small_model,
)
from vlc_mm import InputError
from vlc_mm.apis import evaluate, load_config, train
from vlc_mm.checkpoints import read_checkpoint
from vlc_mm.engine import WarmupLinearLR
from vlc_mm.engine.batch_plan import split_batch
from vlc_mm.engine.sampler import EndlessBatchSampler
from vlc_mm.models import VLCPretraining

pytestmark = pytest.mark.slow

# SGD, because Adam would hide a wrongly scaled gradient.
SHORT = {
    'load_from': None,
    'train_cfg.max_iters': 4,
    'train_cfg.global_batch_size': 8,
    'train_dataloader.sampler.seed': 1,
    'default_hooks.checkpoint.interval': 2,
    'default_hooks.logger.interval': 1,
    'randomness.diff_rank_seed': False,
}
SGD = dict(_delete_=True, type='SGD', lr=0.5, momentum=0.9)


def run(scenes, folder, resume=None, **options):
    merged = {**SHORT, 'optim_wrapper.optimizer': SGD, 'work_dir': str(folder), **options}
    return train(load_config(GROUNDING, scene_options(scenes, **merged)), resume)


def weights(folder, update=4):
    return dict(read_checkpoint(str(folder / f'iter_{update}.pth'))['state_dict'])


@pytest.fixture(scope='module')
def whole(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp('whole')
    run(scenes, folder)
    return folder


def test_accumulating_changes_neither_updates_nor_schedule(scenes, whole, tmp_path):
    runner = run(scenes, tmp_path, **{'train_dataloader.batch_size': 3})
    assert (runner.train_loop.batch_size, runner.train_loop.accumulation_steps) == (2, 4)
    torch.testing.assert_close(weights(tmp_path), weights(whole))
    ours, theirs = (
        [(r['lr'], r['loss']) for r in logged(f) if 'lr' in r] for f in (tmp_path, whole)
    )
    assert [rate for rate, _ in ours] == [0.5, 0.375, 0.25, 0.125]
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)
    key = 'backbone.transformer.blocks.0.qkv.weight'
    assert (weights(whole, 2)[key] - weights(whole)[key]).abs().max() > 1e-4


def test_a_resumed_run_can_be_made_longer(scenes, whole, tmp_path):
    run(scenes, tmp_path, str(whole / 'iter_4.pth'), **{'train_cfg.max_iters': 5})
    assert [row['lr'] for row in logged(tmp_path) if 'lr' in row] == [pytest.approx(0.1)]


def test_validation_logs_each_loss_with_fixed_masks(scenes, tmp_path):
    options = {**SHORT, 'work_dir': str(tmp_path), 'train_cfg.val_interval': 2}
    config = load_config(PRETRAIN, scene_options(scenes, **options))
    train(config)
    last = logged(tmp_path)[-1]
    config.test_dataloader = {**config.val_dataloader, 'batch_size': 4}
    config.randomness.seed = 5
    scores = evaluate(config, tmp_path / 'iter_4.pth')
    assert set(scores) == {'mlm_loss', 'mlm_accuracy', 'mim_loss', 'itm_loss', 'itm_accuracy'}
    assert {key: last[key] for key in scores} == pytest.approx(scores, abs=1e-5)


def test_epochs_become_updates_and_the_rate_scales_with_the_global_batch(scenes, tmp_path):
    options = {
        'train_cfg.max_iters': None,
        'train_cfg.max_epochs': 0.5,
        'train_dataloader.batch_size': 2,
        'auto_scale_lr': dict(enable=True, base_batch_size=32),
    }
    runner = run(scenes, tmp_path, **options)
    assert runner.iter == -(-len(runner.train_dataloader.dataset) // 16)
    assert logged(tmp_path)[0]['lr'] == pytest.approx(0.5 * 8 / 32)


def test_batches_that_cannot_be_formed(scenes, tmp_path):
    assert split_batch(4096, 48, 8) == (32, 16)
    assert split_batch(16, 32, 4) == (4, 1)
    assert split_batch(4096, 32, 24) == (29, 6)
    with pytest.raises(InputError, match='leaves some of 6 ranks an empty step'):
        split_batch(4, 32, 6)
    with pytest.raises(InputError, match='global_batch_size'):
        run(scenes, tmp_path, **{'optim_wrapper.accumulative_counts': 3})


@pytest.mark.parametrize('sampler_type', [DefaultSampler, InfiniteSampler])
def test_skipping_equals_reading(sampler_type):
    def batches(skipped, count):
        stream = EndlessBatchSampler(sampler_type(range(10), seed=0), 4)
        stream.start = 4 * skipped
        return list(itertools.islice(stream, count))

    read = batches(0, 10)
    epochs = torch.tensor(read).view(4, 10)
    assert (epochs.sort().values == torch.arange(10)).all()
    assert len(epochs.unique(dim=0)) == 4
    assert all(batches(skipped, 2) == read[skipped : skipped + 2] for skipped in range(8))


def test_the_schedule_is_transformers_linear_one():
    from transformers import get_linear_schedule_with_warmup

    optimizers = [torch.optim.SGD([torch.zeros(1)], lr=1e-4) for _ in range(2)]
    ours = WarmupLinearLR(OptimWrapper(optimizers[0]), 0.1, end=200, by_epoch=False)
    rate = get_linear_schedule_with_warmup(optimizers[1], 20, 200).lr_lambdas[0]
    for update in range(200):
        # Theirs spends the first update at a rate of zero, so ours warms up one update ahead.
        assert ours.get_last_value() == [pytest.approx(1e-4 * rate(update + (update < 20)))]
        ours.optimizer.step()
        ours.step()


def test_a_run_with_no_seed_resumes_in_its_own_order(scenes, tmp_path):
    unseeded = {
        'randomness': dict(seed=None, diff_rank_seed=True),
        'train_dataloader.sampler.seed': None,
    }
    run(scenes, tmp_path / 'whole', **unseeded)
    run(scenes, tmp_path / 'resumed', str(tmp_path / 'whole/iter_2.pth'), **unseeded)
    torch.testing.assert_close(weights(tmp_path / 'resumed'), weights(tmp_path / 'whole'))


def test_a_schedule_in_epochs_ignores_accumulation(scenes, tmp_path):
    options = {
        'train_dataloader.dataset.indices': 16,
        'train_dataloader.batch_size': 2,
        'param_scheduler': [dict(type='MultiStepLR', milestones=[1], convert_to_iter_based=True)],
    }
    run(scenes, tmp_path, **options)
    rates = [row['lr'] for row in logged(tmp_path) if 'lr' in row]
    assert rates == pytest.approx([0.5, 0.5, 0.05, 0.05])
    options['param_scheduler'] = [dict(type='MultiStepLR', milestones=[1])]
    with pytest.raises(InputError, match='convert_to_iter_based'):
        run(scenes, tmp_path, **options)


def test_ema_and_the_best_checkpoint_keep_the_vocabulary(scenes, tmp_path):
    hooks = {
        'custom_hooks': [dict(type='EMAHook', momentum=0.5, update_buffers=True)],
        'default_hooks.checkpoint.save_best': 'mask_ciou',
    }
    config = run(scenes, tmp_path, **hooks).cfg
    validated = logged(tmp_path)[-1]['mask_ciou']
    config.test_dataloader, config.model.tokenizer = config.val_dataloader, 'absent.txt'
    scores = evaluate(config, tmp_path / 'best_mask_ciou_iter_4.pth')
    assert scores['mask_ciou'] == pytest.approx(validated)


def test_any_other_sampler_keeps_its_own_order_on_resume():
    class Backwards(DefaultSampler):
        def __iter__(self):
            return iter([(9 - index + self.epoch) % 10 for index in range(10)])

    stream = EndlessBatchSampler(Backwards(range(10)), 4)
    stream.start = 8
    assert next(iter(stream)) == [1, 0, 0, 9]


def test_phrases_weigh_the_same_however_an_update_is_split():
    model = small_model('VLCGrounding')
    box = torch.tensor([[2.0, 3, 20, 18]])
    samples = [
        sample('the red cat', gt_bboxes=box),
        sample('a blue dog on a mat', phrase_spans=[[0, 10]], phrase_bboxes=box),
    ]
    images = torch.randn(2, 3, 24, 32)
    whole = model.loss(images, samples)['loss_affinity']
    assert [model.count_targets([each]) for each in samples] == [1, 3]
    model.targets_per_batch = 2
    halves = [model.loss(images[[i]], [samples[i]])['loss_affinity'] for i in range(2)]
    torch.testing.assert_close(sum(halves) / 2, whole)


@given(st.integers(8, 60), st.integers(2, 9), st.integers(1, 4), st.integers(0, 99))
def test_the_ranks_together_take_one_stream(global_batch, most, ranks, start):
    size, steps = split_batch(global_batch, most, ranks)
    sampler, taken = DefaultSampler(range(23), seed=3), []
    for rank in range(ranks):
        stream = EndlessBatchSampler(sampler, size)
        vars(stream).update(rank=rank, ranks=ranks, accumulation_steps=steps, start=start)
        stream.global_batch_size = global_batch
        batches = list(itertools.islice(stream.iter_with_positions(), 2 * steps))
        assert all(0 < len(batch) <= size <= most for batch in batches)
        taken += [(position, index) for batch in batches for index, position in batch]
    whole = next(iter(EndlessBatchSampler(sampler, start + 2 * global_batch)))
    assert sorted(taken) == list(enumerate(whole))[start:]


def test_an_updates_targets_are_counted_during_the_one_before(scenes, tmp_path, monkeypatch):
    events = []
    for name, letter in (('count_targets', 'c'), ('loss', 'L')):

        def noted(*args, method=getattr(VLCPretraining, name), letter=letter):  # noqa: B008
            events.append(letter)
            return method(*args)

        monkeypatch.setattr(VLCPretraining, name, noted)
    train(load_config(write_config(tmp_path, scenes, train_cfg__max_iters=2, **NO_VALIDATION)))
    assert ''.join(events) == 'cc' + 'LcLc' + 'LL'
