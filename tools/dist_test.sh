#!/usr/bin/env bash
# Variables: NNODES, NODE_RANK, MASTER_ADDR, PORT, PYTHON. In a Slurm allocation none is needed.
set -eu
source "$(dirname "$0")/_common.sh"
require_arguments $# 3 'CONFIG CHECKPOINT GPUS'
exec "$PYTHON" -m vlc_mm.cli.launch "$3" test "$1" "$2" "${@:4}"
