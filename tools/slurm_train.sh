#!/usr/bin/env bash
# Variables: GPUS, GPUS_PER_NODE, CPUS_PER_TASK, SRUN_ARGS, PORT, PYTHON.
set -eu
source "$(dirname "$0")/_common.sh"
require_arguments $# 4 'PARTITION JOB_NAME CONFIG WORK_DIR'
run_with_srun "$1" "$2" train.py "$3" --work-dir "$4" "${@:5}"
