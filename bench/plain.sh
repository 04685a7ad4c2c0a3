#!/usr/bin/env bash
# Runs a user's plain Send/Recv loop, unpinned, in alternation with weft perf,
# pinned, and prints the plain loop's latency over the benchmark's.
#
#   PAIRS  rounds for each path; default 11
set -euo pipefail
export LC_ALL=C
cd "$(dirname "$0")/.."
dir=$(mktemp -d)
trap 'rm -rf "$dir"' EXIT
go build -o "$dir/weft" ./cmd/weft
go test -c -o "$dir/plain" ./bench

for path in shm tcp; do
	for ((round = 0; round < ${PAIRS:-11}; round++)); do
		plain=$("$dir/plain" -test.bench "PlainLoop/$path" -test.benchtime 500ms | awk '/one-way/ { print $5 }')
		WEFT_TRANSPORTS=$path "$dir/weft" perf --spawn -c 0,1 -t tag_lat --duration 500ms -f |
			awk -v plain="$plain" 'END { print plain * $8 / 1e9 }'
	done | sort -g | awk -v path=$path '
		{ v[NR] = $1 }
		END { printf "%s: median %.2f, range %.2f-%.2f\n", path, (v[int((NR + 1) / 2)] + v[int(NR / 2) + 1]) / 2, v[1], v[NR] }'
done
