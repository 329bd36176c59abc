#!/bin/bash
#SBATCH --nodes=3 --ntasks-per-node=1 --time=1:00:00
# A whole case directory goes in, the program runs in it, and what is new or changed comes back.
# Usage: sbatch one-line.sh CASE PROGRAM [ARGUMENT]...
case=$1
mount=/tmp/bb-$SLURM_JOB_ID

exec stagectl run --mount "$mount" --in "$case" "$mount" --chdir "$mount" --out "$mount" "$case" \
	--report "$case/io-report.html" -- srun "${@:2}"
