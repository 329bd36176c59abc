#!/bin/bash
#SBATCH --nodes=3 --ntasks-per-node=1 --time=1:00:00
# The daemons run outside, and each rank runs in a container with the mount, the preload library and the stores bound
# into it. With IMAGE set that is Apptainer's; otherwise bubblewrap makes one from the host's /usr.
# Usage: [IMAGE=app.sif] sbatch container.sh CASE PROGRAM [ARGUMENT]...
set -e
case=$1
mount=/tmp/bb-$SLURM_JOB_ID

stagectl up --mount "$mount"
trap 'stagectl down "$mount"' EXIT
stagectl in "$case" "$mount"

needs=$(stagectl exec --print "$mount")
eval "$needs"
if [[ ${IMAGE:-} ]]; then
	container=(apptainer exec --bind "$STAGEFS_BIND" --pwd "$mount" --env LD_PRELOAD="$STAGEFS_PRELOAD" "$IMAGE")
else
	container=(bwrap --dev /dev --proc /proc --chdir "$mount" --setenv LD_PRELOAD "$STAGEFS_PRELOAD")
	for path in /usr /etc /bin /lib /lib64; do container+=(--ro-bind-try "$path" "$path"); done
	IFS=, read -ra paths <<<"$STAGEFS_BIND"
	for path in "${paths[@]}"; do container+=(--bind "$path" "$path"); done
fi
srun "${container[@]}" "${@:2}"

stagectl out "$mount" "$case"
