#!/usr/bin/env bash
# Builds the working tree's archives for Linux on amd64 and arm64, and SHA256SUMS.
# The same files, version, Go release and time give the same bytes. The time is
# SOURCE_DATE_EPOCH, or else the last commit's. It needs Go, git, GNU tar and gzip.
#
#   scripts/release.sh v1.0.0 [FOLDER]    the default folder is bin/release
set -euo pipefail

if (($# < 1 || $# > 2)) || ! [[ $1 =~ ^v[0-9]+\.[0-9]+\.[0-9]+(-[0-9A-Za-z.-]+)?$ ]]; then
	echo "usage: $0 vMAJOR.MINOR.PATCH[-PRERELEASE] [FOLDER]" >&2
	exit 2
fi
version=$1
out=$(realpath -m -- "${2:-$(dirname "$0")/../bin/release}")
cd "$(dirname "$0")/.."
time=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct)}

# With cgo, the binary would need a glibc as new as this machine's. Without, it names
# no version of it. docs/dev/releasing.md says what that costs.
export CGO_ENABLED=0 GOOS=linux GOAMD64=v1 GOARM64=v8.0 GOWORK=off GOFLAGS='-trimpath -buildvcs=false' LC_ALL=C
unset GOEXPERIMENT GOFIPS140 GZIP TAR_OPTIONS

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# licences copies the licence files of the module in one folder to another.
licences() {
	mkdir -p "$2"
	find "$1/" -maxdepth 1 \( -iname '*licen[cs]e*' -o -iname 'copying*' -o -iname 'notice*' -o -name PATENTS \) \
		-exec cp -R --no-preserve=mode -t "$2" {} +
	if [ -z "$(ls "$2")" ]; then
		echo "$0: $1 has no licence file" >&2
		return 1
	fi
}

# A binary for this machine lists the links and writes the completions.
GOOS=$(go env GOHOSTOS) GOARCH=$(go env GOHOSTARCH) go build -o "$work/weft" ./cmd/weft
links=$("$work/weft" __completeNoDesc '' 2>/dev/null | grep -E '^(ib|ucx)_')

mkdir -p "$out"
archives=()
for arch in amd64 arm64; do
	name=weft-$version-linux-$arch
	top=$work/$name share=$work/$name/share doc=$work/$name/share/doc/weft
	mkdir -p "$top/bin" "$doc" "$share"/{bash-completion/completions,zsh/site-functions,fish/vendor_completions.d}

	GOARCH=$arch go build -ldflags "-X main.release=$version" -o "$top/bin/weft" ./cmd/weft
	for link in $links; do
		ln -s weft "$top/bin/$link"
	done
	"$work/weft" completion bash >"$share/bash-completion/completions/weft"
	"$work/weft" completion zsh >"$share/zsh/site-functions/_weft"
	"$work/weft" completion fish >"$share/fish/vendor_completions.d/weft.fish"

	git ls-files -z LICENSE README.md CHANGELOG.md docs examples | xargs -0 cp --parents -t "$doc"
	licences "$(go env GOROOT)" "$doc/licences/go"
	GOARCH=$arch go list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}} {{.Dir}}{{end}}{{end}}' ./cmd/weft | sort -u |
		while read -r module dir; do
			licences "$dir" "$doc/licences/$module"
		done

	tar -C "$work" -c --format=gnu --sort=name --mtime="@$time" --owner=0 --group=0 --numeric-owner --mode=u=rwX,go=rX,a-s "$name" |
		gzip -n >"$out/$name.tar.gz"
	archives+=("$name.tar.gz")
done
cd "$out"
sha256sum "${archives[@]}" | tee SHA256SUMS
