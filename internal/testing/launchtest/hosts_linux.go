package launchtest

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/weftcomm/weft/internal/testing/testproc"
)

// EachOnTwoHosts is like Each, but its launchers deal the ranks out to two hosts in turn. The hosts are network
// namespaces, whose names resolve nowhere. If only is not empty, it is the Name or Protocol of those to use.
func EachOnTwoHosts(t *testing.T, only string, body func(*testing.T, Launcher)) {
	launchers := []Launcher{
		{Name: "mpiexec", Protocol: "pmi", command: "mpiexec.hydra -launcher rsh -launcher-exec " + agentWord +
			" -hosts 10.3.0.1,10.3.0.2 -iface switch -disable-auto-cleanup"},
		{Name: "mpirun", Protocol: "pmix", command: "mpirun.openmpi" + openMPIFlags + " --mca plm_rsh_agent " + agentWord +
			" --mca plm_rsh_no_tree_spawn 1 --mca oob_tcp_if_include 10.3.0.0/24 --host 10.3.0.1,10.3.0.2 --map-by node"},
	}
	if InSlurm() {
		const spread = "--nodes=2 --ntasks-per-node=2 --distribution=cyclic"
		launchers = []Launcher{srun("pmi2", spread), srun("pmix", spread)}
	}
	launchers = slices.DeleteFunc(launchers, func(l Launcher) bool {
		return only != "" && only != l.Name && only != l.Protocol
	})
	if len(launchers) == 0 {
		t.Skip("it is not for Slurm")
	}
	each(t, launchers, body)
}

// InContainers is MPICH's launcher on one host, with the ranks dealt out to two network namespaces in turn.
func InContainers() Launcher {
	return Launcher{Name: "mpiexec", Protocol: "pmi", command: hydra, contained: true}
}

// agentWord stands for the remote shell in a launcher's command.
const agentWord = "AGENT"

// agentScript stands in for ssh. A host's address names a file, which holds its namespace and its name.
const agentScript = `#!/bin/sh
read -r namespace name <"$(dirname "$0")/$1"
shift
exec nsenter --net="$namespace" unshare --uts sh -c "hostname $name; $*"
`

// addHosts plugs two hosts into head, where the launcher runs. It returns the remote shell, which it puts in dir.
// As on real hosts, their first addresses are of no use: that of a container bridge, which both have, and one
// on a network that does not lead to the other.
func (l Launcher) addHosts(t *testing.T, head *testproc.Host, dir string) (agent string) {
	head.Run("ip link add name switch up type bridge")
	head.Run("ip address add 10.3.0.9/24 dev switch")
	for i, name := range []string{cmp.Or(l.FirstHost, "node-1.invalid"), "node-2.invalid"} {
		n := i + 1
		host, address := testproc.NewHost(t), fmt.Sprint("10.3.0.", n)
		host.Run("ip link add name containers up type veth peer name silent")
		host.Run("ip link set dev silent up")
		host.Run("ip address add 172.17.0.1/16 dev containers")
		host.Run(fmt.Sprintf("ip address add 10.4.0.%d/24 dev silent", n))
		head.Plug(host, "switch", address)
		writeFile(t, filepath.Join(dir, address), namespacePath(t, host)+" "+name+"\n")
	}
	agent = filepath.Join(dir, "agent")
	writeFile(t, agent, agentScript)
	return agent
}

// namespacePath returns a path by which other processes can enter a host until the test ends.
func namespacePath(t *testing.T, host *testproc.Host) string {
	var namespace *os.File
	var err error
	host.Do(func() { namespace, err = os.Open("/proc/thread-self/ns/net") })
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = namespace.Close() })
	return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), namespace.Fd())
}

func writeFile(t *testing.T, path, text string) {
	// A child that inherited the open file would keep it from being executed.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	if err := os.WriteFile(path, []byte(text), 0o700); err != nil {
		t.Fatal(err)
	}
}
