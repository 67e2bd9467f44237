#!/usr/bin/env bash
# Runs a command beside a real three-node Slurm, which it starts and stops: cluster.sh COMMAND...
# All of it lives in a network namespace of its own, so it meets no other Slurm. It needs root.
set -euo pipefail
PATH=$PATH:/usr/sbin

if [ "$(id -u)" -ne 0 ]; then
    echo 'error: the Slurm daemons need root. Run this with sudo, or in a container.' >&2
    exit 2
fi

if [ -z "${VLC_MM_SLURM:-}" ]; then
    if ! hash slurmctld slurmd srun munged ip 2>/dev/null; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
            slurmctld slurmd slurm-client munge iproute2
    fi
    VLC_MM_SLURM=$(mktemp -d) exec unshare --net "$0" "$@"
fi

state=$VLC_MM_SLURM
chmod 755 "$state"
daemons=()
stop() {
    status=$?
    scancel --signal=KILL --full --user=root 2>/dev/null || true
    [ $status -eq 0 ] || tail -n 20 "$state"/*.log
    kill "${daemons[@]}" 2>/dev/null || true
    wait
    rm -rf "$state"
}
trap stop EXIT

ip link set lo up
ip address add 127.0.0.2/8 dev lo  # Name look-up fails with 127.0.0.1 alone.
export SLURM_CONF=$state/slurm.conf GLOO_SOCKET_IFNAME=lo
cat >"$SLURM_CONF" <<CONF
ClusterName=loopback
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
# A requeued job waits until its old credential has expired.
AuthInfo=socket=$state/munge.socket,cred_expire=10
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/%n
SlurmctldPidFile=$state/controller.pid
SlurmdPidFile=$state/%n.pid
SlurmctldLogFile=$state/controller.log
SlurmdLogFile=$state/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MailProg=/bin/true
GresTypes=gpu
NodeName=node1 NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=17001 CPUs=4
NodeName=node2 NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=17002 CPUs=4
NodeName=node3 NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=17003 CPUs=16 Gres=gpu:2
PartitionName=cpu Nodes=node[1-2] Default=YES State=UP
PartitionName=gpu Nodes=node3 State=UP
CONF
# Slurm allots these like GPUs, and torch cannot use them.
mknod "$state/gpu0" c 1 3
mknod "$state/gpu1" c 1 5
echo "NodeName=node3 Name=gpu File=$state/gpu[0-1]" >"$state/gres.conf"

start() {
    "$@" >/dev/null 2>&1 &
    daemons+=($!)
}
await() {
    for _ in $(seq 120); do
        "$@" && return
        sleep 0.5
    done
    echo "error: the cluster did not come up ($*)" >&2
    exit 1
}
all_nodes_idle() { [ "$(sinfo -h -t idle -o %D 2>/dev/null)" = 3 ]; }

(umask 077 && head -c 128 /dev/urandom >"$state/munge.key")
start munged --foreground --force --key-file="$state/munge.key" --socket="$state/munge.socket" \
    --pid-file="$state/munge.pid" --seed-file="$state/munge.seed"
await test -S "$state/munge.socket"
mkdir "$state"/{controller,node1,node2,node3}
start slurmctld -D
start slurmd -D -N node1
start slurmd -D -N node2
start slurmd -D -N node3
await all_nodes_idle

"$@"
