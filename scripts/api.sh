#!/usr/bin/env bash
# Holds the exported API of every public package against the baseline in api/.
#
#   scripts/api.sh                  fails if they differ, and says whether a program could break
#   scripts/api.sh update           records additions, and the command's flags and variables
#   scripts/api.sh update --force   records an incompatible change too
set -euo pipefail
cd "$(dirname "$0")/.."
export LC_ALL=C

apidiff_version=v0.0.0-20261121134650-e1094eeca1b5
tools=${XDG_CACHE_HOME:-$HOME/.cache}/weft-ci/apidiff-$apidiff_version

mode=$*
case $mode in '' | update | 'update --force') ;; *)
	echo "usage: $0 [update [--force]]" >&2
	exit 2
	;;
esac
[ -x "$tools/apidiff" ] || GOBIN=$tools go install golang.org/x/exp/cmd/apidiff@$apidiff_version

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
module=$(go list -m)

# json_fields lists the names that a text's fields have in JSON, which apidiff ignores.
json_fields() {
	awk '$1 == "type" { type = $2 } match($0, /json:"[^",]*/) { print type "." $1 " as " substr($0, RSTART + 6, RLENGTH - 6) }' "$1" | sort
}

# changes prints how the code differs from the texts in a folder, which it compiles as
# a module of the same name. Further arguments are apidiff's.
changes() {
	local texts=$1 old text package
	shift
	old=$(mktemp -d -p "$work")
	cp go.mod go.sum "$old"
	for text in "$texts"/weft*.txt; do
		package=$(basename "$text" .txt | sed 's/^weft//; s|\.|/|g')
		mkdir -p "$old$package"
		sed 's/^func .*/& { panic(0) }/' "$text" >"$old$package/api.go"
	done
	for text in "$texts"/weft*.txt; do
		package=$module$(basename "$text" .txt | sed 's/^weft//; s|\.|/|g')
		if [ ! -f "$work/now/${text##*/}" ]; then
			echo "$package: removed"
			continue
		fi
		env -C "$old" "$tools/apidiff" -w "$work/export" "$package"
		{
			"$tools/apidiff" "$@" "$work/export" "$package"
			comm -23 <(json_fields "$text") <(json_fields "$work/now/${text##*/}") | sed 's/.*/- &: gone from JSON/'
		} | sed "s|^|$package: |"
	done
}

go build -o "$work/apitext" ./internal/testing/apitext
mkdir "$work/now"
packages=$(go list -f '{{if and .GoFiles (ne .Name "main")}}{{.ImportPath}}{{end}}' ./... | grep -vE '/(internal|bench|test)(/|$)')
for package in $packages; do
	"$work/apitext" "$package" >"$work/now/weft$(tr / . <<<"${package#"$module"}").txt"
done

changes "$work/now" >"$work/unwritten"
if [ -s "$work/unwritten" ]; then
	cat "$work/unwritten" >&2
	echo "internal/testing/apitext cannot write this part of the API, so nothing would hold it." >&2
	exit 1
fi

if [ "$mode" != 'update --force' ]; then
	changes api -incompatible >"$work/broken"
	if [ -s "$work/broken" ]; then
		cat "$work/broken" >&2
		echo "These changes can break a program that is written against api/. See docs/dev/releasing.md." >&2
		exit 1
	fi
fi

if [ -n "$mode" ]; then
	WEFT_TEST_RECORD=$mode go test -count=1 -run '^TestFlagsAndVariablesAreKept$' ./cmd/weft
	rm -f api/weft*.txt
	cp "$work"/now/* api
elif ! diff -uN -x command.txt api "$work/now" >&2; then
	echo "The API has changed compatibly. If that is meant to last, run scripts/api.sh update." >&2
	exit 1
fi
echo "api/ holds the API of $(wc -w <<<"$packages") packages"
