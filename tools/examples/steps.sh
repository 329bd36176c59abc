#!/bin/bash
#SBATCH --nodes=3 --ntasks-per-node=1 --time=1:00:00
# Several runs on one mount. The results of each leave in the background while the next one computes.
# Slurm itself cannot enter the mount, so each task does, with env.
# Usage: sbatch steps.sh CASE PROGRAM [ARGUMENT]...
set -e
case=$1
mount=/tmp/bb-$SLURM_JOB_ID

stagectl up --mount "$mount"
trap 'stagectl down "$mount"' EXIT
stagectl in "$case" "$mount/input"
for step in 1 2; do
	mkdir "$mount/step$step"
	srun env --chdir="$mount/step$step" "${@:2}"
	stagectl out --async --remove "$mount/step$step" "$case/step$step"
done
stagectl wait --mount "$mount"
