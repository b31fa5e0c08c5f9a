#!/bin/bash
# Lends one node to a cluster whose Redis and PostgreSQL run elsewhere. Start as many as you like:
#
#     export ATTNFLOW_DB=postgresql://... ATTNFLOW_BROKER=redis://...
#     sbatch --array=1-8 examples/workers.sbatch
#
#SBATCH --job-name=attnflow
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:TERM@120
set -euo pipefail
: "${ATTNFLOW_DB:?name the database}" "${ATTNFLOW_BROKER:?name the broker}"

# One core feeds the GPU, and the others solve.
OMP_NUM_THREADS=1 attnflow worker gpu &
attnflow worker cpu --concurrency "$((SLURM_CPUS_PER_TASK - 1))" &

# Near the time limit, let both finish their jobs. A harder end costs only those jobs.
trap 'kill $(jobs -p); wait' TERM
wait
