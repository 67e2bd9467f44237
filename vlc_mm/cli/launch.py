"""Starts this node's ranks for `tools/dist_train.sh` and `tools/dist_test.sh`.

torchrun would do, except that it dies of Slurm's warning signal, gives ranks 30 seconds to save
after SIGTERM, and hides their exit status, on which a requeue depends.
"""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

from vlc_mm.slurm import choose_master_port, find_master_address

_FORWARDED = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT)
_SECONDS_TO_FOLLOW_A_FAILURE = 20
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers batch and interactive shells from here on.


def _in_slurm_step() -> bool:
    return 0 <= int(os.environ.get('SLURM_STEP_ID', -1)) < _FIRST_SPECIAL_STEP


def _spread_over_allocation(nodes: int, arguments: Sequence[str]) -> None:
    cpus = min(map(int, re.findall(r'(?:^|,)(\d+)', os.environ['SLURM_JOB_CPUS_PER_NODE'])))
    layout = [f'--nodes={nodes}', f'--ntasks={nodes}', '--ntasks-per-node=1']
    options = [*layout, f'--cpus-per-task={cpus}', '--kill-on-bad-exit=1']
    options += os.environ.get('SRUN_ARGS', '').split()
    os.execvp('srun', ['srun', *options, sys.executable, '-m', __spec__.name, *arguments])


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        return probe.getsockname()[1]


def _place() -> tuple[int, int, str]:
    """The number of nodes, this one's rank, and the first one's address."""
    given = os.environ.get
    by_slurm = _in_slurm_step() and not given('NODE_RANK')
    nodes = int(given('NNODES') or (given('SLURM_STEP_NUM_NODES', '1') if by_slurm else 1))
    node_rank = int(given('NODE_RANK') or (given('SLURM_NODEID', '0') if nodes > 1 else 0))
    if by_slurm and int(given('SLURM_STEP_NUM_TASKS', 1)) > int(given('SLURM_STEP_NUM_NODES', 1)):
        raise ValueError('this script starts all ranks of a node. Give srun --ntasks-per-node=1')
    master = given('MASTER_ADDR') or (
        find_master_address() if by_slurm and nodes > 1 else '127.0.0.1'
    )
    return nodes, node_rank, master


def _supervise(ranks: list[subprocess.Popen]) -> int:
    """Wait for all ranks. After one fails, the others would wait for it for ever."""

    def forward(number: int, _: object) -> None:
        for rank in ranks:
            rank.send_signal(number)

    for number in _FORWARDED:
        signal.signal(number, forward)
    status, deadline = 0, float('inf')
    while True:
        codes = [rank.poll() for rank in ranks]
        if not status and (status := next(filter(None, codes), 0)):
            deadline = time.monotonic() + _SECONDS_TO_FOLLOW_A_FAILURE
        if None not in codes:
            # Python drops its handlers as it shuts down. By then srun may be ending the step for
            # another node's exit, and would report this one's death in place of the status.
            for number in _FORWARDED:
                signal.signal(number, signal.SIG_IGN)
            return 128 - status if status < 0 else status
        if time.monotonic() > deadline:
            forward(signal.SIGKILL, None)
        time.sleep(0.1)


def launch(arguments: Sequence[str]) -> int:
    """`arguments` are the number of ranks on a node, then those of `vlc-mm`."""
    if not arguments[0].isdigit() or (local_ranks := int(arguments[0])) < 1:
        raise ValueError(f'GPUS is {arguments[0]!r}. Give the number of ranks on one node')
    given = os.environ.get
    if given('SLURM_JOB_NUM_NODES') and not _in_slurm_step() and not given('NODE_RANK'):
        _spread_over_allocation(
            int(given('NNODES') or os.environ['SLURM_JOB_NUM_NODES']), arguments
        )
    nodes, node_rank, master = _place()
    shared = {
        'OMP_NUM_THREADS': '1',
        **os.environ,
        'MASTER_ADDR': master,
        'MASTER_PORT': str(choose_master_port() or (29500 if nodes > 1 else _free_port())),
        'WORLD_SIZE': str(nodes * local_ranks),
        'LOCAL_WORLD_SIZE': str(local_ranks),
    }
    command = [sys.executable, '-u', '-m', 'vlc_mm', *arguments[1:], '--launcher', 'pytorch']
    places = (
        dict(LOCAL_RANK=str(local), RANK=str(node_rank * local_ranks + local))
        for local in range(local_ranks)
    )
    return _supervise([subprocess.Popen(command, env={**shared, **place}) for place in places])


if __name__ == '__main__':
    try:
        sys.exit(launch(sys.argv[1:]))
    except ValueError as error:
        print(f'error: {error}.', file=sys.stderr)
        sys.exit(2)
