# shellcheck shell=bash
# What the prolog and the epilog share: the site's settings, and acting as a user. Slurm gives them no PATH.
# shellcheck disable=SC2034 # the settings are used by the scripts that read this one

PATH=/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/bin
here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")

# The defaults; docs/reference/administration.md explains each.
STAGECTL=$here/../../../bin/stagectl
FEATURE=stagefs
MOUNT_PARENT=/mnt/stagefs
STORES=(/tmp)
LAUNCHER='ssh -o BatchMode=yes {host}'
UP_OPTIONS=()
START_SECONDS=60
STOP_SECONDS=30
KEEP_MINUTES=1440
LOG=/var/log/stagefs-slurm.log

settings=${STAGEFS_SLURM_SETTINGS:-/etc/stagefs/slurm.conf}
# shellcheck disable=SC1090
[[ ! -e $settings ]] || . "$settings"

say() {
	printf '%(%F %T)T %s, job %s: %s\n' -1 "${0##*/}" "${SLURM_JOB_ID:-none}" "$*" >&2
}

# Exits 0, since Slurm drains a node whose prolog or epilog fails.
give_up() {
	say "$@"
	exit 0
}

# as_user UID COMMAND...: root never follows a name that a user controls; the user does. The user could stop the
# command, so the time limit is root's.
as_user() {
	local name gid home groups=--init-groups
	if ! IFS=: read -r name _ _ gid _ home _ < <(getent passwd "$1"); then
		name=$1 gid=65534 home=/ groups=--clear-groups
	fi
	timeout --foreground -s KILL "$((START_SECONDS + STOP_SECONDS + 5))" setpriv --reuid="$1" --regid="$gid" "$groups" \
		env HOME="$home" USER="$name" LOGNAME="$name" PATH="$PATH" "${@:2}" </dev/null
}

# Stands between a user's command and $(...), since the user could keep the output open, or never end it.
bounded() {
	timeout --foreground -s KILL "$((START_SECONDS + STOP_SECONDS + 5))" head -c 65536
}

# roots_alone PATH: whether no other user can change what that path leads to, or make a name in it.
roots_alone() {
	local path=$1 closed=(! -perm /022)
	while [[ $(find "$path" -maxdepth 0 -uid 0 \( -type l -o "${closed[@]}" \) 2>/dev/null) ]]; do
		[[ $path == / ]] && return
		[[ ! -L $path ]] || [[ $(find "$path/" -maxdepth 0 -uid 0 "${closed[@]}") ]] || return
		path=$(dirname "$path") closed=(\( -perm /1000 -o ! -perm /022 \))
	done
	false
}

cd / || exit 0
[[ -t 2 ]] || ! (umask 077 && : >>"$LOG") || exec >>"$LOG" 2>&1
for setting in START_SECONDS STOP_SECONDS KEEP_MINUTES; do
	[[ ${!setting} =~ ^(0|[1-9][0-9]{0,8})$ ]] || give_up "$setting in $settings must be a whole number"
done
((EUID == 0)) || give_up "this runs as root, from slurm.conf"
mount=$MOUNT_PARENT/${SLURM_JOB_ID:-}
