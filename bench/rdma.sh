#!/usr/bin/env bash
# Checks and measures Weft between this host and another with RDMA cards, and prints a report in Markdown.
#
#   bench/rdma.sh [--disruptive] PEER
#
# PEER is a name or address that takes ssh without a password, and TCP connections on any port. Both hosts must
# have the programs at the same paths. Without --disruptive, the script changes nothing on either host. With it, and
# as root, it also lowers the MTU of RoCE ports and takes them down, which breaks other traffic on them.
# It restores them afterwards, also when it is interrupted.
#
#   BIN           the folder of weft and hosts.test; by default the script builds them, into bin/
#   SSH           the program that runs a command on PEER, with its flags; default ssh
#   WEFT_DEVICES  the devices to use; default all. The other settings for verbs also reach both hosts.
#   WEFT_RAILS    the most rails to check; default 8
#   UCX_PREFIX    where UCX is installed; default: ucx_perftest on PATH
#   TIMEOUT       bounds each step of weft doctor; default 15s
#   SCALE         divides the benchmarks' iterations; default 1
#   PORT          the first of 19 TCP ports; default 18600
#
# The exit status is 1 if a check fails. A check that cannot be made is listed with its reason, and is no failure.
set -euo pipefail
export LC_ALL=C

disruptive=
if [[ ${1:-} == --disruptive ]]; then
	disruptive=1
	shift
fi
if [[ $# != 1 || $1 == -* ]]; then
	echo "usage: $0 [--disruptive] PEER" >&2
	exit 2
fi
peer=$1 port=${PORT:-18600} ucx=${UCX_PREFIX:+$UCX_PREFIX/bin/}ucx_perftest failed=0
doctor_flags=(--timeout "${TIMEOUT:-15s}")
read -ra ssh <<<"${SSH:-ssh -o BatchMode=yes}"

if [[ -z ${BIN:-} ]]; then
	BIN=$(dirname "$0")/../bin
	go -C "$(dirname "$0")/.." build -o bin/ ./cmd/weft
	go -C "$(dirname "$0")/.." test -c -o bin/ ./test/hosts
fi
weft=$(realpath "$BIN")/weft tests=$(realpath "$BIN")/hosts.test

# on_peer COMMAND... runs a command on the peer, with this host's settings for RDMA.
on_peer() {
	local name settings=()
	for name in WEFT_{TRANSPORTS,DEVICES,RAILS,RAIL_TIMEOUT,RELAXED_ORDERING} \
		WEFT_{TRAFFIC_CLASS,SERVICE_LEVEL,PARTITION_KEY,HANDSHAKE_TIMEOUT}; do
		[[ -z ${!name:-} ]] || settings+=("$name=${!name}")
	done
	"${ssh[@]}" "$peer" "$(printf '%q ' env "${settings[@]}" "$@")" </dev/null
}

# The peer gets no credentials, so this host must use none with the benchmarks' servers.
unset WEFT_SECRET WEFT_SECRET_FILE WEFT_ENCRYPT "${!WEFT_TLS_@}"

if [[ ! -x $weft || ! -x $tests ]] || ! on_peer test -x "$weft" -a -x "$tests"; then
	echo "$0: '${ssh[*]} $peer' must work, and both hosts must have $weft and $tests" >&2
	exit 2
fi

# show TITLE COMMAND... prints a command's output as a section of the report.
show() {
	printf '\n## %s\n\n```\n' "$1"
	"${@:2}" 2>&1 || failed=1
	echo '```'
}

# run_tests runs the tests of test/hosts. After an interrupt they restore the ports, and the shell waits for that.
run_tests() {
	trap : INT TERM HUP
	WEFT_RAILS=${WEFT_RAILS:-8} WEFT_TEST_PEER=$peer WEFT_TEST_SSH=${ssh[*]} WEFT_TEST_DISRUPTIVE=$disruptive \
		"$tests" -test.v 2>&1
}

# tabulate turns the output of the tests into rows.
tabulate() {
	awk '
		/^=== RUN/ { notes = ""; next }
		/^--- (PASS|FAIL|SKIP)/ {
			result = $2 == "PASS:" ? "passed" : $2 == "FAIL:" ? "**failed**" : "not checked"
			printf "| `%s` | %s | %s |\n", $3, result, notes
			notes = ""
			next
		}
		/^(PASS|FAIL)$/ { next }
		{ sub(/^ *[a-z_]+\.go:[0-9]+: /, ""); gsub(/\|/, "/"); notes = notes (notes ? "<br>" : "") $0 }
		END { if (notes) printf "| The tests | **failed** | %s |\n", notes }'
}

# with_server COMMAND... runs a client of the server whose command is in the array server. The client tries again
# while it prints nothing and the server is still there, which may not yet be listening.
with_server() {
	local output= status=1 pid
	on_peer timeout 300 "${server[@]}" >/dev/null 2>&1 &
	pid=$!
	while [[ -z $output ]] && kill -0 $pid 2>/dev/null; do
		sleep 0.5
		status=0
		output=$("$@") || status=$?
	done
	wait $pid || true
	echo "$output"
	return $status
}

# doctor_of_paths prints nothing if it finds no server.
doctor_of_paths() {
	local output status=0
	local address=$peer
	[[ $peer != *:* ]] || address=[$peer]
	output=$("$weft" doctor "${doctor_flags[@]}" "$address:$port" 2>&1) || status=$?
	[[ $output == *"nothing is listening"* ]] || echo "$output"
	return $status
}

paths_to_peer() {
	server=("$weft" perf -p "$port")
	with_server doctor_of_paths
}

# figure COLUMN COMMAND... prints a column of the command's last row of numbers.
figure() {
	timeout 120 "${@:2}" 2>/dev/null | awk -v c="$1" '$1 ~ /^[0-9]+$/ && NF >= 5 { v = $c } END { print v }'
}

# on_port TOOL DEVICE:PORT:GID_INDEX sets the array command to a tool's, for that port alone.
on_port() {
	local device number gid
	IFS=: read -r device number gid <<<"$2"
	case $1 in
	"$weft") command=(env WEFT_TRANSPORTS=verbs "WEFT_DEVICES=$2" "$weft" perf -f) ;;
	"$ucx") command=(env UCX_TLS=rc "UCX_NET_DEVICES=$device:$number" "$ucx" -f) ;;
	*) command=("$1" -d "$device" -i "$number" -x "$gid" -F) ;;
	esac
}

# cell COLUMN TOOL FLAGS... prints a tool's figure, or a dash. Only a dash for Weft is a failure.
cell() {
	local column=$1 tool=$2 value=
	shift 2
	port=$((port + 1))
	if command -v "$tool" >/dev/null; then
		on_port "$tool" "$far"
		server=("${command[@]}" "$@" -p $port)
		on_port "$tool" "$near"
		value=$(with_server figure "$column" "${command[@]}" "$@" -p $port "$peer") || true
	fi
	[[ -n $value || $tool != "$weft" ]] || failed=1
	printf ' %s |' "${value:--}"
}

# row NAME PERFTEST TEST SIZE ITERATIONS
row() {
	local n=$(($5 / ${SCALE:-1})) theirs=4 ours=6
	((n >= 5)) || n=5 # perftest takes no fewer.
	[[ $2 != *_lat ]] || theirs=6 ours=4
	printf '| %s |' "$1"
	cell $theirs "$2" -s "$4" -n $n
	cell $ours "$ucx" -t "$3" -s "$4" -n $n
	cell $ours "$weft" -t "$3" -s "$4" -n $n
	echo
}

echo "# Weft between $HOSTNAME and $peer"
show "This host, and its paths to the peer" paths_to_peer
show "The peer" on_peer "$weft" doctor "${doctor_flags[@]}"

printf '\n## Checks\n\n| Check | Result | Notes |\n|---|---|---|\n'
results=$(run_tests) || failed=1
tabulate <<<"$results"

printf '\n## Speed\n\n'
first_rail=' ([^ ]+) of the first host to ([^ ]+) of the second host'
if [[ $results =~ $first_rail ]]; then
	near=${BASH_REMATCH[1]} far=${BASH_REMATCH[2]}
	echo "On one rail, from $near to $far. A tool that is missing or fails has a dash."
	printf '\n| Case | perftest | UCX | Weft |\n|---|---|---|---|\n'
	row "send, 8 B, µs" ib_send_lat tag_lat 8 100000
	row "send, 8 B, MiB/s" ib_send_bw tag_bw 8 2000000
	row "send, 1 MiB, MiB/s" ib_send_bw tag_bw 1048576 10000
	row "put, 8 B, µs" ib_write_lat ucp_put_lat 8 100000
	row "put, 1 MiB, MiB/s" ib_write_bw ucp_put_bw 1048576 10000
	row "get, 1 MiB, MiB/s" ib_read_bw ucp_get 1048576 10000
else
	echo "Not measured, since the check of traffic found no rail that works."
fi
exit $failed
