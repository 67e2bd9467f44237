"""Chooses the address and the port at which the ranks of a Slurm job meet.

MMEngine gives every job port 29500, so two jobs on one node collide. This module imports no torch,
since `vlc_mm.cli.launch` uses it as well as `vlc_mm.engine.launcher`.
"""

import os
import re
import subprocess
from contextlib import suppress

# Below Linux's ephemeral ports, which any outgoing connection might hold.
_JOB_PORTS = range(15_000, 29_000)


def choose_master_port() -> int | None:
    """Return `PORT` or `MASTER_PORT` if set, else a port derived from the Slurm job, else None."""
    if port := os.environ.get('PORT') or os.environ.get('MASTER_PORT'):
        return int(port)
    if job_id := os.environ.get('SLURM_JOB_ID'):
        return _JOB_PORTS[int(job_id) % len(_JOB_PORTS)]
    return None


def parse_first_node(node_list: str) -> str:
    """Return the first name in a Slurm node list: `gpu03` for `gpu[03-08,11],cpu1`."""
    return re.sub(r'\[(\d+)[^]]*]', r'\1', node_list).split(',')[0]


def find_master_address() -> str:
    """Return the address of the step's first node, whose name in Slurm need not be a host name."""
    node = parse_first_node(os.environ.get('SLURM_STEP_NODELIST') or os.environ['SLURM_NODELIST'])
    with suppress(OSError, subprocess.SubprocessError):  # Containers often lack scontrol.
        command = ['scontrol', 'show', 'node', node]
        output = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
        if address := re.search(r'NodeAddr=(\S+)', output):
            return address[1]
    return node
