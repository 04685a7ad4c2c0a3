#!/usr/bin/env bash
# Runs the shared-memory tests, built for arm64, under qemu-user. That shows the
# portable code and the system calls at work. It cannot show arm64's weaker ordering
# of memory, since the host's processor does the loads and stores.
# It needs Debian's qemu-user and libc6-arm64-cross.
set -euo pipefail
cd "$(dirname "$0")/.."
export GOARCH=arm64 QEMU_LD_PREFIX=/usr/aarch64-linux-gnu WEFT_TEST_EMULATOR=qemu-aarch64

# The simulated GPU's driver is compiled for the host. The other tests need seccomp, which qemu-user lacks.
skip='GPU|(FallsBackWithItsReason|IfMemoryCannotBeShared)/no_(memfd|sendmsg)|AdmitsOnlyItsOwnUser|CallersCannotBeKnown'
WEFT_TEST_PATH=shm go test -exec "$PWD/scripts/on-one-processor.sh qemu-aarch64" -p 1 -vet=off -short -skip "$skip" "$@" \
	./test/conformance ./test/host . ./internal/transport/shm ./internal/mem ./internal/sys/ffi
