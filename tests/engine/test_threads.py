import pytest
import torch

from vlc_mm.engine.threads import limit_threads


@pytest.mark.parametrize(
    ('width', 'variable', 'threads'), [(64, None, 1), (64, '2', 2), (2048, None, 2)]
)
def test_a_tiny_model_takes_one_thread_unless_told(monkeypatch, request, width, variable, threads):
    monkeypatch.delenv('OMP_NUM_THREADS')
    if variable:
        monkeypatch.setenv('OMP_NUM_THREADS', variable)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    with limit_threads(torch.nn.Linear(width, width, device='meta')):
        assert torch.get_num_threads() == threads
    assert torch.get_num_threads() == 2
