#!/usr/bin/env bash
# Runs the tests that need real RDMA libraries. A test that skips is a failure, and so is a run of none.
# It needs root, Debian, libfabric and micromamba.
#
#   scripts/test-rdma.sh [ofi|verbs|perftest|hosts]    the default is all
#
#   ofi       test/conformance and test/rdma over libfabric's software providers and a stand-in for EFA, on this machine
#   verbs     test/conformance, test/rdma and the tool's tests over soft-RoCE, in scripts/rdma-vm
#   perftest  the perftest programs against Debian's, in scripts/rdma-vm
#   hosts     test/hosts, bench/rdma.sh and weft mesh, between the two guests of scripts/rdma-vm --two
set -euo pipefail
cd "$(dirname "$0")/.."
part=${1:-all}
case $part in all | ofi | verbs | perftest | hosts) ;; *)
	echo "usage: $0 [ofi|verbs|perftest|hosts]" >&2
	exit 2
	;;
esac

mkdir -p bin
dir=$(mktemp -d "$PWD/bin/rdma.XXXXXX") # The guest can see this folder.
trap 'rm -rf "$dir"' EXIT
go test -c -vet=off -o "$dir/" ./test/conformance ./test/rdma ./cmd/weft
cc -shared -fPIC -O1 -pthread -ffp-contract=off -o "$dir/libcuda.so" internal/testing/gputest/testdata/libcuda.c
cc -shared -fPIC -o "$dir/card.so" test/rdma/testdata/card.c -Wl,--no-as-needed -libverbs
cc -shared -fPIC -o "$dir/devices.so" cmd/weft/testdata/devices.c -Wl,--no-as-needed,-Bsymbolic -libverbs

# Each of these is a part of a shell command.
at=$(printf %q "$dir")
flags='-test.v -test.timeout 40m'
conformance="WEFT_TEST_ALL=1 $at/conformance.test $flags"
rdma="WEFT_TEST_ALL=1 $at/rdma.test $flags"
tool="$at/weft.test $flags"
with_gpu="export WEFT_TEST_LIBCUDA=$at/libcuda.so"
with_card="WEFT_TEST_LIBIBVERBS=$at/card.so"

# These are the conformance tests that -test.short skips, since they wait for timeouts.
sleepers='IdleNode|IsNotDead|WaitUntilSleeps|PayloadGivesUp'
# This is one too, and it needs a second network namespace, which soft-RoCE cannot reach.
two_hosts=SilentHost
# These send between all kinds of GPU memory, which is worth their time only where a device reaches that memory.
all_kinds='BetweenAllKinds|MixKinds|AcrossKinds'

libfabric_version=2.6.0 # This one comes from conda-forge.

export RDMA_VM_TIMEOUT=3000

check() {
	local name=$1 status=0
	shift
	"$@" >"$dir/log" 2>&1 || status=$?
	if ((status)) || grep -q -e '--- SKIP' -e 'no tests to run' "$dir/log"; then
		grep -v -e '^=== ' -e '--- PASS' "$dir/log" >&2
		echo "$name: failed" >&2
		return 1
	fi
	echo "$name: $(grep -c '^--- PASS' "$dir/log") tests passed, by second $SECONDS"
}

if [[ $part == all || $part == ofi ]]; then
	ofi="$with_gpu WEFT_TEST_PATH=ofi; $conformance -test.skip '$all_kinds"
	brief="|$sleepers|$two_hosts' -test.short"
	check "ofi over tcp;ofi_rxm" env FI_PROVIDER='tcp;ofi_rxm' bash -c "$ofi'"
	check "ofi over udp;ofi_rxd" env FI_PROVIDER='udp;ofi_rxd' bash -c "$ofi$brief"
	own="WEFT_TEST_PATH=ofi $rdma -test.run"
	check "ofi's own tests over tcp;ofi_rxm" env FI_PROVIDER='tcp;ofi_rxm' bash -c "$own ^TestOFI"

	newer=${XDG_CACHE_HOME:-$HOME/.cache}/weft-ci/libfabric-$libfabric_version
	[ -f "$newer/lib/libfabric.so.1" ] || micromamba create -y -q -p "$newer" -c conda-forge "libfabric=$libfabric_version"
	on_newer=(env FI_PROVIDER=tcp WEFT_TEST_LIBFABRIC="$newer/lib/libfabric.so.1")
	check "ofi over tcp, libfabric $libfabric_version" "${on_newer[@]}" bash -c "$ofi$brief && $own '^TestOFI|OverOFI'"

	cc -shared -fPIC -o "$dir/efa.so" test/rdma/testdata/efa.c \
		-Wl,--no-as-needed "$newer/lib/libfabric.so.1" -Wl,-rpath,"$newer/lib"
	on_efa=(env FI_PROVIDER=tcp FI_TCP_MAX_RX_SIZE=128 WEFT_TEST_LIBFABRIC="$dir/efa.so") # That size makes endpoints small.
	check "ofi with EFA's limits" "${on_efa[@]}" bash -c "$ofi$brief"
	# The stand-in's devices only claim to do reads and writes, so they cannot stop one as its region closes.
	accesses='PutAndGetMoveExactly|BatchesScatter|FenceKeeps|ManyGets|GPUBatches|GPUDataIsThere'
	check "ofi with EFA's limits and its RDMA" "${on_efa[@]}" WEFT_TEST_EFA_RDMA=3 \
		bash -c "$ofi$brief -test.run '$accesses' && $own '^TestOFI|^TestEFA' -test.skip ClosedRegion"
fi
if [[ $part == all || $part == verbs ]]; then
	# The device that DeletedRail deletes does not come back, so that test runs last.
	check "verbs" scripts/rdma-vm "$with_gpu WEFT_TEST_PATH=verbs WEFT_TEST_VM=1
		$conformance -test.skip '$all_kinds|$sleepers|$two_hosts' -test.short &&
		$conformance -test.run '$sleepers' -test.parallel 1 &&
		$with_card $conformance -test.run GPU -test.short &&
		$with_card $rdma -test.run ^TestCard &&
		$tool -test.run Verbs &&
		$rdma -test.skip 'OFI|^TestEFA|^TestCard|DeletedRail' &&
		$rdma -test.run DeletedRail"
fi
if [[ $part == all || $part == perftest ]]; then
	check "perftest" scripts/rdma-vm "$with_gpu WEFT_TEST_VM=1 WEFT_TEST_CARD_LIBRARY=$at/card.so
		export WEFT_TEST_DEVICES_LIBRARY=$at/devices.so
		$tool -test.run ^TestPerftest"
fi
if [[ $part == all || $part == hosts ]]; then
	go test -c -vet=off -o "$dir/" ./test/hosts
	go build -o "$dir/" ./cmd/weft
	# The report has the tests that change nothing. It must list the others as not checked, and they run next.
	harmless='TrafficUsesEveryRail|DSCP'
	RDMA_VM_TIMEOUT=900 check "hosts" scripts/rdma-vm --two "export WEFT_TEST_VM=1 WEFT_HANDSHAKE_TIMEOUT=30s
		WEFT_TRANSPORTS=verbs BIN=$at SSH=on-host TIMEOUT=2m SCALE=10000 bench/rdma.sh 203.0.113.2 >\$TMPDIR/report
		status=\$?
		cat \$TMPDIR/report
		((status == 0)) &&
		[[ \$(grep -E '$harmless' \$TMPDIR/report | grep -c '| passed |') == 3 ]] &&
		! grep '^| .Test' \$TMPDIR/report | grep -Ev '$harmless|not checked' &&
		WEFT_TEST_PEER=203.0.113.2 WEFT_TEST_SSH=on-host WEFT_TEST_DISRUPTIVE=1 $at/hosts.test $flags -test.skip '$harmless' &&
		WEFT_TEST_PEER=203.0.113.2 $tool -test.run ^TestGuestsMesh"
fi
