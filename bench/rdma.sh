#!/usr/bin/env bash
# Runs perftest, UCX and Weft in turn between two hosts with RDMA cards, and prints a
# Markdown table on the client. Start the server first.
#
#   bench/rdma.sh DEVICE           on the server
#   bench/rdma.sh DEVICE SERVER    on the client
#
#   WEFT        the binary; default: weft on PATH
#   UCX_PREFIX  where UCX is installed; default: ucx_perftest on PATH
#   GID_INDEX   for perftest, which needs it on RoCE
#   SCALE       divides the iterations; default 1
#   PORT        the first of 18 TCP ports; default 18600
#
# A tool that is missing or fails gets a dash. Give both sides the same tools.
set -euo pipefail
export LC_ALL=C
device=${1:?usage: rdma.sh DEVICE [SERVER]} server=${2:-} port=${PORT:-18600}
weft=${WEFT:-weft} ucx=${UCX_PREFIX:+$UCX_PREFIX/bin/}ucx_perftest
export WEFT_TRANSPORTS=verbs WEFT_DEVICES=$device UCX_TLS=rc UCX_NET_DEVICES=$device:1

# run COLUMN PROGRAM FLAGS... prints a column of the program's last row of numbers. The
# client tries again while the server is not yet listening.
run() {
	local column=$1 value=
	shift
	for _ in {1..15}; do
		command -v "$1" >/dev/null || break
		value=$(timeout 120 "$@" ${server:+"$server"} 2>/dev/null | awk -v c="$column" '$1 ~ /^[0-9]+$/ && NF >= 5 { v = $c } END { print v }') || true
		[ -z "$value" ] && [ -n "$server" ] || break
		sleep 1
	done
	printf ' %s |' "${value:--}"
}

# row NAME PERFTEST TEST SIZE ITERATIONS
row() {
	local n=$(($5 / ${SCALE:-1})) theirs=4 ours=6
	[[ $2 != *_lat ]] || theirs=6 ours=4
	printf '| %s |' "$1"
	run $theirs "$2" -d "$device" ${GID_INDEX:+-x "$GID_INDEX"} -F -s "$4" -n $n -p $((port++))
	run $ours "$ucx" -t "$3" -s "$4" -n $n -f -p $((port++))
	run $ours "$weft" perf -t "$3" -s "$4" -n $n -f -p $((port++))
	echo
}

[ -n "$server" ] || exec >/dev/null
echo "| Case | perftest | UCX | Weft |"
echo "|---|---|---|---|"
row "send, 8 B, µs" ib_send_lat tag_lat 8 100000
row "send, 8 B, MiB/s" ib_send_bw tag_bw 8 2000000
row "send, 1 MiB, MiB/s" ib_send_bw tag_bw 1048576 10000
row "put, 8 B, µs" ib_write_lat ucp_put_lat 8 100000
row "put, 1 MiB, MiB/s" ib_write_bw ucp_put_bw 1048576 10000
row "get, 1 MiB, MiB/s" ib_read_bw ucp_get 1048576 10000
