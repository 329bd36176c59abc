# shellcheck shell=bash
# Bash completion for StageFS's programs. It asks their --help, so it fits whichever version is on the PATH.

# The words that a program's help lists: its commands or workloads, or its long options.
_stagefs_commands() {
	"$1" --help 2>/dev/null | sed -n '/^\(Commands\|Workloads\)/,/^$/s/^  \([a-z][a-z0-9]*\) .*/\1/p'
}

_stagefs_options() {
	"$@" --help 2>/dev/null | sed -n 's/^ \{0,6\}\(-[[:alnum:]], \)\?\(--[a-z][a-z0-9.-]*\).*/\2/p'
}

_stagefs_values() {
	case $1 in
	--layout) echo auto local stripe ;;
	--transport) echo tcp fabric ;;
	--place) echo spread cyclic node: block: ;;
	--signal) echo TERM INT HUP USR1 USR2 ;;
	--network) ls /sys/class/net ;;
	esac
}

_stagefs() {
	local program=${COMP_WORDS[0]/#\~/$HOME} word=${COMP_WORDS[COMP_CWORD]} before=${COMP_WORDS[COMP_CWORD - 1]}
	local commands words='' asked=() i
	COMPREPLY=()
	commands=$(_stagefs_commands "$program")
	[[ $commands ]] && ((COMP_CWORD > 1)) && asked=("${COMP_WORDS[1]}")
	# Only a known command is asked for help, and what follows "--" or "exec" is the user's own command.
	((${#asked[@]} == 0)) || [[ ${asked[0]} == help ]] || grep -qxF -- "${asked[0]}" <<<"$commands" || return
	for ((i = 1; i < COMP_CWORD; i++)); do
		[[ ${COMP_WORDS[i]} == -- || (${COMP_WORDS[1]} == exec && $word != -*) ]] || continue
		((i + 1 == COMP_CWORD)) && mapfile -t COMPREPLY < <(compgen -c -- "$word")
		return 0
	done
	if [[ $word == -* && ${asked[*]} != help ]]; then
		words="--help $(_stagefs_options "$program" "${asked[@]}")"
		((${#asked[@]})) || words+=" --version"
	elif ((COMP_CWORD == 1)) || [[ $before == help ]]; then
		words=$commands
	else
		words=$(_stagefs_values "$before")
	fi
	mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word" | sort -u)
}

complete -o default -F _stagefs stagectl stagefsd stagebench stagecompare
