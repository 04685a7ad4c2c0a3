#!/usr/bin/env bash
# Runs UCX and Weft in alternation, one process on each of two CPUs, and prints
# Weft's speed over UCX's as a Markdown table. docs/performance.md has the method.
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
export LC_ALL=C

ucx=${UCX_PREFIX:+$UCX_PREFIX/bin/}ucx_perftest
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
export UCX_NET_DEVICES=lo

# measure COLUMN SETTINGS PROGRAM... -- FLAGS... prints one column of the final
# row, which both tools lay out alike, or nothing if the run fails.
measure() {
	local column=$1 settings program=() port=$((10000 + RANDOM % 20000)) server
	read -ra settings <<<"$2"
	shift 2
	while [ "$1" != -- ]; do
		program+=("$1")
		shift
	done
	shift
	env "${settings[@]}" timeout 60 "${program[@]}" -p $port -c "$server_cpu" >/dev/null 2>&1 &
	server=$!
	for _ in $(seq 200); do
		[ -z "$(ss -Hltn "sport = $port")" ] || break
		sleep 0.01
	done
	env "${settings[@]}" timeout 60 "${program[@]}" 127.0.0.1 -p $port -c "$client_cpu" -f "$@" 2>/dev/null |
		awk -v c="$column" 'NF == 8 && $1 ~ /^[0-9]+$/ { v = $c } END { if (v != "") print v }' || true
	kill $server 2>/dev/null || true
	wait $server || true
}

median() { printf '%s\n' "$@" | sort -g | awk '{ v[NR] = $1 } END { print (v[int((NR + 1) / 2)] + v[int(NR / 2) + 1]) / 2 }'; }

missed=0

# compare NAME TARGET UNIT TRANSPORT FLAGS UCX_SETTINGS...
# Each round runs every UCX setting and Weft once, and Weft's place in the round
# moves on each time. The setting with the best median is the one to beat.
compare() {
	local name=$1 target=$2 unit=$3 transport=$4 flags column round i value
	read -ra flags <<<"$5"
	shift 5
	[[ $name =~ $pattern ]] || return 0
	local tunings=("$@") runs=() tls=${transport/shm/sm}
	local weft=${#tunings[@]}
	# The columns are "overall". A latency is taken from the message rate, which
	# has more digits.
	case $unit in MiB/s) column=6 ;; *) column=8 ;; esac
	for ((round = 0; round < pairs; round++)); do
		for ((i = round; i <= round + weft; i++)); do
			local who=$((i % (weft + 1)))
			if ((who == weft)); then
				value=$(measure $column "WEFT_TRANSPORTS=$transport" "$WEFT_BENCH_BINARY" perf -- "${flags[@]}")
			else
				value=$(measure $column "UCX_TLS=$tls ${tunings[who]}" "$ucx" -- "${flags[@]}")
			fi
			[ -n "$value" ] || {
				echo "$name: a run of ${tunings[who]-Weft} failed or hung" >&2
				exit 2
			}
			runs[who]+=" $value"
		done
	done
	local best=0 medians=()
	for ((i = 0; i <= weft; i++)); do
		# shellcheck disable=SC2086 # the runs are a list
		medians[i]=$(median ${runs[i]})
		echo "$name, ${tunings[i]-Weft}:${runs[i]}" >&2
		if ((i < weft)) && awk "BEGIN { exit !(${medians[i]} > ${medians[best]}) }"; then best=$i; fi
	done
	local ratios
	mapfile -t ratios < <(awk -v w="${runs[weft]}" -v u="${runs[best]}" \
		'BEGIN { n = split(w, a); split(u, b); for (i = 1; i <= n; i++) print a[i] / b[i] }' | sort -g)
	awk -v name="$name" -v unit="$unit" -v target="$target" -v tuning="${tunings[best]:-default}" \
		-v u="${medians[best]}" -v w="${medians[weft]}" -v r="$(median "${ratios[@]}")" -v lo="${ratios[0]}" -v hi="${ratios[-1]}" '
		function show(v) {
			return unit == "ns" ? sprintf("%.0f ns", 1e9 / v) : unit == "M/s" ? sprintf("%.2f M/s", v / 1e6) : sprintf("%.0f MiB/s", v)
		}
		BEGIN {
			printf "| %s | %s | %s | %.2fx | %.2f-%.2f | %sx%s | %s |\n", name, show(w), show(u), r, lo, hi, target, r < target ? " MISSED" : "", tuning
			exit r < target
		}' || missed=1
}

pattern=${1:-}
shm=("" "UCX_RNDV_THRESH=inf" "UCX_RNDV_THRESH=inf UCX_MM_SEG_SIZE=32k")
echo "| Case | Weft | UCX | Ratio | Range | Target | UCX's best setting |"
echo "|---|---|---|---|---|---|---|"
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
