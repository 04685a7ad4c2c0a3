#!/usr/bin/env bash
# Runs perftest's ib_write_bw and Weft's in alternation, over a libibverbs whose writes go
# nowhere, and prints a Markdown table. So it shows the most that each program could
# measure. Weft is built as it is released, without cgo. The server is always the
# other program. It needs perftest, libibverbs's headers and a C compiler.
#
#   PAIRS  rounds for each case; default 9
set -euo pipefail
export LC_ALL=C
cd "$(dirname "$0")/.."
if [ -z "${WEFT_BENCH_DIR:-}" ]; then
	dir=$(mktemp -d)
	trap 'rm -rf "$dir"' EXIT
	CGO_ENABLED=0 go build -o "$dir/weft" ./cmd/weft
	cc -shared -fPIC -O2 -o "$dir/null.so" bench/testdata/null.c
	isolate=(unshare --net)
	[ "$(id -u)" = 0 ] || isolate+=(--map-root-user)
	WEFT_BENCH_DIR=$dir "${isolate[@]}" bash bench/perftest.sh
	exit
fi
ip link set lo up
# shellcheck source=bench/compare.sh
source bench/compare.sh

theirs() { LD_PRELOAD=$WEFT_BENCH_DIR/null.so timeout 60 ib_write_bw "$@"; }
ours() { WEFT_LIBIBVERBS=$WEFT_BENCH_DIR/null.so timeout 60 "$WEFT_BENCH_DIR/weft" ib_write_bw "$@"; }

# rate CLIENT SERVER FLAGS... prints the client's Mpps.
rate() {
	local client=$1 server=$2
	shift 2
	set -- "$@" -F -s 8 -n 64000000 --output=message_rate -p $((10000 + RANDOM % 20000))
	$server "$@" >/dev/null 2>&1 &
	sleep 0.3
	$client "$@" 127.0.0.1 | tail -n 1
	wait $!
}

echo "| Flags | Weft | perftest | Ratio |"
echo "|---|---|---|---|"
for flags in "-Q 100" "-Q 1" "-l 32"; do
	weft=() perftest=() ratios=()
	for ((round = 0; round < ${PAIRS:-9}; round++)); do
		# shellcheck disable=SC2086 # the flags are a list
		weft+=("$(rate ours theirs $flags)") perftest+=("$(rate theirs ours $flags)")
		ratios+=("$(awk "BEGIN { print ${weft[-1]} / ${perftest[-1]} }")")
	done
	ratio=$(median "${ratios[@]}")
	printf '| `%s` | %.1f Mpps | %.1f Mpps | %.2fx |\n' "$flags" "$(median "${weft[@]}")" "$(median "${perftest[@]}")" "$ratio"
	judge "$flags" "$ratio" 0.9
done
exit $missed
