# shellcheck shell=bash
_gpupoold() {
    local current=${COMP_WORDS[COMP_CWORD]}
    local words='--config --socket --idle-timeout --max-size --sharing --watch-config --store --serve-store --check --help --version'
    case ${COMP_WORDS[COMP_CWORD - 1]} in
    --config | --socket | --store | --serve-store) compopt -o default && return ;;
    --idle-timeout | --max-size) return ;;
    --sharing) words='auto ipc vmm' ;;
    esac
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
}
complete -F _gpupoold gpupoold
