#!/usr/bin/env bash
# Runs examples/cache, over shared memory and over TCP, in alternation with its twin on gRPC.
# It prints the medians of the rounds' figures and ratios.
#
#   bench/cache.sh [PATTERN]    PATTERN picks cases as CLIENTS/CONNECTIONS/BYTES/CALL, such as 64/3/100/get
#
#   PAIRS  rounds for each case; default 3
set -euo pipefail
export LC_ALL=C
cd "$(dirname "$0")/.."
dir=$(mktemp -d)
trap 'rm -rf "$dir"' EXIT
go test -c -o "$dir/weft" ./examples/cache
go -C examples/grpc test -c -o "$dir/grpc" ./cache

# run NAME BINARY prints a line for each case: the name, the case, the rate and the CPU time.
run() {
	"$dir/$2" -test.run '^$' -test.bench "Cache/$pattern" -test.benchtime 1x 2>"$dir/log" |
		awk -v name="$1" '/requests\/s/ { sub(/^BenchmarkCache\//, "", $1); sub(/-[0-9]+$/, "", $1); print name, $1, $5, $3 }' ||
		{ cat "$dir/log" >&2 && exit 2; }
}

pattern=${1:-}
for ((round = 0; round < ${PAIRS:-3}; round++)); do
	run grpc grpc
	WEFT_TRANSPORTS=shm run shm weft
	WEFT_TRANSPORTS=tcp run tcp weft
done | awk '
	function median(list,   v, n, i, j, t) {
		n = split(list, v)
		for (i = 2; i <= n; i++)
			for (j = i; j > 1 && v[j - 1] + 0 > v[j] + 0; j--) { t = v[j]; v[j] = v[j - 1]; v[j - 1] = t }
		return (v[int((n + 1) / 2)] + v[int(n / 2) + 1]) / 2
	}
	$1 == "grpc" {
		if (!($2 in rate)) cases[++count] = $2
		rate[$2] = $3; cpu[$2] = $4; rates[$2] = rates[$2] " " $3; cpus[$2] = cpus[$2] " " $4
		next
	}
	{ faster[$1, $2] = faster[$1, $2] " " $3 / rate[$2]; cheaper[$1, $2] = cheaper[$1, $2] " " $4 / cpu[$2] }
	END {
		print "| Clients/connections/bytes/call | gRPC: requests/s | CPU µs | Shared memory: rate | CPU | TCP: rate | CPU |"
		print "|---|---|---|---|---|---|---|"
		for (i = 1; i <= count; i++) {
			c = cases[i]
			printf "| %s | %.0f | %.0f | %.2fx | %.2fx | %.2fx | %.2fx |\n", c, median(rates[c]), median(cpus[c]),
				median(faster["shm", c]), median(cheaper["shm", c]), median(faster["tcp", c]), median(cheaper["tcp", c])
		}
	}'
