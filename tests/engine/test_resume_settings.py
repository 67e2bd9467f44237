"""A setting that changed since the checkpoint takes effect, or is refused or warned of."""

import json
import shutil

import pytest
import torch

from tests.runs import NO_VALIDATION, write_config
from vlc_mm import InputError
from vlc_mm.apis import load_config, train
from vlc_mm.compat.pickles import load_pickle
from vlc_mm.engine.config_changes import compare_training
from vlc_mm.training.stages import train_stages

pytestmark = pytest.mark.slow
GROUPS = dict(NO_VALIDATION, optim_wrapper__paramwise_cfg=dict(_delete_=True, flat_decay_mult=0.0))
STEP = dict(_delete_=True, type='StepLR', step_size=1, gamma=0.5, by_epoch=False)


def run(folder, scenes, resume=None, **options):
    config = write_config(folder, scenes, **{**GROUPS, **options})
    return train(load_config(config), resume and str(resume))


@pytest.fixture(scope='module')
def trained(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp('trained')
    return folder, run(folder, scenes)


def moments(runner):
    state = runner.optim_wrapper.optimizer.state
    return {name: state[p]['exp_avg'] for name, p in runner.model.named_parameters() if p in state}


@pytest.mark.parametrize('decay', [0.5, 0.0])  # With none, the two groups become one.
def test_a_new_weight_decay_is_applied(trained, scenes, tmp_path, decay):
    folder, unchanged = trained
    changed = run(
        tmp_path, scenes, folder / 'iter_4.pth', optim_wrapper__optimizer__weight_decay=decay
    )
    groups = changed.optim_wrapper.optimizer.param_groups
    assert {group['weight_decay'] for group in groups} == {decay, 0.0}
    # AdamW multiplies a weight by 1 - lr * decay. The last two learning rates are 0.4 and 0.2 of
    # the peak, and the gradients barely differ.
    old, new = (r.model.backbone.transformer.blocks[0].fc1.weight for r in (unchanged, changed))
    shrinkage = 1 - (new * old).sum() / (old * old).sum()
    assert shrinkage.item() == pytest.approx(2e-3 * 0.6 * (decay - 0.01), rel=0.05)
    torch.testing.assert_close(moments(changed), moments(unchanged), atol=1e-3, rtol=0.01)


def test_new_groups_keep_each_parameters_state(trained, scenes, tmp_path):
    folder, unchanged = trained
    groups = dict(_delete_=True, custom_keys={'blocks.1': dict(lr_mult=0.1)})
    options = dict(optim_wrapper__paramwise_cfg=groups, optim_wrapper__optimizer__betas=(0.5, 0.9))
    changed = run(tmp_path, scenes, folder / 'iter_6.pth', **options)
    torch.testing.assert_close(moments(changed), moments(unchanged), atol=0, rtol=0)
    first, second = changed.optim_wrapper.optimizer.param_groups
    assert second['lr'] == pytest.approx(first['lr'] / 10) and first['betas'] == (0.5, 0.9)


def test_a_learning_rate_with_no_scheduler_is_applied(scenes, tmp_path):
    run(tmp_path, scenes, param_scheduler=None, train_cfg__max_iters=2)
    runner = run(tmp_path, scenes, 'auto', param_scheduler=None, optim_wrapper__optimizer__lr=0.1)
    assert {group['lr'] for group in runner.optim_wrapper.param_groups} == {0.1}


def test_a_stock_scheduler_keeps_its_state_and_says_so(scenes, tmp_path, capsys):
    run(tmp_path, scenes, param_scheduler=STEP, train_cfg__max_iters=2, param_scheduler__end=9)
    options = dict(param_scheduler=dict(STEP, gamma=0.9, end=9), optim_wrapper__optimizer__lr=0.1)
    runner = run(tmp_path, scenes, 'auto', **options)
    warning = 'optim_wrapper.optimizer.lr (was 0.002, now 0.1), param_scheduler.gamma (was 0.5'
    assert f'no effect: {warning}' in capsys.readouterr().out
    assert runner.optim_wrapper.param_groups[0]['lr'] == pytest.approx(2e-3 / 2**6)


def test_the_fused_kernel_is_chosen_by_the_resumed_run(trained, scenes, tmp_path):
    fused = trained[1].optim_wrapper.optimizer.defaults['fused']
    checkpoint = load_pickle(trained[0] / 'iter_4.pth')
    for group in checkpoint['optimizer']['param_groups']:
        group['fused'] = not fused  # As from another device, or another version of torch.
    torch.save(checkpoint, tmp_path / 'elsewhere.pth')
    runner = run(tmp_path, scenes, tmp_path / 'elsewhere.pth')
    assert {group['fused'] for group in runner.optim_wrapper.optimizer.param_groups} == {fused}


def test_another_optimizer_is_refused(trained, scenes, tmp_path):
    optimizer = dict(_delete_=True, type='SGD', lr=0.1)
    with pytest.raises(InputError, match=r"optimizer\.type \(was 'FusedAdamW', now 'SGD'\)"):
        run(tmp_path, scenes, trained[0], optim_wrapper__optimizer=optimizer)


@pytest.mark.parametrize('edited', [False, True])
def test_other_annotations_are_noticed_and_moved_ones_are_not(
    trained, scenes, tmp_path, capsys, edited
):
    moved = shutil.copytree(scenes, tmp_path / 'data')
    file = moved / 'annotations/captions_train.json'
    content = json.loads(file.read_text())
    if edited:
        content['annotations'][37]['caption'] = 'a red circle left of a red circle'
    file.write_text(json.dumps(content))
    run(tmp_path, moved, trained[0] / 'iter_4.pth')
    assert ('annotations are not those' in capsys.readouterr().out) == edited


def test_a_chain_notices_changes_to_a_finished_stage(scenes, tmp_path, capsys):
    def chain(**options):
        settings = {**NO_VALIDATION, 'train_cfg__max_iters': 2, **options}
        config = write_config(tmp_path, scenes, **settings)
        files = [shutil.copy(config, tmp_path / f'{name}.py') for name in ('first', 'last')]
        capsys.readouterr()
        return train_stages([load_config(file) for file in files], tmp_path / 'run')

    chain()
    with pytest.raises(InputError, match=r'first was finished.*lr \(was 0.002, now 0.1\).*last'):
        chain(optim_wrapper__optimizer__lr=0.1)
    assert chain(train_cfg__max_iters=3, train_dataloader__batch_size=2).endswith('iter_3.pth')
    assert 'settings: train_cfg.max_iters (was 2, now 3). It is used' in capsys.readouterr().out
    shutil.rmtree(tmp_path / 'run/first')
    chain(train_cfg__max_iters=3)
    assert 'last began from other weights' in capsys.readouterr().out


def test_lora_cannot_be_added_to_a_resumed_run(trained, scenes, tmp_path):
    with pytest.raises(InputError, match=r'trained without model\.backbone\.lora'):
        run(tmp_path, scenes, trained[0], model__backbone__lora=dict(rank=2))


def test_only_hooks_that_change_the_weights_count_as_a_change():
    logging, ema = (f'custom_hooks = [dict(type={name!r})]' for name in ('MyLog', 'EMAHook'))
    assert not compare_training('custom_hooks = []', logging)
    assert list(compare_training(logging, ema)) == ['custom_hooks.0.type']
