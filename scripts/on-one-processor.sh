#!/usr/bin/env bash
# Runs a command, and all that it starts, on the first processor that this process may use.
#
# Programs under qemu-aarch64 need that, and so do their peers. On x86 the emulator lets a load-acquire pass an
# earlier store-release, which arm64 forbids. Go's atomic loads and stores are those two instructions, so a side
# that goes to sleep could miss its wake-up. On one processor, no other thread can see the difference.
set -euo pipefail
exec taskset -c "$(awk '/^Cpus_allowed_list/ { print $2 + 0 }' /proc/self/status)" "$@"
