"""The threshold that validation chooses reaches every checkpoint, and follows the training data."""

import pytest

import vlc_mm
from tests.runs import assert_identical, logged, weights
from tests.support import GROUNDING, ROOT
from vlc_mm import apis

pytestmark = pytest.mark.slow
MULTI = ROOT / 'configs/vlc/vlc_tiny_grounding_multi_scenes.py'


def configure(file, scenes, folder, **options):
    settings = {
        'data_root': str(scenes),
        'work_dir': folder,
        'load_from': 'pretrain.pth',
        'model.backbone.arch': 'tiny',
        'train_cfg': dict(max_iters=4, global_batch_size=8, val_interval=2),
        'default_hooks.checkpoint.interval': 2,
    }
    return apis.load_config(file, settings | options)


def test_from_validation_to_a_converted_model_and_on_to_single_boxes(desk, scenes, command):
    apis.train(configure(MULTI, scenes, 'run'))
    first, last = (row['min_score'] for row in logged(desk / 'run') if 'min_score' in row)
    assert len({0.5, first, last}) == 3
    command('convert run folder')
    for source in ('run', 'folder'):
        model = vlc_mm.load_model(source)
        assert (model.min_score, model.knows_absence) == (pytest.approx(last), True)
    assert apis.evaluate(configure(MULTI, scenes, 'test'), 'run')['min_score'] == model.min_score

    apis.train(configure(MULTI, scenes, 'resumed'), 'run/iter_2.pth')
    assert_identical(weights(desk / 'resumed', 4), weights(desk / 'run', 4))

    single = apis.train(configure(GROUNDING, scenes, 'single', load_from='run')).model
    assert (single.min_score, single.knows_absence) == (None, False)


def test_the_best_checkpoint_has_its_own_threshold_under_ema(desk, scenes):
    options = {'default_hooks.checkpoint.save_best': 'f1', 'custom_hooks': [dict(type='EMAHook')]}
    apis.train(configure(MULTI, scenes, 'run', **options))
    chosen = {row['step']: row['min_score'] for row in logged(desk / 'run') if 'min_score' in row}
    [best] = desk.glob('run/best_f1_*.pth')
    step = int(best.stem.rpartition('_')[2])
    assert vlc_mm.load_model(str(best)).min_score == pytest.approx(chosen[step])
    assert vlc_mm.load_model('run/iter_4.pth').min_score == pytest.approx(chosen[4])
