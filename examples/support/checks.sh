# shellcheck shell=bash
# Checks for shell scripts. One that does not hold ends the script.

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

expect() {
    [[ $1 == "$2" ]] || fail "expected '$2', got '$1'"
}

# eventually COMMAND...: waits up to a minute for it to succeed.
eventually() {
    local deadline=$((SECONDS + 60))
    until "$@"; do
        ((SECONDS < deadline)) || fail "still false after a minute: $*"
        sleep 0.05
    done
}

# refused PATTERN COMMAND...: it must fail, and say why.
refused() {
    local output
    ! output=$("${@:2}" 2>&1) || fail "should have failed: ${*:2}"
    grep -qE -- "$1" <<<"$output" || fail "${*:2}: expected /$1/, but it said: $output"
}

pool_is_empty() {
    local stats
    stats=$(gpupoolctl stats --json) && ! grep -qE '"reserved_bytes": *[1-9]' <<<"$stats"
}
