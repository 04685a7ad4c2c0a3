#!/usr/bin/env bash
# Starts a Slurm of two nodes, and runs the tests that need srun and sbatch, or else the
# command that is given. It needs root, and Debian's slurmctld, slurmd, slurm-client, munge
# and libpmix-dev. The daemons have namespaces of their own, which are joined only to each other,
# so they meet no other Slurm and end with the script, however that ends. The nodes' names
# resolve nowhere.
#
#   scripts/test-slurm.sh [COMMAND [ARGUMENT...]]
set -euo pipefail
self=$(realpath "$0")

if [ $$ != 1 ]; then
	dir=$(mktemp -d)
	trap 'rm -rf "$dir"' EXIT
	if ((!$#)); then
		cd "$(dirname "$self")/.."
		go test -c -o "$dir/" ./cluster/internal/launch ./cluster
		go build -o "$dir/" ./cmd/weft
		cp examples/launch/job.sbatch "$dir"
	fi
	setpriv --pdeathsig KILL unshare --net --uts --ipc --pid --mount-proc --kill-child "$self" "$dir" "$@"
	exit
fi

dir=$1
shift
ip link set dev lo up
ip link add name switch up type bridge
ip address add 10.3.0.9/24 dev switch
hostname localhost
chmod 755 "$dir" # munged insists that its socket can be reached
mkdir "$dir/state"
export SLURM_CONF=$dir/slurm.conf WEFT_TEST_SLURM=1

# A node claims more CPUs than it may have, so that several jobs run at once.
cat >"$SLURM_CONF" <<EOF
ClusterName=weft
SlurmctldHost=localhost(10.3.0.9)
SlurmUser=root
AuthInfo=socket=$dir/munge.socket
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/%n
TmpFS=$dir/%n
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/%n.pid
SlurmdLogFile=$dir/slurmstepd.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
MpiDefault=none
MailProg=/bin/true
NodeName=node1 NodeAddr=10.3.0.1 CPUs=64
NodeName=node2 NodeAddr=10.3.0.2 CPUs=64
PartitionName=test Nodes=node[1-2] Default=YES State=UP
EOF

# await runs a command until it succeeds, for about 30 s.
await() {
	local deadline=$((SECONDS + 30))
	until "$@" >/dev/null 2>&1; do
		if ((SECONDS > deadline)); then
			echo "Slurm has not started: $* still fails" >&2
			tail -n 20 "$dir"/*.log >&2
			exit 1
		fi
		sleep 0.1
	done
}
nodes_are_idle() { [ "$(sinfo --noheader --format '%t %D')" = 'idle 2' ]; }

# start_node runs a slurmd on a host of its own, which it plugs into the switch of this script, process 1.
start_node() {
	mkdir "$dir/node$1"
	# shellcheck disable=SC2016 # The inner shell expands it.
	unshare --net --uts bash -ec '
		hostname "node$0"
		ip link set dev lo up
		ip link add name eth up type veth peer name "node$0" netns 1
		ip address add "10.3.0.$0/24" dev eth
		nsenter --target 1 --net ip link set dev "node$0" up master switch
		exec slurmd -D -N "node$0"' "$1" >>"$dir/slurmd.log" 2>&1 &
}

mungekey --create --keyfile "$dir/munge.key"
munged --foreground --socket "$dir/munge.socket" --key-file "$dir/munge.key" \
	--pid-file "$dir/munged.pid" --seed-file "$dir/munge.seed" >"$dir/munged.log" 2>&1 &
await munge --no-input --socket "$dir/munge.socket"
slurmctld -D >"$dir/slurmctld.log" 2>&1 &
start_node 1
start_node 2
await nodes_are_idle

run_tests() (
	cd "$dir" || exit
	for test in ./*.test; do
		WEFT_TEST_ALL=1 "$test" -test.run ^TestLaunchers -test.timeout 10m -test.parallel 8 || exit
	done
	# Four ranks make twelve ordered pairs.
	if ! PATH=$dir:$PATH timeout 120 sbatch --wait --nodes 2 --ntasks-per-node 2 job.sbatch --duration 10ms --slow-factor off ||
		[ "$(grep -c '"from"' weft-mesh-*.json)" != 12 ]; then
		echo "job.sbatch has failed, or has not measured each pair" >&2
		cat weft-mesh-* >&2
		exit 1
	fi
)

(($#)) || set -- run_tests
"$@" || {
	status=$?
	grep -h error "$dir"/slurmd.log "$dir"/slurmstepd.log | tail -n 20 >&2 || true
	exit $status
}
