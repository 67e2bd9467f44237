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
from os import getenv

from vlc_mm.slurm import choose_master_port, find_master_address

_FORWARDED_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT)
_GRACE_SECONDS = 20
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers batch and interactive shells from here on.
_PER_TASK_VARIABLES = (
    *('SLURM_GPUS_PER_TASK', 'SLURM_NTASKS_PER_GPU', 'SLURM_TRES_PER_TASK', 'SLURM_CPUS_PER_GPU'),
    *('SLURM_GPU_BIND', 'SLURM_TRES_BIND'),
)


def _in_slurm_step() -> bool:
    return 0 <= int(getenv('SLURM_STEP_ID', -1)) < _FIRST_SPECIAL_STEP


def _give_node_task_all_gpus(local_ranks: int) -> list[str]:
    """Drop the job's requests for each task, which srun would apply to a node's single task.

    Returns:
        The options of srun that replace them.
    """
    inherited = {name: os.environ.pop(name, '') for name in _PER_TASK_VARIABLES}
    has_gpus_per_task = inherited['SLURM_GPUS_PER_TASK'] or inherited['SLURM_NTASKS_PER_GPU']
    if has_gpus_per_task or 'gpu' in inherited['SLURM_TRES_PER_TASK']:
        return [f'--gpus-per-node={local_ranks}']  # A step may not raise the job's GPUs per task.
    return []


def _restart_on_all_nodes(arguments: Sequence[str]) -> None:
    """Replace this process with an srun that starts this module once on each node."""
    nodes = int(getenv('NNODES') or os.environ['SLURM_JOB_NUM_NODES'])
    cpus = min(map(int, re.findall(r'(?:^|,)(\d+)', os.environ['SLURM_JOB_CPUS_PER_NODE'])))
    layout = [f'--nodes={nodes}', f'--ntasks={nodes}', '--ntasks-per-node=1']
    options = [*layout, f'--cpus-per-task={cpus}', '--kill-on-bad-exit=1']
    options += _give_node_task_all_gpus(int(arguments[0]))
    options += getenv('SRUN_ARGS', '').split()
    os.execvp('srun', ['srun', *options, sys.executable, '-m', __spec__.name, *arguments])


def _find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        return probe.getsockname()[1]


def _find_node_layout() -> tuple[int, int, str]:
    """Return the number of nodes, this node's rank, and the first node's address."""
    by_slurm = _in_slurm_step() and not getenv('NODE_RANK')
    step_nodes = int(getenv('SLURM_STEP_NUM_NODES', 1)) if by_slurm else 1
    nodes = int(getenv('NNODES') or step_nodes)
    node_rank = int(getenv('NODE_RANK') or (getenv('SLURM_NODEID', '0') if nodes > 1 else 0))
    if by_slurm and int(getenv('SLURM_STEP_NUM_TASKS', 1)) > step_nodes:
        raise ValueError('this script starts all ranks of a node. Give srun --ntasks-per-node=1')
    if by_slurm and nodes > 1:
        return nodes, node_rank, getenv('MASTER_ADDR') or find_master_address()
    return nodes, node_rank, getenv('MASTER_ADDR') or '127.0.0.1'


def _supervise(ranks: list[subprocess.Popen]) -> int:
    """Forward signals to the ranks until all have exited, and return the first failure's status.

    After one rank fails, the others would wait for it forever, so they are killed after a while.
    """

    def forward(number: int, _: object) -> None:
        for rank in ranks:
            rank.send_signal(number)

    for number in _FORWARDED_SIGNALS:
        signal.signal(number, forward)
    status = 0
    deadline = float('inf')
    while True:
        codes = [rank.poll() for rank in ranks]
        if not status and any(codes):
            status = next(code for code in codes if code)
            deadline = time.monotonic() + _GRACE_SECONDS
        if None not in codes:
            # Python drops its handlers as it shuts down. By then srun may be ending the step for
            # another node's exit, and would report this one's death in place of the status.
            for number in _FORWARDED_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            return 128 - status if status < 0 else status  # A shell's code for a fatal signal.
        if time.monotonic() > deadline:
            forward(signal.SIGKILL, None)
        time.sleep(0.1)


def launch(arguments: Sequence[str]) -> int:
    """Run a `vlc-mm` command on this node's ranks, and return its exit status.

    Args:
        arguments: The number of ranks on a node, followed by the arguments of `vlc-mm`.

    Raises:
        ValueError: If that number or srun's layout is wrong.
    """
    if not arguments[0].isdigit() or (local_ranks := int(arguments[0])) < 1:
        raise ValueError(f'GPUS is {arguments[0]!r}. Give the number of ranks on one node')
    if getenv('SLURM_JOB_NUM_NODES') and not _in_slurm_step() and not getenv('NODE_RANK'):
        _restart_on_all_nodes(arguments)
    nodes, node_rank, master = _find_node_layout()
    environment = {
        'OMP_NUM_THREADS': '1',
        **os.environ,
        'MASTER_ADDR': master,
        'MASTER_PORT': str(choose_master_port() or (29500 if nodes > 1 else _find_free_port())),
        'WORLD_SIZE': str(nodes * local_ranks),
        'LOCAL_WORLD_SIZE': str(local_ranks),
    }
    command = [sys.executable, '-u', '-m', 'vlc_mm', *arguments[1:], '--launcher', 'pytorch']
    ranks = []
    for index in range(local_ranks):
        environment.update(LOCAL_RANK=str(index), RANK=str(node_rank * local_ranks + index))
        ranks.append(subprocess.Popen(command, env=environment))
    return _supervise(ranks)


if __name__ == '__main__':
    try:
        sys.exit(launch(sys.argv[1:]))
    except ValueError as error:
        print(f'error: {error}.', file=sys.stderr)
        sys.exit(2)
