# shellcheck shell=bash
# Bash completion for gpupoolctl. Commands and options come from its --help; names and devices from the daemon.

# Offers the lines of standard input that start as the current word does. They are other users' text: never expand them.
_gpupoolctl_offer() {
    local line quoted
    while IFS= read -r line; do
        printf -v quoted %q "$line"
        if [[ $quoted == "$current"* ]]; then COMPREPLY+=("$quoted"); fi
    done
}

_gpupoolctl_ask() {
    timeout 2 "${ctl[@]}" "$@" 2>/dev/null
}

# The ids of the jobs, and those labels that JSON does not escape.
_gpupoolctl_jobs() {
    _gpupoolctl_ask clients --json | sed -nE '/^  "jobs"/,$s/^ +"(id|label)": "([^\\]*)",$/\2/p'
}

_gpupoolctl_value() {
    case $1 in
    --socket | --output | --copy-tools) compopt -o default ;;
    --device) _gpupoolctl_offer < <(_gpupoolctl_ask stats | awk 'NR > 1 { if (!NF) exit; print $1 }') ;;
    --pid) _gpupoolctl_offer < <(_gpupoolctl_ask clients --json | sed -nE '/^  "senders"/q; s/^ +"pid": ([0-9]+),$/\1/p') ;;
    --job) _gpupoolctl_offer < <(_gpupoolctl_jobs) ;;
    --wait) _gpupoolctl_offer <<<forever ;;
    --name) _gpupoolctl_offer < <(_gpupoolctl_ask ls --names) ;;
    --user) _gpupoolctl_offer < <(compgen -u) ;;
    --group) _gpupoolctl_offer < <(compgen -g) ;;
    --dtype) _gpupoolctl_offer < <(printf '%s\n' bool {u,}int{8,16,32,64} float{16,32,64} bfloat16 complex{64,128}) ;;
    --variant) _gpupoolctl_offer < <(printf '%s\n' fp16 bf16) ;;
    esac
    # Bash replaces only what follows the colon of cuda:N.
    if [[ $current == *:* && $COMP_WORDBREAKS == *:* ]]; then COMPREPLY=("${COMPREPLY[@]#"${current%:*}":}"); fi
}

_gpupoolctl_argument() {
    case ${arguments[0]:-}/${#arguments[@]} in
    /0 | help/1) _gpupoolctl_offer < <("${ctl[0]}" --help | sed -nE '/^Commands:/,/^$/s/^  ([a-z]+).*/\1/p') ;;
    run/1) if [[ $current == */* ]]; then compopt -o default; else _gpupoolctl_offer < <(compgen -c -- "$current"); fi ;;
    load/1 | save/2 | run/*) compopt -o default ;;
    limit/1) _gpupoolctl_offer < <(_gpupoolctl_jobs) ;;
    limit/2) _gpupoolctl_offer <<<unlimited ;;
    ls/1 | cat/1 | save/1 | spill/* | rm/*) _gpupoolctl_offer < <(_gpupoolctl_ask ls --names) ;;
    send/1 | receive/1) _gpupoolctl_offer < <(_gpupoolctl_ask ls --channel-names) ;;
    cat/2) _gpupoolctl_offer < <(_gpupoolctl_ask ls --names -- "${arguments[1]}") ;;
    esac
}

_gpupoolctl() {
    local line=${COMP_LINE:0:COMP_POINT} words word current option='' arguments=() ctl=("$1")

    # COMP_WORDS is split at colons too. Without -r, read undoes the backslashes of earlier completions.
    # shellcheck disable=SC2162
    read -a words <<<"${line}x"
    current=${words[-1]%x}
    [[ -z $current ]] || printf -v current %q "$current"
    for word in "${words[@]:1:${#words[@]}-2}"; do
        if [[ ${arguments[0]:-}/${#arguments[@]} == run/2 ]]; then
            break # the rest is the program's
        elif [[ $option ]]; then
            [[ $option != --socket ]] || ctl+=(--socket "$word")
            option=''
        elif [[ $word == --socket=* ]]; then
            ctl+=("$word")
        elif [[ $word != -* ]]; then
            arguments+=("$word")
        elif "$1" "${arguments[@]:0:1}" --help 2>/dev/null | grep -qE -- "^  ${word//[^a-z-]/.} [A-Z]"; then
            option=$word
        fi
    done

    COMPREPLY=()
    if [[ ${arguments[0]:-}/${#arguments[@]} == run/2 ]]; then
        _gpupoolctl_argument
        return
    elif [[ $current == --*=* ]]; then
        option=${current%%=*} current=${current#*=}
    fi
    if [[ $option ]]; then
        _gpupoolctl_value "$option"
    elif [[ $current == -* ]]; then
        _gpupoolctl_offer < <("$1" "${arguments[@]:0:1}" --help 2>/dev/null | sed -nE 's/^  (-h, )?(--[a-z-]+).*/\2/p')
    else
        _gpupoolctl_argument
    fi
}

complete -F _gpupoolctl gpupoolctl
