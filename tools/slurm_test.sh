#!/usr/bin/env bash
# Variables: GPUS, GPUS_PER_NODE, CPUS_PER_TASK, SRUN_ARGS, PORT, PYTHON.
set -eu
source "$(dirname "$0")/_common.sh"
require_arguments $# 4 'PARTITION JOB_NAME CONFIG CHECKPOINT'
run_with_srun "$1" "$2" test.py "${@:3}"
