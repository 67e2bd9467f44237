import argparse
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.logging import HistoryBuffer

from vlc_mm import InputError
from vlc_mm.compat.pickles import load_pickle
from vlc_mm.models import VLCBackbone


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


WRITERS = {
    'pickle 2': lambda value, path: path.write_bytes(pickle.dumps(value, 2)),
    'pickle 5': lambda value, path: path.write_bytes(pickle.dumps(value, 5)),
    'torch': torch.save,
    'old torch': lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize('write', WRITERS.values(), ids=WRITERS)
def test_code_never_runs(tmp_path, write):
    marker, file = tmp_path / 'marker', tmp_path / 'file.pth'
    for payload in (Calls(open, str(marker), 'w'), Calls(Path.touch, marker)):
        write({'weights': payload}, file)
        with pytest.raises(InputError, match=r'file\.pth holds .*could run code'):
            load_pickle(file)
        assert not marker.exists()


@pytest.mark.parametrize('write', WRITERS.values(), ids=WRITERS)
def test_plain_data_loads(tmp_path, write):
    value = dict(
        args=argparse.Namespace(lr=0.1), array=np.arange(3), log=HistoryBuffer([1.0, 3.0], [1, 1])
    )
    write(value, tmp_path / 'file')
    loaded = load_pickle(tmp_path / 'file')
    assert (loaded['args'].lr, loaded['array'].tolist(), loaded['log'].mean()) == (
        0.1,
        [0, 1, 2],
        2,
    )


def test_python_2_strings(tmp_path):
    (tmp_path / 'refs.p').write_bytes(b"(lp0\nS'caf\\xc3\\xa9'\np1\na.")
    assert load_pickle(tmp_path / 'refs.p') == ['café']


def test_torchscript_is_refused(tmp_path):
    torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(str(tmp_path / 'script.pt'))
    with pytest.raises(InputError, match='TorchScript'):
        load_pickle(tmp_path / 'script.pt')


@pytest.mark.parametrize('kept', [0, 10, 700])
def test_a_cut_file_is_named(tmp_path, kept):
    file = tmp_path / 'cut.pth'
    torch.save({'weight': torch.ones(500)}, file)
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(InputError, match=r'cut\.pth'):
        load_pickle(file)


@pytest.mark.parametrize('source', ['s3://bucket/a.pth', 'torchvision://resnet18', 'mmcls://vgg11'])
def test_mmengines_other_sources_run_no_code_either(tmp_path, monkeypatch, source):
    from mmengine.runner import checkpoint

    from vlc_mm.checkpoints import io

    marker, file = tmp_path / 'marker', tmp_path / 'file.pth'
    store = argparse.Namespace(get=lambda name: file.read_bytes())
    monkeypatch.setattr(checkpoint, 'get_file_backend', lambda *a, **k: store)
    monkeypatch.setattr(io, 'download', lambda url: file)
    torch.save({'state_dict': {'backbone.a': torch.ones(1)}, 'meta': {'config': 'code'}}, file)
    model = VLCBackbone(arch=dict(width=8, depth=1, heads=1, mlp_width=8))
    monkeypatch.setattr(checkpoint, 'load_state_dict', lambda *args: None)
    assert not checkpoint.load_checkpoint(model, source).get('meta')
    torch.save({'state_dict': Calls(Path.touch, marker)}, file)
    with pytest.raises(InputError, match='could run code'):
        checkpoint.load_checkpoint(model, source)
    assert not marker.exists()
