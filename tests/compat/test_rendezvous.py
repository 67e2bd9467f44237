import pytest

from vlc_mm import InputError
from vlc_mm.compat.distributed import device_index
from vlc_mm.compat.rendezvous import first_node, job_port, slurm_master


@pytest.mark.parametrize(
    ('nodes', 'first'),
    [('a', 'a'), ('a,b', 'a'), ('gpu[03-08,11],cpu1', 'gpu03'), ('r[1,2]n[07-09]-ib', 'r1n07-ib')],
)
def test_the_first_node(nodes, first):
    assert first_node(nodes) == first


def test_without_scontrol_the_nodes_name_is_its_address(monkeypatch):
    monkeypatch.setenv('PATH', '')
    monkeypatch.setenv('SLURM_STEP_NODELIST', 'gpu[3-4]')
    assert slurm_master() == 'gpu3'


def test_each_job_has_a_port_of_its_own_unless_the_user_chose(monkeypatch):
    ports = set()
    for job in range(9_999_000, 10_001_000):
        monkeypatch.setenv('SLURM_JOB_ID', str(job))
        ports.add(job_port())
    assert len(ports) == 2000 and min(ports) > 1024 and max(ports) < 32768
    monkeypatch.setenv('PORT', '1234')
    assert job_port() == 1234


def test_a_task_takes_a_device_that_it_can_see():
    assert [device_index(5, visible, bound_by_slurm=True) for visible in (8, 1)] == [5, 0]
    for visible, bound_by_slurm in ((4, True), (1, False)):
        with pytest.raises(InputError, match=f'only {visible} are visible'):
            device_index(5, visible, bound_by_slurm)
