#!/usr/bin/env bash
# A job that saves and requeues itself before its time limit, and resumes after a preemption.
# From an active environment: sbatch [OPTIONS] tools/train.sbatch CONFIG WORK_DIR [ARGUMENTS]
# Options on the command line override those below.
#SBATCH --job-name=vlc
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# A task that is bound to its GPU cannot reach the node's others, as NCCL must, without this flag.
# Older Slurm releases refuse it.
sharing=()
bound=$SLURM_GPUS_PER_TASK$SLURM_NTASKS_PER_GPU$SLURM_GPU_BIND$SLURM_TRES_BIND
if [ -n "$bound" ] && srun --gres-flags=allow-task-sharing --version >/dev/null 2>&1; then
    sharing=(--gres-flags=allow-task-sharing)
fi

# Some Slurm releases do not pass --cpus-per-task on to srun.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" "${sharing[@]}" \
    "${PYTHON:-python}" -u -m vlc_mm train "$1" --work-dir "$2" --resume "${@:3}" --launcher slurm
status=$?

# 75: saved on a signal. 138: the warning came before training had begun. An error, such as a GPU
# that cannot be used, has another status and ends the job.
if [ $status -eq 75 ] || [ $status -eq 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
