#!/bin/sh
# Measures every pair of ranks, and prints the report to weft-mesh-JOBID.json.
# weft must be on the PATH of every node. Arguments go to weft mesh.
#
#   sbatch --nodes 8 job.sbatch
#
#SBATCH --job-name=weft-mesh
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=10
#SBATCH --output=weft-mesh-%j.json
#SBATCH --error=weft-mesh-%j.log

# --mpi=pmix works too, where `srun --mpi=list` shows it. Rank 0 makes the job's secret.
# The step outlives a rank that dies, so that the report can name it.
exec srun --mpi=pmi2 --kill-on-bad-exit=0 weft mesh --json "$@"
