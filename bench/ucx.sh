#!/usr/bin/env bash
# Runs UCX and Weft in alternation, one process on each of two CPUs, and prints
# Weft's speed over UCX's as a Markdown table. docs/reference/performance.md has the method.
#
#   UCX_PREFIX=DIR bench/ucx.sh [PATTERN]
#
#   UCX_PREFIX  where UCX 1.22 is installed; default: ucx_perftest on PATH
#               (micromamba create -p DIR -c conda-forge ucx=1.22)
#   PATTERN     runs only the cases whose names match, such as '^tcp' or tag_
#   PAIRS       rounds for each case; default 11
#   CPUS        the server's and the client's CPU; default "0 1"
#
# The exit status is 1 if a ratio is under its target.
set -euo pipefail
# shellcheck source=bench/compare.sh
source "$(dirname "$0")/compare.sh"

pairs=${PAIRS:-11}
read -r server_cpu client_cpu <<<"${CPUS:-0 1}"

if [ -z "${WEFT_BENCH_BINARY:-}" ]; then
	command -v "$ucx" >/dev/null || {
		echo "$ucx is not there; set UCX_PREFIX" >&2
		exit 2
	}
	dir=$(mktemp -d)
	trap 'rm -rf "$dir"' EXIT
	go build -C "$(dirname "$0")/.." -o "$dir/weft" ./cmd/weft
	# In a network namespace of their own, the servers can be reached by nobody else.
	isolate=(unshare --net)
	[ "$(id -u)" = 0 ] || isolate+=(--map-root-user)
	WEFT_BENCH_BINARY=$dir/weft "${isolate[@]}" bash "$0" "$@"
	exit
fi
ip link set lo up

pattern=${1:-}
shm=("" "UCX_RNDV_THRESH=inf" "UCX_RNDV_THRESH=inf UCX_MM_SEG_SIZE=32k")
heading
compare "shm tag_lat 8 B" 1.1 ns shm "-t tag_lat -s 8 -n 2000000" ""
compare "shm tag_bw 8 B" 1.2 M/s shm "-t tag_bw -s 8 -n 10000000" ""
compare "shm tag_bw 64 KiB" 1.2 MiB/s shm "-t tag_bw -s 65536 -n 100000" "${shm[@]}"
compare "shm tag_bw 1 MiB" 1.2 MiB/s shm "-t tag_bw -s 1048576 -n 6000" "${shm[@]}"
compare "shm tag_bw 64 MiB" 1.0 MiB/s shm "-t tag_bw -s 67108864 -n 80" "${shm[@]}"
compare "tcp tag_lat 8 B" 1.05 ns tcp "-t tag_lat -s 8 -n 50000" ""
compare "tcp tag_bw 8 B" 10 M/s tcp "-t tag_bw -s 8 -n 300000" ""
compare "tcp tag_bw 1 MiB" 1.0 MiB/s tcp "-t tag_bw -s 1048576 -n 3000" "" "UCX_RNDV_SCHEME=put_zcopy"

# UCX moves large puts and gets, and even small gets, by system call unless it is
# kept to one of its transports that map memory.
mapped=("" "UCX_TLS=posix")
copied=("" "UCX_TLS=posix UCX_RNDV_THRESH=inf UCX_MM_SEG_SIZE=32k" "UCX_ZCOPY_THRESH=inf")
tcp=("" "UCX_RNDV_SCHEME=put_zcopy" "UCX_RNDV_THRESH=inf UCX_TCP_TX_SEG_SIZE=1m UCX_TCP_RX_SEG_SIZE=1m")
for test in ucp_put_lat ucp_am_lat stream_lat; do
	compare "shm $test 8 B" 1.0 ns shm "-t $test -s 8 -n 1000000" ""
done
compare "shm ucp_get 8 B" 1.0 ns shm "-t ucp_get -s 8 -n 300000" "${mapped[@]}"
for test in ucp_add ucp_fadd ucp_swap ucp_cswap; do
	compare "shm $test 8 B" 1.0 ns shm "-t $test -s 8 -n 3000000" ""
done
for test in ucp_put_bw ucp_get; do
	compare "shm $test 1 MiB" 1.0 MiB/s shm "-t $test -s 1048576 -n 4000" "${mapped[@]}"
done
for test in ucp_am_bw stream_bw; do
	compare "shm $test 1 MiB" 1.0 MiB/s shm "-t $test -s 1048576 -n 4000" "${copied[@]}"
done
for test in ucp_put_lat ucp_am_lat stream_lat ucp_get ucp_add ucp_fadd ucp_swap ucp_cswap; do
	compare "tcp $test 8 B" 1.0 ns tcp "-t $test -s 8 -n 25000" ""
done
for test in ucp_put_bw ucp_get ucp_am_bw stream_bw; do
	compare "tcp $test 1 MiB" 1.0 MiB/s tcp "-t $test -s 1048576 -n 1200" "${tcp[@]}"
done
exit $missed
