#!/usr/bin/env bash
# Runs the module's fuzz targets one after another, each with one worker.
#
#   scripts/fuzz.sh 10m                  every target for ten minutes
#   scripts/fuzz.sh 5000x 'proto|wire'   5,000 inputs each, where PACKAGE:TARGET matches
#
# A target that fails does not stop the others. Go leaves its input under the
# package's testdata/fuzz, where go test runs it from then on.
set -euo pipefail
cd "$(dirname "$0")/.."

if (($# < 1 || $# > 2)); then
	echo "usage: $0 TIME|COUNTx [PATTERN]" >&2
	exit 2
fi
length=$1 pattern=${2:-}

# Only the test files that build on this system count.
targets() {
	local file
	go list -f '{{$dir := .Dir}}{{range .TestGoFiles}}{{$dir}}/{{println .}}{{end}}{{range .XTestGoFiles}}{{$dir}}/{{println .}}{{end}}' ./... |
		while read -r file; do
			[ -z "$file" ] || sed -nE "s|^func (Fuzz[[:alnum:]_]*)\(.*|$(dirname ".${file#"$PWD"}"):\1|p" "$file"
		done
}

all=$(targets)
if ! chosen=$(grep -E -- "$pattern" <<<"$all"); then
	printf 'No target matches %s. They are:\n%s\n' "$pattern" "$all" >&2
	exit 2
fi

# Each package is linked once, however many targets it has.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
built='' cache=$(go env GOCACHE)/fuzz/$(go list -m)

failed=()
for target in $chosen; do
	printf '== [%ds] %s\n' $SECONDS "$target"
	package=${target%:*}
	[ "$package" = "$built" ] || go test -c -vet=off -fuzz . -o "$work/test" "$package"
	built=$package
	# Left alone, Go spends up to a minute on shrinking each input that reaches new code.
	if output=$(env -C "$package" "$work/test" -test.run '^$' -test.fuzz "^${target#*:}\$" -test.fuzztime "$length" \
		-test.fuzzcachedir "$cache/$package" -test.fuzzminimizetime 20x -test.parallel 1 2>&1) ||
		# At the end of its time, Go sometimes reports its own deadline as a failure, with no input.
		grep -A1 '^--- FAIL' <<<"$output" | grep -qx '    context deadline exceeded'; then
		grep '^fuzz: ' <<<"$output" | tail -n 1
	else
		echo "$output"
		failed+=("$target")
	fi
done
if ((${#failed[@]})); then
	echo "Failed: ${failed[*]}" >&2
	exit 1
fi
