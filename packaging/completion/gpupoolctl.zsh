#compdef gpupoolctl
# Zsh completion for gpupoolctl. Commands and options come from its --help; names and devices from the daemon.

_gpupoolctl_offer() {
    local -a found=(${(f)"$(timeout 2 $ctl "$@" 2>/dev/null | awk ${filter:-1})"})
    compadd -a found
}

_gpupoolctl_value() {
    case $1 in
    --socket) _files ;;
    --device) filter='NR > 1 { if (!NF) exit; print $1 }' _gpupoolctl_offer stats ;;
    --pid) filter='$1 ~ /^[0-9]+$/ { print $1 }' _gpupoolctl_offer clients ;;
    --name) _gpupoolctl_offer ls --names ;;
    --user) _users ;;
    --group) _groups ;;
    --variant) compadd fp16 bf16 ;;
    esac
}

_gpupoolctl() {
    local -a ctl=(${(Q)words[1]}) arguments entries
    local word option filter

    for word in ${(Q)words[2,CURRENT-1]}; do
        if [[ -n $option ]]; then
            [[ $option != --socket ]] || ctl+=(--socket $word)
            option=
        elif [[ $word == --socket=* ]]; then
            ctl+=($word)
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
        load/1 | save/2) _files ;;
        ls/1 | cat/1 | save/1 | spill/* | rm/*) _gpupoolctl_offer ls --names ;;
        cat/2) _gpupoolctl_offer ls --names -- $arguments[2] ;;
        esac
    fi
}

_gpupoolctl "$@"
