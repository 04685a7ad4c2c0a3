#!/usr/bin/env bash
# The tests and benchmarks that need a real GPU. Building needs Go and no GPU, and
# running needs an NVIDIA driver and no Go.
#
#   bench/gpu.sh build DIR       builds them into DIR, which can be copied anywhere
#   DIR/gpu.sh test [PATTERN]    runs the tests whose names match
#   DIR/gpu.sh streams           measures stream-ordered operations and batches
#   DIR/gpu.sh allocators        measures the pool and virtual-memory allocators beside plain memory
#   DIR/gpu.sh plain             measures plain slices beside the driver's own copy
#   DIR/gpu.sh words             measures atomic operations and signals
#   DIR/gpu.sh ucx [PATTERN]     runs UCX and Weft in alternation, as ucx.sh does
#
#   UCX_PREFIX  where UCX 1.22 is installed, with the CUDA runtime's library on
#               LD_LIBRARY_PATH; default: ucx_perftest on PATH
#   PAIRS       rounds for each case; default 5
#   CPUS        the server's and the client's CPU for ucx; default "2 6"
#
# Nothing else may use the GPU meanwhile. The exit status is 1 if a test fails or a
# target is missed. UCX's server listens on every address while it runs.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=bench/compare.sh
source "$here/compare.sh"
pairs=${PAIRS:-5} pattern=${2:-}
read -r server_cpu client_cpu <<<"${CPUS:-2 6}"
WEFT_BENCH_BINARY=$here/weft

build() {
	mkdir -p "$1"
	local out
	out=$(cd "$1" && pwd)
	cd "$here/.."
	export CGO_ENABLED=0 GOFLAGS=-ldflags=-s # so that they need no particular C library
	go build -o "$out/" ./cmd/weft ./examples/halo
	go test -c -o "$out/command.test" ./cmd/weft
	go test -c -o "$out/watchdog.test" ./internal/gpu
	go test -c -o "$out/" ./test/conformance ./test/gpu ./cuda ./cluster ./examples/kvcache
	cp bench/gpu.sh bench/compare.sh "$out/"
}

tests() {
	for binary in conformance gpu watchdog command cuda cluster kvcache; do
		WEFT_TEST_GPU=1 timeout 600 "$here/$binary.test" -test.run "^TestGPU.*$pattern" -test.v -test.timeout 500s || missed=1
	done
	timeout 60 "$here/halo" -steps 50 || missed=1
}

# alone COLUMN FLAGS... prints the median of a column of Weft's final row.
alone() {
	local column=$1 values=()
	shift
	for ((round = 0; round < pairs; round++)); do
		values+=("$(timeout 60 "$WEFT_BENCH_BINARY" perf --spawn --duration 300ms -f "$@" | awk -v c="$column" 'END { print $c }')")
	done
	median "${values[@]}"
}

streams() {
	for test in cuda_lat cuda_wrap_lat; do
		alone 4 -t $test | awk -v t=$test '{ printf "%s 8 B: %.1f µs%s\n", t, $1, $1 < 25 ? "" : " MISSED"; exit $1 >= 25 }' || missed=1
	done
	for test in put_batch get_batch; do
		echo "$test of 4,096 blocks of 4 KiB: $(alone 6 -t $test -m cuda -s 4k) MiB/s"
	done
	timeout 120 "$here/halo"
}

# allocators prints each allocator's median rate, and its ratio to that of cuMemAlloc's memory.
allocators() {
	local log case kind plain rate
	log=$(for ((round = 0; round < pairs; round++)); do
		WEFT_TEST_GPU=1 timeout 120 "$here/gpu.test" -test.run '^$' -test.bench GPUAllocators -test.benchtime 200ms || exit 2
	done)
	echo "| Case | Memory | Rate | Ratio to plain memory |"
	echo "|---|---|---|---|"
	for case in {stream,ping-pong}/{1,64}MiB; do
		for kind in plain segments unshareable pool; do
			# shellcheck disable=SC2046 # the rates are a list
			rate=$(median $(awk -v name="/$kind/$case" 'index($1, name) { print $5 / 1.048576 }' <<<"$log"))
			[ $kind != plain ] || plain=$rate
			awk -v c="$case" -v k=$kind -v r="$rate" -v p="$plain" 'BEGIN {
				printf "| %s | %s | %.0f MiB/s | %.2fx%s |\n", c, k, r, r / p, r < p / 2 ? " MISSED" : ""
				exit r < p / 2
			}' || missed=1
		done
	done
}

# driver NAME prints the rate of one case of BenchmarkGPUPageableCopy.
driver() {
	WEFT_TEST_GPU=1 timeout 60 "$here/gpu.test" -test.run '^$' -test.bench "PageableCopy/$1" -test.benchtime 40x |
		awk '$NF == "MiB/s" { print $(NF - 1) }'
}

# plain runs the driver's copy and Weft's in alternation.
plain() {
	local way i theirs ours
	for way in up:host,cuda down:cuda,host; do
		theirs=() ours=()
		for ((i = 0; i < pairs; i++)); do
			theirs+=("$(driver "driver/${way%:*}")")
			ours+=("$(pairs=1 alone 6 -t tag_bw -m "${way#*:}" --plain -s 64M -w 4)")
		done
		echo "${way#*:}: the driver ${theirs[*]}, and Weft ${ours[*]}" >&2
		awk -v name="${way#*:}" -v w="$(median "${ours[@]}")" -v d="$(median "${theirs[@]}")" 'BEGIN {
			printf "%s 64 MiB: %.0f MiB/s, %.2fx of the driver at %.0f%s\n", name, w, w / d, d, w < 0.9 * d ? " MISSED" : ""
			exit w < 0.9 * d }' || missed=1
	done
}

words() {
	for test in ucp_add ucp_fadd ucp_put_lat put_signal_lat; do
		echo "$test 8 B: $(alone 4 -t $test -m cuda) µs"
	done
}

beside_ucx() {
	local shared=UCX_TLS=sm,cuda big="-t tag_bw -s 67108864"
	heading
	compare "cuda,cuda 8 B latency" 5 us shm "-t tag_lat -m cuda,cuda -n 3000" $shared
	compare "host,cuda 8 B latency" 5 us shm "-t tag_lat -m host,cuda -n 3000" $shared
	compare "cuda,host 8 B latency" 1.0 us shm "-t tag_lat -m cuda,host -n 20000" $shared
	compare "cuda,cuda 1 MiB" 1.1 MiB/s shm "-t tag_bw -s 1048576 -m cuda,cuda -n 40000" $shared
	compare "cuda,cuda 64 MiB" 0.97 MiB/s shm "$big -m cuda,cuda -n 6000" $shared
	for kinds in host,cuda cuda,host; do
		compare "$kinds 64 MiB, pinned" 1.0 MiB/s shm "$big -m $kinds -n 300" $shared
		weft_flag=--plain compare "$kinds 64 MiB, plain slices" 0 MiB/s shm "$big -m $kinds -n 60" $shared
	done
	compare "cuda,cuda 64 MiB over TCP" 5 MiB/s tcp "$big -m cuda,cuda -n 12 -w 2" UCX_TLS=tcp,cuda_copy
}

case ${1:-} in
build) build "${2:?build needs a directory}" ;;
test) tests ;;
streams) streams ;;
allocators) allocators ;;
plain) plain ;;
words) words ;;
ucx) beside_ucx ;;
*)
	sed -n '2,/^set/s/^# \?//p' "$0" >&2
	exit 2
	;;
esac
exit $missed
