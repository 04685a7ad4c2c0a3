#!/usr/bin/env bash
# Runs the conformance suite over the real libraries: over verbs in scripts/rdma-vm, and
# over libfabric's software providers here. Then runs the perftest programs against
# Debian's, in that machine. A test that skips is a failure. It needs root, Debian, and libfabric.
#
#   scripts/test-rdma.sh [verbs|ofi|perftest]
set -euo pipefail
cd "$(dirname "$0")/.."
mkdir -p bin
dir=$(mktemp -d "$PWD/bin/rdma.XXXXXX") # the guest sees this folder
trap 'rm -rf "$dir"' EXIT
go test -c -o "$dir/weft.test" .
go test -c -o "$dir/command.test" ./cmd/weft
cc -shared -fPIC -O1 -pthread -ffp-contract=off -o "$dir/libcuda.so" internal/testing/gputest/testdata/libcuda.c
cc -shared -fPIC -o "$dir/card.so" test/rdma/testdata/card.c -Wl,--no-as-needed -libverbs

# These use no path, or name their own.
others='Example|Fuzz|BadSettings|EnvironmentFills|PastALimit|PathSays|FallsBack|Backlog|FourGiB|TestCard'
others+='|AgesRun|Watchdog|StuckLock|ManySnapshots|GPU([^TDC]|Deadlock|Tagged)'
others+='|Relayed|SlowLink|StoppedReader|BlackHole|OfABurst|SlowDialler|StalledCallers'
suite="WEFT_TEST_ALL=1 WEFT_TEST_LIBCUDA=$(printf %q "$dir/libcuda.so") $(printf %q "$dir/weft.test") -test.v -test.timeout 25m"

export RDMA_VM_TIMEOUT=3000

check() {
	local name=$1 status=0
	shift
	"$@" >"$dir/log" 2>&1 || status=$?
	if ((status)) || grep -q -e '--- SKIP' "$dir/log"; then
		grep -v -e '^=== ' -e '--- PASS' "$dir/log" >&2
		echo "$name: failed" >&2
		return 1
	fi
	echo "$name: $(grep -c '^--- PASS' "$dir/log") tests passed, by second $SECONDS"
}

if [ "${1:-ofi}" = ofi ]; then
	ofi="WEFT_TEST_PATH=ofi $suite -test.skip '$others|Verbs"
	brief="|IdleNode|SilentHost|IsNotDead|WaitUntilSleeps|PayloadGivesUp' -test.short"
	check "ofi over tcp;ofi_rxm" bash -c "FI_PROVIDER='tcp;ofi_rxm' $ofi'"
	check "ofi over udp;ofi_rxd" bash -c "FI_PROVIDER='udp;ofi_rxd' $ofi$brief"
	check "ofi, reordered" bash -c "FI_PROVIDER='tcp;ofi_rxm' WEFT_TEST_REORDER=1 $ofi$brief"
fi
if [ "${1:-verbs}" = verbs ]; then
	# Soft-RoCE does not cross network namespaces, so there is no second host to silence.
	gpu='GPU(Tagged|Active|PutAndGet|Batches|OrderHolds|Truncation|CancelAt|DataIs|NothingLands|CloseDelivers|FreedMemory)'
	check "verbs" scripts/rdma-vm "export WEFT_TEST_PATH=verbs WEFT_TEST_VM=1
		$suite -test.skip '$others|Verbs|SilentHost|IsNotDead|IdleNode|WaitUntilSleeps|PayloadGivesUp' -test.short &&
		$suite -test.run 'IsNotDead|IdleNode|WaitUntilSleeps|PayloadGivesUp' -test.parallel 1 &&
		WEFT_TEST_LIBIBVERBS=$(printf %q "$dir/card.so") $suite -test.run 'TestCard|$gpu' -test.short &&
		WEFT_TEST_LIBCUDA=$(printf %q "$dir/libcuda.so") $(printf %q "$dir/command.test") -test.v -test.run Verbs &&
		$suite -test.run Verbs -test.skip DeletedRail && $suite -test.run DeletedRail"
fi
if [ "${1:-perftest}" = perftest ]; then
	check "perftest" scripts/rdma-vm "WEFT_TEST_VM=1 WEFT_TEST_CARD_LIBRARY=$(printf %q "$dir/card.so") \
		WEFT_TEST_LIBCUDA=$(printf %q "$dir/libcuda.so") $(printf %q "$dir/command.test") -test.v -test.timeout 40m -test.run ^TestPerftest"
fi
