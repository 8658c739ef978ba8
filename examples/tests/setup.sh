# shellcheck shell=bash
# How each test of the examples begins and ends. Its argument is a device, and the programs are on PATH.
set -euo pipefail
examples=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=examples/support/daemon.sh
. "$examples/support/daemon.sh"

# shellcheck disable=SC2034
device=$1
export FAKECUDA_DIR=$work/fakecuda
mkdir "$FAKECUDA_DIR"
start_daemon --idle-timeout 100ms

finish() {
    eventually pool_is_empty
    stop_daemon
    [[ ! -s $FAKECUDA_DIR/misuse ]] || fail "$(cat "$FAKECUDA_DIR/misuse")"
}
