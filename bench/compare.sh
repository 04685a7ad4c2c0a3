# shellcheck shell=bash
# What the comparisons with UCX share. The caller sets WEFT_BENCH_BINARY, pairs,
# pattern, server_cpu and client_cpu, and may set weft_flag for Weft alone.

export LC_ALL=C UCX_NET_DEVICES=lo
ucx=${UCX_PREFIX:+$UCX_PREFIX/bin/}ucx_perftest

# measure COLUMN SETTINGS PROGRAM... -- FLAGS... prints one column of the final
# row, which both tools lay out alike, or nothing if the run fails.
measure() {
	local column=$1 settings program=() port=$((10000 + RANDOM % 20000)) server
	read -ra settings <<<"$2"
	shift 2
	while [ "$1" != -- ]; do
		program+=("$1")
		shift
	done
	shift
	env "${settings[@]}" timeout 60 "${program[@]}" -p $port -c "$server_cpu" >/dev/null 2>&1 &
	server=$!
	for _ in $(seq 1000); do
		! grep -qs ":$(printf %04X $port) 0*:0000 0A" /proc/net/tcp{,6} || break
		sleep 0.01
	done
	env "${settings[@]}" timeout 60 "${program[@]}" 127.0.0.1 -p $port -c "$client_cpu" -f "$@" 2>/dev/null |
		awk -v c="$column" 'NF == 8 && $1 ~ /^[0-9]+$/ { v = $c } END { if (v != "") print v }' || true
	kill $server 2>/dev/null || true
	wait $server || true
}

median() { printf '%s\n' "$@" | sort -g | awk '{ v[NR] = $1 } END { print (v[int((NR + 1) / 2)] + v[int(NR / 2) + 1]) / 2 }'; }

missed=0

# judge NAME RATIO TARGET sets missed if the ratio is under its target.
judge() {
	if awk "BEGIN { exit !($2 < $3) }"; then
		echo "$1: MISSED its target of $3x" >&2
		missed=1
	fi
}

# compare NAME TARGET UNIT TRANSPORT FLAGS UCX_SETTINGS...
# Each round runs every UCX setting and Weft once, and Weft's place in the round
# moves on each time. The setting with the best median is the one to beat.
compare() {
	local name=$1 target=$2 unit=$3 transport=$4 flags column round i value
	read -ra flags <<<"$5"
	shift 5
	[[ $name =~ $pattern ]] || return 0
	local tunings=("$@") runs=() tls=${transport/shm/sm}
	local weft=${#tunings[@]}
	# The columns are "overall". A latency is taken from the message rate, which
	# has more digits.
	case $unit in MiB/s) column=6 ;; *) column=8 ;; esac
	for ((round = 0; round < pairs; round++)); do
		for ((i = round; i <= round + weft; i++)); do
			local who=$((i % (weft + 1)))
			if ((who == weft)); then
				value=$(measure $column "WEFT_TRANSPORTS=$transport" "$WEFT_BENCH_BINARY" perf -- "${flags[@]}" ${weft_flag:+"$weft_flag"})
			else
				value=$(measure $column "UCX_TLS=$tls ${tunings[who]}" "$ucx" -- "${flags[@]}")
			fi
			[ -n "$value" ] || {
				echo "$name: a run of ${tunings[who]-Weft} failed or hung" >&2
				exit 2
			}
			runs[who]+=" $value"
		done
	done
	local best=0 medians=()
	for ((i = 0; i <= weft; i++)); do
		# shellcheck disable=SC2086 # the runs are a list
		medians[i]=$(median ${runs[i]})
		echo "$name, ${tunings[i]-Weft}:${runs[i]}" >&2
		if ((i < weft)) && awk "BEGIN { exit !(${medians[i]} > ${medians[best]}) }"; then best=$i; fi
	done
	local ratios
	mapfile -t ratios < <(awk -v w="${runs[weft]}" -v u="${runs[best]}" \
		'BEGIN { n = split(w, a); split(u, b); for (i = 1; i <= n; i++) print a[i] / b[i] }' | sort -g)
	awk -v name="$name" -v unit="$unit" -v target="$target" -v tuning="${tunings[best]:-default}" \
		-v u="${medians[best]}" -v w="${medians[weft]}" -v r="$(median "${ratios[@]}")" -v lo="${ratios[0]}" -v hi="${ratios[-1]}" '
		function show(v) {
			return unit == "ns" ? sprintf("%.0f ns", 1e9 / v) : unit == "us" ? sprintf("%.1f µs", 1e6 / v) : unit == "M/s" ? sprintf("%.2f M/s", v / 1e6) : sprintf("%.0f MiB/s", v)
		}
		BEGIN {
			ratio = sprintf(lo <= 1 && 1 <= hi ? "level (%.2fx)" : "%.2fx", r)
			printf "| %s | %s | %s | %s | %.2f-%.2f | %s |\n", name, show(w), show(u), ratio, lo, hi, tuning
			if (r < target) printf "%s: MISSED its target of %sx\n", name, target >"/dev/stderr"
			exit r < target
		}' || missed=1
}

heading() {
	echo "| Case | Weft | UCX | Ratio | Range | UCX's best setting |"
	echo "|---|---|---|---|---|---|"
}
