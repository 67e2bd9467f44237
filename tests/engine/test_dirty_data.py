import json
import random
import shutil

import pytest
import torch

from tests.runs import NO_VALIDATION, Job, assert_identical, logged, weights, write_config
from tests.support import GROUNDING
from vlc_mm import InputError
from vlc_mm.apis import evaluate, load_config, train
from vlc_mm.checkpoints import read_checkpoint
from vlc_mm.cli import main

pytestmark = pytest.mark.slow

DAMAGE = (
    lambda path: path.unlink(),
    lambda path: path.write_bytes(b''),
    lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4]),
    lambda path: path.write_text('<html>404</html>'),
)


def spoil(paths):
    for index, path in enumerate(paths):
        DAMAGE[index % len(DAMAGE)](path)
    return sorted(map(str, paths))


def listed(folder):
    lines = (folder / 'skipped_images.tsv').read_text().splitlines()
    return sorted(line.split('\t')[0] for line in lines)


@pytest.mark.extended
def test_flickr8k_with_a_twentieth_broken_lists_exactly_those(real_data, scenes, tmp_path, capsys):
    data = shutil.copytree(
        real_data / 'flickr8k-mini', tmp_path / 'data', copy_function=shutil.copyfile
    )
    for folder in (data, data / 'images'):
        folder.chmod(0o755)
    names = sorted(
        {line.split(',')[0] for line in (data / 'train.csv').read_text().split('\n')[1:-1]}
    )
    broken = spoil([data / 'images' / name for name in random.Random(0).sample(names, 29)])
    dataset = dict(ann_file='train.csv', data_root=str(data), data_prefix='images')
    config = write_config(
        tmp_path / 'run',
        scenes,
        train_dataloader=dict(dataset=dataset, num_workers=1, batch_size=25),
        train_cfg=dict(global_batch_size=100, max_iters=29),
        default_hooks__checkpoint__interval=15,
        **NO_VALIDATION,
    )
    assert '29 unreadable image(s) were skipped' in Job('train', config, ranks=2).ends_with(0)
    assert listed(tmp_path / 'run') == broken
    assert logged(tmp_path / 'run')[-1]['skipped_images'] >= 29 * 5

    assert main(['check-data', str(data / 'train.csv'), '--json']) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report['samples'], report['images']) == (2900, 580)
    assert sorted(problem.split()[2] for problem in report['problems']) == broken


@pytest.fixture
def own_scenes(scenes, tmp_path):
    return shutil.copytree(scenes, tmp_path / 'scenes')


def test_substitutes_and_the_list_survive_a_resume(own_scenes, tmp_path):
    broken = spoil(sorted(own_scenes.glob('train2014/*'))[:4])
    options = dict(base=GROUNDING, train_cfg__global_batch_size=64, train_dataloader__batch_size=64)
    config = load_config(write_config(tmp_path / 'run', own_scenes, **options))
    config.train_cfg.max_skipped_images = 0.5
    train(config)
    whole, count = weights(tmp_path / 'run'), logged(tmp_path / 'run')[-2]['skipped_images']
    resumed = Job('train', tmp_path / 'run/config.py', '--resume', tmp_path / 'run/iter_4.pth')
    assert 'resumed epoch: 0, iter: 4' in resumed.ends_with(0)
    assert_identical(weights(tmp_path / 'run'), whole)
    assert logged(tmp_path / 'run')[-2]['skipped_images'] == count
    assert listed(tmp_path / 'run') == broken


def test_above_the_ceiling_even_a_long_run_saves_and_stops(own_scenes, tmp_path):
    config = load_config(write_config(tmp_path, own_scenes, **NO_VALIDATION))
    train(config)
    aged = read_checkpoint(str(tmp_path / 'iter_6.pth'))
    aged['message_hub']['runtime_info']['vlc_mm_loop'].update(position=10**9)
    torch.save(aged, tmp_path / 'iter_6.pth')
    spoil(sorted(own_scenes.glob('train2014/*'))[:12])
    config.train_cfg.max_iters, config.resume = 100, True
    with pytest.raises(InputError, match=r'draws met an unreadable image.*skipped_images\.tsv'):
        train(config)
    last = logged(tmp_path)[-1]
    assert 100 < last['skipped_images'] < 130
    assert (tmp_path / f'iter_{last["step"]}.pth').exists()


@pytest.mark.parametrize('damage', range(len(DAMAGE)))
def test_evaluation_stops_at_a_broken_image_after_saving(own_scenes, tmp_path, damage):
    DAMAGE[damage](own_scenes / 'train2014/COCO_train2014_000000000026.jpg')
    options = dict(default_hooks__checkpoint__interval=100, train_cfg__val_interval=3)
    config = load_config(write_config(tmp_path, own_scenes, **options))
    with pytest.raises(InputError, match=r'000000000026\.jpg'):
        train(config)
    config.test_dataloader = config.val_dataloader
    with pytest.raises(InputError, match=r'000000000026\.jpg'):
        evaluate(config, tmp_path / 'iter_3.pth')
