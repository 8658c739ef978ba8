# shellcheck shell=bash
# A private daemon, from the programs on PATH, and a folder $work. Both end with the script, as do its other jobs.
# shellcheck source=examples/support/checks.sh
. "$(dirname "${BASH_SOURCE[0]}")/checks.sh"

work=$(mktemp -d)
export GPUPOOL_SOCKET=$work/gpupool.sock

clean_up() {
    local status=$?
    jobs -p | xargs -r kill -KILL 2>/dev/null || true
    wait 2>/dev/null
    [[ $status == 0 || ! -s $work/daemon.log ]] || cat "$work/daemon.log" >&2
    rm -rf "$work"
}
trap clean_up EXIT

daemon_answers() {
    kill -0 "$daemon" 2>/dev/null || fail "the daemon has ended"
    gpupoolctl stats >/dev/null 2>&1
}

# start_daemon [FLAG...]: $daemon_config is the text of its config file.
# shellcheck disable=SC2120
start_daemon() {
    echo "${daemon_config:-}" >"$work/gpupool.conf"
    gpupoold --config "$work/gpupool.conf" --socket "$GPUPOOL_SOCKET" "$@" 2>"$work/daemon.log" &
    daemon=$!
    eventually daemon_answers
}

stop_daemon() {
    kill "$daemon"
    wait "$daemon" || fail "the daemon ended with status $?"
}
