#!/usr/bin/env bash
# Runs a batch of 4,096 scattered 4 KiB blocks in alternation with one transfer
# of 16 MiB, and prints the batch's speed over the other's as a Markdown table.
#
#   PAIRS  rounds for each case; default 11
#
# The exit status is 1 if a ratio is under 0.7.
set -euo pipefail
export LC_ALL=C
cd "$(dirname "$0")/.."
dir=$(mktemp -d)
trap 'rm -rf "$dir"' EXIT
go build -o "$dir/weft" ./cmd/weft

speed() { "$dir/weft" perf --spawn -c 0,1 -O 1 --duration 400ms -f "$@" | awk 'END { print $6 }'; }

missed=0
echo "| Case | Batch | Contiguous | Ratio | Range |"
echo "|---|---|---|---|---|"
for target in "shm mapped" "shm registered --register" "tcp served"; do
	read -r path region flag <<<"$target"
	export WEFT_TRANSPORTS=$path
	for tests in "put_batch ucp_put_bw" "get_batch ucp_get"; do
		read -r batch whole <<<"$tests"
		for ((round = 0; round < ${PAIRS:-11}; round++)); do
			echo "$(speed -t "$batch" -s 4k --blocks 4096 ${flag:+"$flag"}) $(speed -t "$whole" -s 16M ${flag:+"$flag"})"
		done | awk '{ print $1 / $2, $1, $2 }' | sort -g | awk -v name="$path $batch, $region" '
			{ ratio[NR] = $1; batch[NR] = $2; whole[NR] = $3 }
			END {
				m = int((NR + 1) / 2)
				printf "| %s | %.0f MiB/s | %.0f MiB/s | %.2f%s | %.2f-%.2f |\n", name, batch[m], whole[m], ratio[m], ratio[m] < 0.7 ? " MISSED" : "", ratio[1], ratio[NR]
				exit ratio[m] < 0.7
			}' || missed=1
	done
done
exit $missed
