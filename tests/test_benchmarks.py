"""The benchmark runs, and its sides agree. No time is asserted."""

import json
import subprocess
import sys

import pytest
import torch

from tests.support import ROOT

pytestmark = pytest.mark.slow


def speed(*flags):
    command = [sys.executable, ROOT / 'tools/benchmarks/speed.py', *flags]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.skipif(torch.__version__ < '2.4', reason='its profiler tells no times of allocations')
@pytest.mark.extended
def test_the_table_on_a_tiny_model(tmp_path):
    """A comparison whose sides compute the same thing stops unless their results agree."""
    names = [
        'pretrain',
        'pretrain_shared',
        'pretrain_fast',
        'pretrain_memory',
        'loader',
        'ground_vs_vilt',
        'ground_many',
        'retrieval',
        'retrieval_late',
        'decode',
    ]
    flags = ['--tiny', '--rounds', '2', '--batch', '4', '--dtype', 'float32', '--json']
    done = speed(*flags, tmp_path / 'speed.json', '--only', *names)
    assert done.returncode == 0, done.stderr[-3000:]
    rows = json.loads((tmp_path / 'speed.json').read_text())
    assert [*rows] == names
    for name, row in rows.items():
        assert f'{name:<24}{row["ratio"]:>7.2f}' in done.stdout
    work = [rows['pretrain']['baseline'], rows['pretrain']['ours'], rows['pretrain_shared']['ours']]
    work.append(rows['pretrain_fast']['ours'])
    assert work[0]['flops'] > work[1]['flops'] > work[2]['flops'] > work[3]['flops'] > 0
    assert rows['retrieval']['ours']['flops'] > rows['retrieval_late']['ours']['flops'] > 0
    assert rows['pretrain_memory']['ratio'] > 1
