#!/usr/bin/env bash
# Runs a net.Conn, net/http and gRPC between two processes, on each network in
# turn, and prints the median time of a round trip in microseconds as a Markdown
# table.
#
#   ROUNDS  default 7
#
# The exit status is 1 unless a net.Conn on shared memory is 10 times faster than
# one on loopback TCP.
set -euo pipefail
export LC_ALL=C
cd "$(dirname "$0")/.."
dir=$(mktemp -d)
trap 'rm -rf "$dir"' EXIT
go test -c -o "$dir/bench" ./bench
go -C examples/grpc test -c -o "$dir/grpc"

for ((round = 0; round < ${ROUNDS:-7}; round++)); do
	"$dir/bench" -test.run '^$' -test.bench 'Conn|HTTP' -test.benchtime 400ms -test.cpu "$(nproc)"
	"$dir/grpc" -test.run '^$' -test.bench GRPC -test.benchtime 400ms -test.cpu "$(nproc)"
done | awk '/^Benchmark/ { sub(/^Benchmark/, "", $1); sub(/-[0-9]+$/, "", $1); print $1, $3 / 1000 }' | sort -k2g | awk '
	{ times[$1, ++count[$1]] = $2 }
	function median(name) { return times[name, int((count[name] + 1) / 2)] }
	END {
		print "| Case | Loopback TCP | Unix socket | Weft on shm | Weft on TCP |\n|---|---|---|---|---|"
		cases = split("Conn/8 HTTP/8 HTTP/1048576 GRPC/8 GRPC/1048576", name)
		split("tcp unix weft-shm weft-tcp", network)
		for (i = 1; i <= cases; i++) {
			printf "| %s |", name[i]
			for (j = 1; j <= 4; j++) printf (median(name[i] "/" network[j]) < 10 ? " %.2f |" : " %.0f |"), median(name[i] "/" network[j])
			print ""
		}
		exit 10 * median("Conn/8/weft-shm") > median("Conn/8/tcp")
	}'
