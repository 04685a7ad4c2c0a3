#!/usr/bin/env bash
# Runs libfabric's fi_pingpong and Weft's ping-pong in alternation, over the provider tcp on loopback, and prints
# a Markdown table. It needs fi_pingpong (Debian's libfabric-bin) and two cores.
#
#   LIBFABRIC  a folder with another libfabric.so.1 for both programs, such as conda-forge's
#   PAIRS      runs of each case; default 9
#   ROUNDS     round trips of each run; default 1000
set -euo pipefail
export LC_ALL=C
cd "$(dirname "$0")/.."
if [ -z "${WEFT_BENCH_DIR:-}" ]; then
	dir=$(mktemp -d)
	trap 'rm -rf "$dir"' EXIT
	go build -o "$dir/weft" ./cmd/weft
	isolate=(unshare --net)
	[ "$(id -u)" = 0 ] || isolate+=(--map-root-user)
	WEFT_BENCH_DIR=$dir "${isolate[@]}" bash bench/ofi.sh
	exit
fi
ip link set lo up
# shellcheck source=bench/compare.sh
source bench/compare.sh
export LD_LIBRARY_PATH=${LIBFABRIC:-} FI_PROVIDER=tcp
server_cpu=0 client_cpu=1 size=1048576 rounds=${ROUNDS:-1000} target=0.9

# theirs prints MiB/s. The program counts both directions, in MB/s, over the time of both.
theirs() {
	local port=$((10000 + RANDOM % 20000)) flags=(-p tcp -e rdm -m tagged -S "$size" -I "$rounds")
	timeout 60 taskset -c $server_cpu fi_pingpong "${flags[@]}" -B $port >/dev/null &
	sleep 0.5
	timeout 60 taskset -c $client_cpu fi_pingpong "${flags[@]}" -P $port 127.0.0.1 | awk 'END { print $6 / 1.048576 }'
	wait $!
}

ours() { measure 6 WEFT_TRANSPORTS=ofi "$WEFT_BENCH_DIR/weft" perf -- -t "$1" -s $size -n $rounds -w 20; }

declare -A rates ratios
for ((round = 0; round < ${PAIRS:-9}; round++)); do
	baseline=$(theirs)
	rates[theirs]+=" $baseline"
	for test in tag_lat tag_bw; do
		rate=$(ours $test)
		rates[$test]+=" ${rate:?a run of Weft failed or hung}"
		ratios[$test]+=" $(awk "BEGIN { print $rate / $baseline }")"
	done
done

echo "| 1 MiB messages | Weft | fi_pingpong | Ratio |"
echo "|---|---|---|---|"
# shellcheck disable=SC2086 # the rates and ratios are lists
for test in tag_lat tag_bw; do
	ratio=$(median ${ratios[$test]})
	printf '| `%s` | %.0f MiB/s | %.0f MiB/s | %.2fx |\n' $test "$(median ${rates[$test]})" "$(median ${rates[theirs]})" "$ratio"
	judge $test "$ratio" $target
done
exit $missed
