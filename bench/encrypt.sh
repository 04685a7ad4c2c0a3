#!/usr/bin/env bash
# Runs weft perf over loopback TCP, plain and encrypted in alternation, and prints
# the medians as a Markdown table. The ratio is the encrypted speed over the plain.
#
#   PAIRS  rounds for each case; default 7
#   CPUS   the client's and the server's; default 0,1
#
# For the time of a handshake: go test -run '^$' -bench Handshake .
set -euo pipefail
cd "$(dirname "$0")/.."
. bench/compare.sh
dir=$(mktemp -d)
trap 'rm -rf "$dir"' EXIT
go build -o "$dir/weft" ./cmd/weft
WEFT_SECRET=$(head -c 24 /dev/urandom | base64)
export WEFT_SECRET WEFT_TRANSPORTS=tcp

# row NAME COLUMN FORMAT FIGURE FLAGS... FIGURE makes what is shown of the column's v.
row() {
	local name=$1 column=$2 format=$3 figure=$4 runs=() round encrypt
	shift 4
	for ((round = 0; round < ${PAIRS:-7}; round++)); do
		for encrypt in $((round % 2)) $((1 - round % 2)); do
			runs[encrypt]+=" $(WEFT_ENCRYPT=$encrypt WEFT_CLEARTEXT=$((1 - encrypt)) timeout 60 \
				"$dir/weft" perf --spawn -c "${CPUS:-0,1}" --duration 500ms -f "$@" |
				awk -v c="$column" 'END { print $c }')"
		done
	done
	# shellcheck disable=SC2086 # the runs are a list
	awk -v p="$(median ${runs[0]})" -v e="$(median ${runs[1]})" "
		function show(v) { return sprintf(\"$format\", $figure) }
		BEGIN { printf \"| $name | %s | %s | %.2fx |\\n\", show(p), show(e), e / p }"
}

echo "| Case | Plain | Encrypted | Ratio |"
echo "|---|---|---|---|"
row "8 B latency" 8 "%.2f µs" "1e6 / v" -t tag_lat -s 8
row "8 B rate" 8 "%.2f M/s" "v / 1e6" -t tag_bw -s 8
row "1 MiB bandwidth" 6 "%.0f MiB/s" v -t tag_bw -s 1M
