"""No rank is left waiting through long work, and a signal cuts that work short."""

from types import SimpleNamespace

import pytest

from tests.runs import Job, write_config
from tests.support import ROOT
from vlc_mm import heartbeat
from vlc_mm.engine.digests import compute_images_digest
from vlc_mm.engine.feature_cache import fill_feature_store

QUICK_BEATS = dict(type='QuickBeats')


@pytest.mark.slow
def test_a_signal_ends_a_metric_that_would_take_for_ever(scenes, tmp_path):
    """Only the idle rank is signalled, so it must be in touch with the one that computes."""
    hooks = [QUICK_BEATS, dict(type='EndlessMetric')]
    config = write_config(tmp_path, scenes, hooks=hooks, train_cfg__max_iters=1)
    assert 'Stopped by a signal after update 1' in Job('train', config, ranks=2).ends_with(75)


@pytest.mark.slow
def test_a_signal_cuts_a_long_round_of_retrieval_short(scenes, shelf, tmp_path):
    base = ROOT / 'configs/vlc/vlc_tiny_retrieval_scenes.py'
    hooks = [QUICK_BEATS, dict(type='SignalWhileScoring', count=2)]
    config = write_config(tmp_path, scenes, base, hooks, test_dataloader__batch_size=100)
    printed = Job('test', config, shelf / 'retrieval.pth', ranks=2).ends_with(75)
    assert 'Run the same command again' in printed


@pytest.mark.slow
def test_no_rank_of_a_test_runs_far_ahead(scenes, shelf, tmp_path):
    data = dict(batch_size=1, dataset=dict(ann_file='annotations/captions_train.json', indices=48))
    config = write_config(tmp_path, scenes, hooks=[dict(type='Straggle')], test_dataloader=data)
    Job('test', config, shelf / 'pretrain.pth', ranks=2).ends_with(0)
    assert int((tmp_path / 'lead').read_text()) == 19


def test_a_signal_cuts_the_scan_for_a_feature_cache_short(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, 'BEAT_SECONDS', 0)
    scanned = []

    def digest(rows):
        scanned.append(rows)
        return compute_images_digest([dict(img_path=f'{row}.jpg') for row in rows])

    token = heartbeat.signal_source.set(lambda: len(scanned) > 1)
    try:
        with pytest.raises(heartbeat.Preempted):
            fill_feature_store(
                SimpleNamespace(rank=0), tmp_path, 10_000, items='images', setting='folder',
                encoder_digest=str, shard_digest=digest, compute=iter,
            )  # fmt: skip
    finally:
        heartbeat.signal_source.reset(token)
    assert len(scanned) == 2
