#compdef gpupoolctl
# Zsh completion for gpupoolctl. Commands and options come from its --help; names and devices from the daemon.

_gpupoolctl_offer() {
    local -a found=(${(f)"$(timeout 2 $ctl "$@" 2>/dev/null | awk ${filter:-1})"})
    compadd -a found
}

# The ids of the jobs, and those labels that JSON does not escape.
_gpupoolctl_jobs() {
    filter='/^  "jobs"/ { on = 1 } on && /^ +"(id|label)": "[^\\]*",$/ { split($0, part, "\""); print part[4] }' \
        _gpupoolctl_offer clients --json
}

_gpupoolctl_value() {
    case $1 in
    --socket | --output | --copy-tools) _files ;;
    --device) filter='NR > 1 { if (!NF) exit; print $1 }' _gpupoolctl_offer stats ;;
    --pid) filter='/^  "senders"/ { exit } /^ +"pid": / { print $2 + 0 }' _gpupoolctl_offer clients --json ;;
    --job) _gpupoolctl_jobs ;;
    --wait) compadd forever ;;
    --name) _gpupoolctl_offer ls --names ;;
    --user) _users ;;
    --group) _groups ;;
    --dtype) compadd bool {u,}int{8,16,32,64} float{16,32,64} bfloat16 complex{64,128} ;;
    --variant) compadd fp16 bf16 ;;
    esac
}

_gpupoolctl() {
    local -a ctl=(${(Q)words[1]}) arguments entries
    local word option filter
    local -i i

    for ((i = 2; i < CURRENT; i++)); do
        word=${(Q)words[i]}
        if [[ -n $option ]]; then
            [[ $option != --socket ]] || ctl+=(--socket $word)
            option=
        elif [[ $word == --socket=* ]]; then
            ctl+=($word)
        elif [[ $word != -* && $arguments[1] == run ]]; then
            # The rest is the program's own command line.
            compset -n $i
            _normal
            return
        elif [[ $word != -* ]]; then
            arguments+=($word)
        elif [[ $($ctl[1] $arguments[1] --help 2>/dev/null) == *$'\n  '$word' '[A-Z]* ]]; then
            option=$word
        fi
    done
    if [[ $PREFIX == --*=* ]]; then
        option=${PREFIX%%=*}
        compset -P 1 '*='
    fi

    if [[ -n $option ]]; then
        _gpupoolctl_value $option
    elif [[ $PREFIX == -* ]]; then
        entries=(${(f)"$($ctl[1] $arguments[1] --help 2>/dev/null |
            sed -nE 's/^  (-h, )?(--[a-z-]+)( [A-Z]+)? +/\2:/p')"})
        _describe option entries
    else
        case $arguments[1]/$#arguments in
        /0 | help/1)
            entries=(${(f)"$($ctl[1] --help | sed -nE '/^Commands:/,/^$/s/^  ([a-z]+)[^a-z]+/\1:/p')"})
            _describe command entries
            ;;
        run/1)
            compset -n $CURRENT
            _normal
            ;;
        limit/1) _gpupoolctl_jobs ;;
        limit/2) compadd unlimited ;;
        load/1 | save/2) _files ;;
        ls/1 | cat/1 | save/1 | spill/* | rm/*) _gpupoolctl_offer ls --names ;;
        send/1 | receive/1) _gpupoolctl_offer ls --channel-names ;;
        cat/2) _gpupoolctl_offer ls --names -- $arguments[2] ;;
        esac
    fi
}

_gpupoolctl "$@"
