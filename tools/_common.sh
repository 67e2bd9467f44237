# shellcheck shell=bash
# Sourced by the launch scripts.
TOOLS=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
export PYTHONPATH="$TOOLS/..${PYTHONPATH:+:$PYTHONPATH}"

# An active environment comes first, then the one that `make` created in the checkout.
if [ -z "${PYTHON:-}" ]; then
    PYTHON=python
    if [ -x "$TOOLS/../.venv/bin/python" ] && ! "$PYTHON" -c \
        'import importlib.util as u, sys; sys.exit(not u.find_spec("mmpretrain"))' 2>/dev/null; then
        PYTHON="$TOOLS/../.venv/bin/python"
    fi
fi

# require_arguments ACTUAL_COUNT REQUIRED_COUNT USAGE_TEXT
require_arguments() {
    if [ "$1" -lt "$2" ]; then
        echo "usage: $0 $3 [arguments of the Python tool]" >&2
        exit 2
    fi
}

# run_with_srun PARTITION JOB_NAME SCRIPT [ARGUMENTS]
run_with_srun() {
    local tasks=${GPUS:-8} per_node=${GPUS_PER_NODE:-8} gres=
    per_node=$((per_node < tasks ? per_node : tasks))
    # A partition with no GPUs gets CPU ranks.
    if [ "$(sinfo -h -p "$1" -o %G 2>/dev/null | sort -u)" != '(null)' ]; then
        gres=--gres=gpu:$per_node
    fi
    # shellcheck disable=SC2086  # SRUN_ARGS holds several words.
    exec srun -p "$1" --job-name="$2" $gres --ntasks="$tasks" --ntasks-per-node="$per_node" \
        --cpus-per-task="${CPUS_PER_TASK:-8}" --kill-on-bad-exit=1 ${SRUN_ARGS:-} \
        "$PYTHON" -u "$TOOLS/$3" "${@:4}" --launcher slurm
}
