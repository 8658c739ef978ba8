# shellcheck shell=bash
# What ./scenario is written in. It runs as root inside the container.
# shellcheck source=examples/support/checks.sh
. /test/checks.sh

as() {
    setpriv --reuid="$1" --regid="$1" --init-groups "${@:2}"
}

unit() {
    systemctl show --value --property="$1" gpupoold.service
}

runs_anew() {
    [[ $(unit SubState) == running && $(unit InvocationID) != "$1" ]]
}

# logged PRIORITY PATTERN: the daemon wrote such a line, at just that priority.
logged() {
    journalctl --quiet --identifier=gpupoold --priority="$1..$1" --output=cat | grep -E -- "$2" >/dev/null
}

stats_say() {
    gpupoolctl stats --json | jq --exit-status "$1" >/dev/null
}

# Clients that keep working, and write a byte for each round that came out right.
declare -A workers=()

start_workers() {
    local device role
    for device in "$@"; do
        for role in hold churn consume produce; do
            setpriv --reuid=alice --regid=alice --init-groups \
                /test/systemd-test-client $role "$device" >"/run/rounds-$role-$device" &
            workers[$role-$device]=$!
        done
    done
}

has_passed() {
    [[ -d /proc/${workers[$1]} ]] || fail "the client $1 has ended"
    (($(stat -c %s "/run/rounds-$1") > $2))
}

# workers_advance [ROLE_PATTERN]: each does whole rounds from now on. A channel's parties go round all of its cells.
workers_advance() {
    local name
    for name in "${!workers[@]}"; do
        [[ $name =~ ${1:-.} ]] || continue
        eventually has_passed "$name" $(($(stat -c %s "/run/rounds-$name") + 8))
    done
}

stop_workers() {
    local name
    kill "${workers[@]}"
    for name in "${!workers[@]}"; do
        wait "${workers[$name]}" || fail "the client $name ended with status $?"
    done
    workers=()
}
