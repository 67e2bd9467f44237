"""What a run says when it does not suit its GPU or its data."""

import pytest
import torch

from tests.runs import NO_VALIDATION, write_config
from tests.support import PRETRAIN, ROOT
from vlc_mm import InputError
from vlc_mm.apis import evaluate, load_config, train
from vlc_mm.models import VLCEncoder

RETRIEVAL = ROOT / 'configs/vlc/vlc_tiny_retrieval_scenes.py'
FULL = 'CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 39.38 GiB'


@pytest.fixture
def full_gpu(monkeypatch):
    def run_out(*_, **__):
        raise torch.cuda.OutOfMemoryError(f'{FULL}. Of the allocated memory 35 GiB is allocated.')

    monkeypatch.setattr(VLCEncoder, 'fuse', run_out)


@pytest.mark.parametrize(
    ('options', 'remedy'),
    [
        # The loop takes 4 at once, since 7 does not divide the global batch.
        (dict(train_dataloader__batch_size=7), r'batch_size=2 \(it is 4\).*backbone.with_cp=True'),
        (dict(train_dataloader__batch_size=1, model__backbone__with_cp=True), 'a smaller model'),
        (dict(model__negatives=1), r'with_cp=True.*batch_size=\d+ .*fewer negatives'),
    ],
)
def test_training_out_of_memory_names_the_remedy(full_gpu, scenes, tmp_path, options, remedy):
    with pytest.raises(InputError, match=f'^{FULL}.*{remedy}'):
        train(load_config(write_config(tmp_path, scenes, **options, **NO_VALIDATION)))


@pytest.mark.parametrize(
    ('base', 'weights', 'remedy'),
    [(PRETRAIN, 'pretrain', 'test_dataloader.batch_size='), (RETRIEVAL, 'retrieval', 'once=32 ')],
)
def test_so_does_a_test(shelf, full_gpu, scenes, tmp_path, base, weights, remedy):
    with pytest.raises(InputError, match=remedy):
        evaluate(load_config(write_config(tmp_path, scenes, base)), shelf / f'{weights}.pth')


@pytest.mark.parametrize('updates', [900, 12_600])
def test_very_many_passes_are_warned_of_at_the_start(full_gpu, scenes, tmp_path, capsys, updates):
    config = write_config(tmp_path, scenes, train_cfg__max_iters=updates, **NO_VALIDATION)
    with pytest.raises(InputError, match='out of memory'):
        train(load_config(config))
    printed = capsys.readouterr().out
    assert ('makes 1,400 passes' in printed) == (updates == 12_600)
    assert ('vlc_base_pretrain_one_node.py' in printed) == (updates == 12_600)
