#!/usr/bin/env bash
# Runs the long forms of the tests that go test and .ci/run keep short. All of them take about
# seven hours, most of it in fuzzing. It needs what .ci/run installs, and root.
#
#   scripts/soak.sh [simulation|faults|repeat|fuzz]...    the default is all four
#
#   SEED       seeds the faults; the default is the time
#   FUZZ_TIME  how long each fuzz target runs; the default is 10m
set -euo pipefail
cd "$(dirname "$0")/.."
export WEFT_TEST_ALL=1
(($#)) || set -- simulation faults repeat fuzz

for campaign; do
	printf '== [%ds] %s\n' $SECONDS "$campaign"
	case $campaign in
	simulation) go test ./internal/proto -run HoldInSimulation -seeds 100000 -all -timeout 1h ;;
	faults) go test ./test/faults -v -timeout 2h -kills 1000 -seed "${SEED:-$(date +%s)}" ;;
	repeat) go test -race -count 3 -timeout 2h . ./test/conformance ./test/host ./test/gpu ./internal/gpu ./cmd/weft ;;
	fuzz) scripts/fuzz.sh "${FUZZ_TIME:-10m}" ;;
	*)
		echo "usage: $0 [simulation|faults|repeat|fuzz]..." >&2
		exit 2
		;;
	esac
done
