"""Where ranks meet. MMEngine gives every Slurm job port 29500, so two on one node collide."""

import os
import re
import subprocess
from contextlib import suppress

# Below Linux's ephemeral ports, which any outgoing connection might hold.
_JOB_PORTS = range(15_000, 29_000)


def job_port() -> int | None:
    """The port that the user chose, or else one that every rank derives from the Slurm job."""
    if chosen := os.environ.get('PORT') or os.environ.get('MASTER_PORT'):
        return int(chosen)
    if job := os.environ.get('SLURM_JOB_ID'):
        return _JOB_PORTS[int(job) % len(_JOB_PORTS)]
    return None


def first_node(node_list: str) -> str:
    """The first name in a Slurm list such as `gpu[03-08,11],cpu1`."""
    return re.sub(r'\[(\d+)[^]]*]', r'\1', node_list).split(',')[0]


def slurm_master() -> str:
    """The address of the step's first node, whose name in Slurm need not be a host name."""
    node = first_node(os.environ.get('SLURM_STEP_NODELIST') or os.environ['SLURM_NODELIST'])
    with suppress(OSError, subprocess.SubprocessError):  # Containers often lack scontrol.
        command = ['scontrol', 'show', 'node', node]
        facts = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
        if address := re.search(r'NodeAddr=(\S+)', facts):
            return address[1]
    return node
