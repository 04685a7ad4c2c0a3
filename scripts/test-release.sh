#!/usr/bin/env bash
# Installs the working tree in each way that the README and docs/dev/releasing.md give,
# outside the checkout, and runs what it installed. It needs an amd64 machine, and
# Debian's qemu-user and libc6-arm64-cross.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD version=v0.0.1-test module=$(go list -m) modules=$(go env GOMODCACHE)
work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT

# expect runs a command, whose output must have a line that matches the pattern.
expect() {
	local pattern=$1 status=0
	shift
	printf '[%ds] %s\n' $SECONDS "${*//$work\//}"
	timeout 300 "$@" >"$work/log" 2>&1 || status=$?
	if ((status)) || ! grep -qE -- "$pattern" "$work/log"; then
		cat "$work/log" >&2
		echo "$0: wanted status 0 and a line with '$pattern'; the status is $status" >&2
		exit 1
	fi
}

measures() { expect '^ *shm .* MiB ' "$1" perf --spawn --duration 5ms -w 1; }

# readme prints the README's first block of code that has the text.
readme() {
	awk -v text="$1" '/^```/ { if (inside && index(block, text)) { printf "%s", block; found = 1; exit }; inside = !inside; block = ""; next }
		{ block = block $0 "\n" } END { if (!found) { print "README.md has no code with " text > "/dev/stderr"; exit 1 } }' "$checkout/README.md"
}

# A repository of one commit stands for the published one. Git may reach nothing but files.
export GIT_CONFIG_GLOBAL=$work/gitconfig GIT_CONFIG_NOSYSTEM=1 GIT_ALLOW_PROTOCOL=file SOURCE_DATE_EPOCH=1000000000
git config --global safe.directory "$checkout"
git config --global user.name test
git config --global user.email test@example.com
git config --global "url.file://$work/origin.insteadOf" "https://$module"
git init -q -b main "$work/origin"
git ls-files -z | xargs -0 cp -P --parents -t "$work/origin"
git -C "$work/origin" add -A
git -C "$work/origin" commit -q -m release
git -C "$work/origin" tag $version
cd "$work"
(umask 077 && git clone -q "file://$work/origin" clone)

echo "== The archives, which another folder and umask do not change"
expect arm64 "$checkout/scripts/release.sh" $version first
(umask 077 && expect arm64 clone/scripts/release.sh $version second)
cmp first/SHA256SUMS second/SHA256SUMS
expect OK env -C first sha256sum -c SHA256SUMS
for arch in amd64 arm64; do
	mkdir $arch
	tar -xzf first/weft-$version-linux-$arch.tar.gz --strip-components 1 -C $arch
	ls $arch/bin/{ucx_perftest,ib_{send,write,read,atomic}_{bw,lat}} \
		$arch/share/doc/weft/{LICENSE,docs/dev/releasing.md,licences/{go,github.com/ebitengine/purego}/LICENSE} >/dev/null
	if readelf --dyn-syms -W $arch/bin/weft | grep @GLIBC >&2; then
		echo "$0: the $arch binary depends on a version of glibc" >&2
		exit 1
	fi
done
expect "^weft $version .*linux/amd64" amd64/bin/weft --version
measures amd64/bin/weft
expect '^Final:' amd64/bin/ucx_perftest -l -t tag_lat -n 100
expect "This is weft $version" amd64/bin/ib_write_bw --version
expect '-F __start_weft weft' bash -c '. amd64/share/bash-completion/completions/weft && complete -p weft'

echo "== The arm64 archive, emulated"
export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu
pinned=$checkout/scripts/on-one-processor.sh
expect "^weft $version .*linux/arm64" qemu-aarch64 arm64/bin/weft --version
expect '^Final:' "$pinned" qemu-aarch64 arm64/bin/ucx_perftest -l -t tag_lat -n 100
# An emulated program cannot start another, so this starts the server as --spawn would.
for server in "qemu-aarch64 arm64/bin/weft" amd64/bin/weft; do
	(
		export WEFT_SECRET=$work WEFT_TRANSPORTS=shm
		coproc "$pinned" $server perf --spawned
		read -r -t 60 address <&"${COPROC[0]}"
		expect '"verified": ?true' "$pinned" qemu-aarch64 arm64/bin/weft perf "${address%:*}" -p "${address##*:}" \
			-t tag_bw --sizes 8:1M -n 20 --verify --json
	)
done

echo "== From a clone"
env -C clone GOBIN="$work/cloned" go install ./cmd/weft
measures cloned/weft

echo "== By the module's path"
# It has a cache of its own, or the next run would find this run's files under the version.
# The flags are the archive's, whose compiled packages it then shares.
GOBIN=$work/fetched GOMODCACHE=$work/modules GOPRIVATE=$module GOPROXY=file://$modules/cache/download GOSUMDB=off \
	CGO_ENABLED=0 GOFLAGS=-trimpath go install "$module/cmd/weft@$version"
expect "^weft $version " fetched/weft --version
measures fetched/weft

echo "== The README's program, in a fresh module"
mkdir hello
cd hello
go mod init example.com/hello
readme 'package main' >main.go
readme PATH_TO_CLONE | sed 's|PATH_TO_CLONE|../clone|' | bash -e
expect '^hello, with tag 7$' go run .
