"""What users wrote against a release, and stored with it, still works."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx

from tests import exported
from tests.released import examples
from tests.released.surface import public_surface
from vlc_mm import apis
from vlc_mm.datasets.index import CaptionIndex
from vlc_mm.models import SelfRetrievalCaptioner, TopDownDecoder

HERE = Path(__file__).parent


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Works in a copy of the examples, and gives what the release computed from them."""
    with tarfile.open(HERE / 'examples_8a01c09.tar.xz') as archive:
        archive.extraction_filter = getattr(tarfile, 'data_filter', None)
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv('VLC_MM_CACHE', str(tmp_path / 'cache'))
    return json.loads(Path('expected.json').read_text())


def test_no_public_name_is_gone():
    released = set((HERE / 'surface_8a01c09.txt').read_text().splitlines())
    assert len(released) > 500
    assert sorted(released - public_surface()) == []


def test_checkpoints_and_the_search_index_give_what_they_gave(expected):
    def entries():
        with closing(sqlite3.connect('search.sqlite')) as database:
            return database.execute('SELECT id, encoding, name FROM photos').fetchall()

    before = entries()
    for name, values in examples.outputs().items():
        assert values == approx(expected[name], abs=1e-5), name
    assert entries() == before


@pytest.mark.parametrize('name', ['pretrain', 'grounding', 'retrieval', 'captioner'])
def test_a_run_resumes_to_the_same_weights(expected, capfd, name):
    apis.train(apis.load_config(f'{name}.py'), resume=f'{name}.ckpt')
    assert examples.checksums(f'{name}/iter_4.pth') == approx(expected[f'{name}_resumed'], abs=1e-3)
    assert ('0 shard(s) to compute' in capfd.readouterr().out) == (name == 'captioner')


def test_an_interrupted_retrieval_test_goes_on(expected, capfd):
    [progress] = Path().glob('*.progress')
    Path('retrieval').mkdir()
    progress.rename('retrieval' / progress)
    recalls = apis.evaluate(apis.load_config('retrieval.py'), 'retrieval.ckpt')
    assert '2 images are done' in capfd.readouterr().out
    assert recalls == approx(expected['recalls'])


def test_the_caption_index_opens(expected):
    index = CaptionIndex(Path('test_captions.index'))
    captions = json.loads(Path('data/annotations/captions_testA.json').read_text())['annotations']
    assert [index[row].text for row in range(len(index))] == [c['caption'] for c in captions]


def test_the_onnx_file_runs_from_its_metadata(expected):
    pytest.importorskip('onnxruntime')
    found = exported.run_exported('grounding.onnx', [examples.PHOTO], [examples.TEXT])
    assert np.ravel(found['affinity']) == approx(expected['affinity'], abs=1e-4)


def test_the_captioner_keeps_its_released_method_names():
    assert SelfRetrievalCaptioner.see is SelfRetrievalCaptioner.encode_images
    assert SelfRetrievalCaptioner.seeing_part is SelfRetrievalCaptioner.feature_extractor
    decoder = TopDownDecoder(in_channels=4, vocab_size=6, width=8).eval()
    step = decoder.reading(torch.randn(1, 3, 4), tokens_in_use=5, writing=False)
    log_probs, _ = step(torch.zeros(1, 1, dtype=torch.long), None)
    assert log_probs.shape == (1, 1, 5) and log_probs.isfinite().all()
