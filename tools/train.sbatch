#!/usr/bin/env bash
# A job that saves and requeues itself before its time limit, and resumes after a preemption.
# From an active environment: sbatch [OPTIONS] tools/train.sbatch CONFIG WORK_DIR [ARGUMENTS]
# Options on the command line override those below.
#SBATCH --job-name=vlc
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=10
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Some Slurm releases do not pass --cpus-per-task on to srun.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    "${PYTHON:-python}" -u -m vlc_mm train "$1" --work-dir "$2" --resume "${@:3}" --launcher slurm
status=$?

# 75: saved on a signal. 138: the warning came before training had begun.
if [ $status -eq 75 ] || [ $status -eq 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
