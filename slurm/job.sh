#!/bin/bash
# Trains any task as one process a Slurm task. On the time warning it saves and requeues itself.
# With your Python environment active, give a script and its flags, and sbatch the resources:
#
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 --time=1-0 \
#       slurm/job.sh train_vae.py --preset paper --data my_videos/ --workers 6
#
# For bf16, export ACCELERATE_MIXED_PRECISION=bf16 first. See docs/clusters.md.
#
#SBATCH --job-name=visionloops
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

set -u
: "${1:?name a script, as in: sbatch slurm/job.sh train_vae.py}"

export MASTER_ADDR=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}

# scancel and preemption send this. The shell stays until the tasks have saved, and Slurm decides
# whether the job comes back.
cancelled=false
trap 'cancelled=true' TERM

# No launcher stands between Slurm and the tasks, so signals and exit codes pass unchanged.
task='export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID
      export LOCAL_WORLD_SIZE=$(((SLURM_NTASKS + SLURM_NNODES - 1) / SLURM_NNODES))
      exec "$@"'
# --wait ends the others 30 s after one has died. Healthy tasks wait for each other to finish.
srun --wait=30 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    sh -c "$task" task "${PYTHON:-python}" "$@"
status=$?

# 75 says that the run has made progress and saved. Requeueing one that has not would never end.
if ! $cancelled && [ $status = 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
