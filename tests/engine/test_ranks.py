import json
import shutil
import subprocess
import sys

import pytest
import torch

from tests.runs import NO_VALIDATION, SGD, Job, assert_identical, logged, weights, write_config
from tests.support import GROUNDING, PRETRAIN, ROOT
from vlc_mm.apis import load_config
from vlc_mm.checkpoints import read_checkpoint

pytestmark = pytest.mark.slow

WITNESS = [dict(type='Witness')]


def witnessed(folder):
    return [json.loads(file.read_text()) for file in sorted(folder.glob('rank_*.json'))]


def trained(folder, scenes, ranks=1, resume=(), **options):
    config = write_config(folder, scenes, **{**NO_VALIDATION, **options})
    Job('train', config, *(['--resume', resume] if resume else ()), ranks=ranks).ends_with(0)
    assert logged(folder)[0]['step'] == (int(resume.stem[5:]) + 1 if resume else 1)
    return weights(folder)


def curve(folder):
    return [[row['lr'], row['loss'], row['loss_mlm']] for row in logged(folder)]


@pytest.fixture(scope='module')
def one_rank(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp('one_rank')
    trained(folder, scenes, optim_wrapper__optimizer=SGD, train_dataloader__batch_size=2)
    return folder


@pytest.mark.parametrize('with_cp', [False, True])
def test_two_ranks_equal_one_and_exchange_gradients_once(scenes, one_rank, tmp_path, with_cp):
    options = dict(optim_wrapper__optimizer=SGD, train_dataloader__batch_size=2, hooks=WITNESS)
    ours = trained(tmp_path, scenes, 2, model__backbone__with_cp=with_cp, **options)
    torch.testing.assert_close(ours, weights(one_rank))
    torch.testing.assert_close(curve(tmp_path), curve(one_rank), atol=1e-5, rtol=0)
    assert [rank['exchanges'] for rank in witnessed(tmp_path)] == [6, 6]
    key = 'backbone.transformer.blocks.0.qkv.weight'
    assert (weights(one_rank, 2)[key] - ours[key]).abs().max() > 1e-3


def test_no_split_of_an_update_reweighs_it_even_over_three_ranks(scenes, tmp_path):
    options = dict(optim_wrapper__optimizer=SGD, model__backbone__drop_path_rate=0)
    whole = trained(tmp_path / 'whole', scenes, train_dataloader__batch_size=8, **options)
    split = trained(tmp_path / 'split', scenes, 2, train_dataloader__batch_size=2, **options)
    torch.testing.assert_close(split, whole)
    start = tmp_path / 'whole/iter_2.pth'
    uneven = trained(
        tmp_path / 'uneven', scenes, 3, start, train_dataloader__batch_size=2, **options
    )
    torch.testing.assert_close(uneven, whole)
    expected = curve(tmp_path / 'whole')[2:]
    torch.testing.assert_close(curve(tmp_path / 'uneven'), expected, atol=1e-5, rtol=0)


def test_a_run_goes_on_with_another_number_of_ranks(scenes, one_rank, tmp_path):
    options = dict(optim_wrapper__optimizer=SGD, train_dataloader__batch_size=2)
    trained(tmp_path / 'two', scenes, 2, one_rank / 'iter_2.pth', **options)
    back = trained(tmp_path / 'one', scenes, 1, tmp_path / 'two/iter_4.pth', **options)
    torch.testing.assert_close(back, weights(one_rank))


def test_sharded_training_equals_plain_and_resumes_on_two_ranks_or_one(scenes, tmp_path):
    shipped = load_config(ROOT / 'configs/vlc/vlc_large_pretrain_sharded.py')
    sharded = dict(
        optim_wrapper={**shipped.optim_wrapper, 'dtype': 'float32', '_delete_': True},
        model_wrapper_cfg=shipped.model_wrapper_cfg,
        model__backbone__with_cp=shipped.model.backbone.with_cp,
    )
    optimizer = {**shipped.optim_wrapper.optimizer, 'type': 'FusedAdamW'}
    plain = {**sharded, 'optim_wrapper': {**sharded['optim_wrapper'], 'optimizer': optimizer}}
    folders = {name: tmp_path / name for name in ('plain', 'sharded', 'resumed', 'alone')}
    expected = trained(folders['plain'], scenes, 2, hooks=WITNESS, **plain)
    assert_identical(trained(folders['sharded'], scenes, 2, hooks=WITNESS, **sharded), expected)
    shares = [rank['moments'] for rank in witnessed(folders['sharded'])]
    assert sum(shares) == witnessed(folders['plain'])[0]['moments']
    assert max(shares) < 0.55 * sum(shares)

    start = folders['sharded'] / 'iter_2.pth'
    assert_identical(trained(folders['resumed'], scenes, 2, start, **sharded), expected)
    torch.testing.assert_close(trained(folders['alone'], scenes, 1, start, **sharded), expected)
    moments = [read_checkpoint(f'{f}/iter_6.pth')['optimizer']['state'] for f in folders.values()]
    for other in moments[1:]:
        torch.testing.assert_close(other, moments[0])


def test_one_ranks_non_finite_loss_skips_the_update_on_all(scenes, tmp_path):
    hooks = [dict(type='PoisonLoss', updates=[3, 4], rank=1), *WITNESS]
    final = trained(tmp_path, scenes, 2, hooks=hooks)
    assert_identical(weights(tmp_path, 4), weights(tmp_path, 2))
    assert all(tensor.isfinite().all() for tensor in final.values())
    assert len({rank['weights'] for rank in witnessed(tmp_path)}) == 1
    assert logged(tmp_path)[-1]['skipped_updates'] == 2


def test_ranks_that_share_no_work_folder_do_not_resume_apart(scenes, one_rank, tmp_path):
    config = write_config(tmp_path, scenes, optim_wrapper__optimizer=SGD)
    config.write_text(config.read_text() + "\nwork_dir = '{{$NODE_FOLDER:none}}'\n")
    (tmp_path / '0').mkdir()
    shutil.copy(one_rank / 'iter_2.pth', tmp_path / '0')
    job = Job(
        'train', config, '--resume', ranks=2, variables=lambda r: {'NODE_FOLDER': tmp_path / f'{r}'}
    )
    assert 'The ranks disagree' in job.ends_with(2)


@pytest.mark.parametrize('base', [GROUNDING, PRETRAIN], ids=['grounding', 'pretraining'])
def test_metrics_are_identical_on_one_two_and_three_ranks(scenes, tmp_path, base):
    trained(tmp_path, scenes, base=base)
    config, scores = write_config(tmp_path, scenes, base, test_dataloader__batch_size=4), []

    def own_disks(rank):
        (folder := tmp_path / f'node_{rank}').mkdir(exist_ok=True)
        return dict(TMPDIR=folder, PWD=folder)

    for ranks in (1, 2, 3):
        out = ('--out', tmp_path / f'{ranks}.json', '--out-item', 'metrics')
        Job(
            'test', config, tmp_path / 'iter_6.pth', *out, ranks=ranks, variables=own_disks
        ).ends_with(0)
        scores.append(json.loads((tmp_path / f'{ranks}.json').read_text()))
    for other in scores[1:]:
        for name, value in scores[0].items():
            # Other batches pad their texts otherwise. That moves a loss's last digits, and can tip
            # a pixel on a mask's edge.
            rounding = 1e-7 if 'loss' in name else 5e-5 if 'mask' in name else 0
            assert other[name] == pytest.approx(value, abs=rounding), name


@pytest.mark.extended
def test_the_scripts_join_two_nodes_and_pass_on_a_mistake(scenes, one_rank, tmp_path, monkeypatch):
    options = dict(optim_wrapper__optimizer=SGD, train_dataloader__batch_size=2, **NO_VALIDATION)
    config = write_config(tmp_path, scenes, **options)
    for name, value in dict(PYTHON=sys.executable, NNODES='2', PORT='14321').items():
        monkeypatch.setenv(name, value)
    nodes = []
    for node in range(2):
        monkeypatch.setenv('NODE_RANK', str(node))
        nodes.append(subprocess.Popen([ROOT / 'tools/dist_train.sh', config, '1']))
    assert [node.wait(240) for node in nodes] == [0, 0]
    torch.testing.assert_close(weights(tmp_path), weights(one_rank))

    for name in ('NNODES', 'PORT', 'NODE_RANK'):
        monkeypatch.delenv(name)
    command = [ROOT / 'tools/dist_test.sh', config, 'absent.pth', '2']
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert (done.returncode, done.stderr.count('error: The checkpoint absent.pth')) == (2, 2)
    assert 'Traceback' not in done.stderr
