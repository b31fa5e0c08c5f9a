#!/bin/bash
# Lends one node to a cluster whose Redis and PostgreSQL run elsewhere. Start as many as you like:
#
#     export ATTNFLOW_DB=postgresql://... ATTNFLOW_BROKER=redis://...
#     sbatch --array=1-8 examples/workers.sbatch
#
# The memory is for the solvers: a model's weights go straight to the GPU.
#
#SBATCH --job-name=attnflow
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -uo pipefail
: "${ATTNFLOW_DB:?name the database}" "${ATTNFLOW_BROKER:?name the broker}"

stop_workers() {
  trap '' TERM USR1
  kill "${workers[@]}" 2>/dev/null
  wait
}
workers=()
trap 'stop_workers; exit 0' TERM # scancel
trap 'stop_workers; scontrol requeue "$SLURM_JOB_ID"; exit' USR1 # The time limit is near.

# One core feeds the GPU, and the others solve. A GPU that cannot be used ends the job.
OMP_NUM_THREADS=1 attnflow worker gpu --wait 600 --device "${ATTNFLOW_DEVICE:-cuda}" &
workers+=($!)
attnflow worker cpu --wait 600 --concurrency "$((SLURM_CPUS_PER_TASK > 1 ? SLURM_CPUS_PER_TASK - 1 : 1))" &
workers+=($!)

wait -n
echo "A worker ended with status $?; giving the node back." >&2
stop_workers
exit 1
