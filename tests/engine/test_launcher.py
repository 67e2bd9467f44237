import pytest

from vlc_mm import InputError
from vlc_mm.engine.launcher import choose_device_index
from vlc_mm.slurm import choose_master_port, find_master_address, parse_first_node


@pytest.mark.parametrize(
    ('nodes', 'first'),
    [('a', 'a'), ('a,b', 'a'), ('gpu[03-08,11],cpu1', 'gpu03'), ('r[1,2]n[07-09]-ib', 'r1n07-ib')],
)
def test_the_first_node(nodes, first):
    assert parse_first_node(nodes) == first


def test_without_scontrol_the_nodes_name_is_its_address(monkeypatch):
    monkeypatch.setenv('PATH', '')
    monkeypatch.setenv('SLURM_STEP_NODELIST', 'gpu[3-4]')
    assert find_master_address() == 'gpu3'


def test_each_job_has_a_port_of_its_own_unless_the_user_chose(monkeypatch):
    ports = set()
    for job in range(9_999_000, 10_001_000):
        monkeypatch.setenv('SLURM_JOB_ID', str(job))
        ports.add(choose_master_port())
    assert len(ports) == 2000 and min(ports) > 1024 and max(ports) < 32768
    monkeypatch.setenv('PORT', '1234')
    assert choose_master_port() == 1234


def test_a_task_takes_a_device_that_it_can_see():
    assert [choose_device_index(5, visible, bound_by_slurm=True) for visible in (8, 1)] == [5, 0]
    for visible, bound_by_slurm in ((4, True), (1, False)):
        with pytest.raises(InputError, match=f'only {visible} are visible'):
            choose_device_index(5, visible, bound_by_slurm)
