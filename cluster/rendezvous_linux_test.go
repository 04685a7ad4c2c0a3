package cluster_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster"
	"github.com/weftcomm/weft/internal/retry"
	"github.com/weftcomm/weft/internal/testing/testproc"
	"github.com/weftcomm/weft/internal/topology"
)

func init() {
	roles["member"] = memberRole
	roles["card"] = cardRole
	roles["forwarder"] = forwarderRole
}

// memberRole joins the job that its variables describe, and dials every lower rank, so that rank 0 dials none.
// It prints its local rank and size, or its error. With the argument "pause", it also prints "joined" first, and
// waits for a cue. Rank 0 prints the port of the coordinator before all else.
func memberRole(args []string) error {
	ctx, cancel := context.WithTimeout(context.Background(), testproc.Patience)
	defer cancel()
	j, err := cluster.Join(ctx, cluster.Config{Listening: func(at net.Addr) { fmt.Println(at.(*net.TCPAddr).Port) }})
	if err != nil {
		fmt.Println(err)
		return nil
	}
	for rank := range j.Rank() {
		_, dialErr := j.Endpoint(ctx, rank)
		err = errors.Join(err, dialErr)
	}
	if len(args) > 0 {
		fmt.Println("joined")
		testproc.AwaitCue()
	}
	fmt.Println(j.LocalRank(), j.LocalSize(), errors.Join(err, j.Barrier(ctx), j.Close()))
	return nil
}

// cardRole joins its job, and prints which of four equal RDMA cards it would take.
func cardRole([]string) error {
	topology.Self = topology.NewProcess(fstest.MapFS{}, os.LookupEnv)
	j, err := cluster.Join(context.Background(), cluster.Config{})
	if err != nil {
		return err
	}
	fmt.Println(topology.Order([]string{"a", "b", "c", "d"}, 1)[0].Index)
	return errors.Join(j.Barrier(context.Background()), j.Close())
}

// forwarderRole forwards the connections to its first argument to its second, as ssh -L does.
func forwarderRole(args []string) error {
	l, err := net.Listen("tcp", args[0])
	if err != nil {
		return err
	}
	fmt.Println("listening")
	for {
		near, err := l.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer near.Close()
			far, err := net.Dial("tcp", args[1])
			if err != nil {
				return
			}
			go func() {
				_, _ = io.Copy(far, near)
				_ = far.Close()
			}()
			_, _ = io.Copy(near, far)
		}()
	}
}

// twoHosts returns the hosts 10.1.0.1 and 10.1.0.2.
func twoHosts(t *testing.T) []*testproc.Host {
	hosts := []*testproc.Host{testproc.NewHost(t), testproc.NewHost(t)}
	hosts[0].Join(hosts[1], "cable", "10.1.0.1", "10.1.0.2")
	for _, h := range hosts {
		h.Run("ip link set dev lo up")
	}
	return hosts
}

// memberSpec describes a rank on a host that has the given name. Spaces separate its variables, in which # stands
// for the rank.
func memberSpec(role, name string, rank int, variables string, args ...string) testproc.Spec {
	return testproc.Spec{
		Role: role, Args: args, Env: strings.Fields(strings.ReplaceAll(variables, "#", fmt.Sprint(rank))),
		Wrapper: []string{"unshare", "--uts", "sh", "-c", `hostname "$0" && exec "$@"`, name},
	}
}

func startMember(
	t *testing.T, h *testproc.Host, name string, rank int, variables string, args ...string,
) *testproc.Child {
	return h.Start(t, memberSpec("member", name, rank, variables, args...))
}

// startMembers starts ranks 0 and 1 on the first host, and 2 and 3 on the second, with each host's variables.
func startMembers(t *testing.T, hosts []*testproc.Host, variables [2]string, args ...string) []*testproc.Child {
	ranks := make([]*testproc.Child, 4)
	for rank := range ranks {
		ranks[rank] = startMember(t, hosts[rank/2], fmt.Sprint("host", rank/2), rank, variables[rank/2], args...)
	}
	return ranks
}

func wantLine(t *testing.T, c *testproc.Child, want string) {
	t.Helper()
	if got := c.Line(); got != want {
		t.Fatalf("got %q, want %q", got, want)
	}
}

// wantSuccess checks the last line of each rank that startMembers has started.
func wantSuccess(t *testing.T, ranks []*testproc.Child) {
	t.Helper()
	for rank := len(ranks) - 1; rank >= 0; rank-- {
		wantLine(t, ranks[rank], fmt.Sprint(rank%2, " 2 <nil>"))
	}
}

const (
	withSecret  = " WEFT_SECRET=only-the-ranks-of-these-tests-have-it "
	otherSecret = "WEFT_SECRET=the-secret-of-another-job"
	byWeft      = withSecret + "WEFT_SIZE=4 WEFT_RANK=# WEFT_RENDEZVOUS="
	byTorch     = "RANK=# WORLD_SIZE=4 MASTER_PORT=29500 "
	underAgent  = byTorch + withSecret + "LOCAL_WORLD_SIZE=2 TORCHELASTIC_USE_AGENT_STORE=True TORCHELASTIC_RUN_ID=none " +
		"MASTER_ADDR=10.1.0.1 "
)

func TestMasterAddrMayBeLocalhostOnTheFirstHost(t *testing.T) {
	t.Parallel()
	for _, first := range []string{"MASTER_ADDR=localhost LOCAL_WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1"} {
		const common = byTorch + withSecret
		ranks := startMembers(t, twoHosts(t), [2]string{common + first, common + "MASTER_ADDR=10.1.0.1"})
		wantLine(t, ranks[0], "29500")
		wantSuccess(t, ranks)
	}
}

func TestWithoutCredentialsLocalhostStaysOnLoopbackAndSaysSo(t *testing.T) {
	t.Parallel()
	const variables = byTorch + "MASTER_ADDR=localhost LOCAL_WORLD_SIZE=2 WEFT_INSECURE=1"
	hosts := twoHosts(t)
	ranks := startMembers(t, []*testproc.Host{hosts[0], hosts[0]}, [2]string{variables, variables}, "pause")
	wantLine(t, ranks[0], "29500")
	for _, c := range ranks {
		wantLine(t, c, "joined")
	}
	if open := hosts[0].Run("ss -Htln not src 127.0.0.1"); open != "" {
		t.Errorf("the job listens beyond loopback:\n%s", open)
	}

	alone := startMember(t, hosts[1], "host1", 0, variables+" WEFT_JOIN_TIMEOUT=1s")
	wantLine(t, alone, "29500")
	if got := alone.Line(); !strings.Contains(got, "other hosts can join only a job with credentials") {
		t.Error(got)
	}
}

func forward(t *testing.T, h *testproc.Host, from, to string) {
	wantLine(t, h.Start(t, testproc.Spec{Role: "forwarder", Args: []string{from, to}}), "listening")
}

// The tunnel leads from the second host's loopback to the first's, as with ssh -L or kubectl port-forward.
func TestTheRendezvousMayBeATunnel(t *testing.T) {
	t.Parallel()
	hosts := twoHosts(t)
	forward(t, hosts[1], "127.0.0.1:80", "10.1.0.1:22")
	forward(t, hosts[0], "10.1.0.1:22", "127.0.0.1:7000")
	ranks := startMembers(t, hosts, [2]string{byWeft + "0.0.0.0:7000", byWeft + "localhost:80"})
	wantLine(t, ranks[0], "7000")
	wantSuccess(t, ranks)
}

func TestWithoutCredentialsATunnelOpensNoPortBeyondLoopback(t *testing.T) {
	t.Parallel()
	const variables = "WEFT_INSECURE=1 WEFT_SIZE=2 WEFT_RANK=# WEFT_RENDEZVOUS="
	hosts := twoHosts(t)
	forward(t, hosts[1], "127.0.0.1:80", "10.1.0.1:7000")
	wantLine(t, startMember(t, hosts[0], "host0", 0, variables+"0.0.0.0:7000"), "7000")
	got := startMember(t, hosts[1], "host1", 1, variables+"localhost:80").Line()
	if !strings.Contains(got, "a rank with no credentials keeps to loopback") {
		t.Error(got)
	}
}

// The second host reaches the rendezvous at 10.9.0.1:80, where no other port is open unless the case says so.
func TestTheRendezvousMayBeForwarded(t *testing.T) {
	t.Parallel()
	const nat = "nft add table ip t ; add chain ip t c { type nat hook prerouting priority -100 ; } ; add rule ip t c "
	for name, setUp := range map[string]func(*testing.T, []*testproc.Host){
		"Service": func(_ *testing.T, hosts []*testproc.Host) {
			hosts[0].Run(nat + "ip daddr 10.9.0.1 tcp dport 80 dnat to 10.1.0.1:7000")
		},
		"ProxyOnTheCallersHost": func(t *testing.T, hosts []*testproc.Host) {
			hosts[1].Run("ip address add 10.9.0.1/32 dev lo scope host")
			forward(t, hosts[1], "10.9.0.1:80", "10.1.0.1:7000")
		},
		"ProxyToLoopback": func(t *testing.T, hosts []*testproc.Host) {
			hosts[0].Run("nft add table ip t ; add chain ip t c { type filter hook input priority 0 ; } ; " +
				"add rule ip t c ip daddr 10.9.0.1 tcp dport != 80 drop")
			hosts[0].Run("ip link add name gateway type bridge") // It is down, so rank 0 does not list its address.
			hosts[0].Run("ip address add 10.9.0.1/32 dev gateway")
			forward(t, hosts[0], "10.9.0.1:80", "127.0.0.1:7000")
		},
		"EveryPortAndNoOtherWay": func(_ *testing.T, hosts []*testproc.Host) {
			hosts[0].Run("ip address add 10.8.0.1/32 dev cable")
			hosts[0].Run(nat + "ip daddr 10.9.0.1 tcp dport 80 dnat to 10.8.0.1:7000")
			hosts[0].Run(nat + "ip daddr 10.9.0.1 dnat to 10.8.0.1")
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			hosts := twoHosts(t)
			hosts[1].Run("ip route add 10.9.0.0/24 via 10.1.0.1")
			setUp(t, hosts)
			ranks := startMembers(t, hosts, [2]string{byWeft + "0.0.0.0:7000", byWeft + "10.9.0.1:80"})
			wantLine(t, ranks[0], "7000")
			wantSuccess(t, ranks)
		})
	}
}

// occupy listens at a port of a host and never answers, as a program that has nothing to do with Weft may.
func occupy(t *testing.T, h *testproc.Host, port int) (err error) {
	h.Do(func() {
		var l net.Listener
		l, err = net.Listen("tcp", fmt.Sprint("0.0.0.0:", port))
		if err == nil {
			t.Cleanup(func() { _ = l.Close() })
		}
	})
	return err
}

// The first three ports are taken: by a silent program, by a job of the same size, secret and id, and by one with
// another secret. The first job also lacks the very ranks that dial it.
func TestUnderTorchrunsAgentPortsThatAreTakenArePassedOver(t *testing.T) {
	t.Parallel()
	hosts := twoHosts(t)
	if err := occupy(t, hosts[0], 29501); err != nil {
		t.Fatal(err)
	}
	wantLine(t, startMember(t, hosts[0], "host0", 0, underAgent+"MASTER_PORT=29617"), "29618")
	wantLine(t, startMember(t, hosts[0], "host0", 0, underAgent+"MASTER_PORT=29735 "+otherSecret), "29736")
	ranks := startMembers(t, hosts, [2]string{underAgent, underAgent + "TORCHELASTIC_RESTART_COUNT=1"})
	wantLine(t, ranks[0], "29854")
	wantSuccess(t, ranks)

	ranks[0].Wait()
	if err := occupy(t, hosts[0], 29854); err != nil {
		t.Fatal(err)
	}
	if got := startMember(t, hosts[0], "host0", 0, underAgent).Line(); !strings.Contains(got, "3 spare ports are taken") {
		t.Error(got)
	}
}

// An earlier attempt's rank 0 waits at the first port, or at a spare one since the first was taken at the time.
func TestUnderTorchrunsAgentRankZeroFailsIfItsRanksWouldJoinAnother(t *testing.T) {
	t.Parallel()
	for _, port := range []string{"29501", "29618"} {
		h := twoHosts(t)[0]
		var other *testproc.Child
		if port != "29501" {
			other = startMember(t, h, "host0", 0, underAgent+otherSecret)
			wantLine(t, other, "29501")
		}
		wantLine(t, startMember(t, h, "host0", 0, underAgent), port)
		if other != nil {
			other.Signal(syscall.SIGKILL)
			other.Wait()
		}
		got := startMember(t, h, "host0", 0, underAgent).Line()
		if !strings.Contains(got, "another rank 0 with this job's id and credentials listens at 10.1.0.1:"+port) {
			t.Error(got)
		}
	}
}

func TestUnderTorchrunsAgentThePortIsFreeOnceTheJobHasBegun(t *testing.T) {
	t.Parallel()
	hosts := twoHosts(t)
	ranks := startMembers(t, hosts, [2]string{underAgent, underAgent}, "pause")
	wantLine(t, ranks[0], "29501")
	for _, c := range ranks {
		wantLine(t, c, "joined")
	}
	var err error
	for range retry.Attempts(patient(t), time.Millisecond, time.Second) {
		if err = occupy(t, hosts[0], 29501); err == nil {
			break
		}
	}
	if err != nil {
		t.Error(err)
	}
	for _, c := range ranks {
		c.Cue()
	}
	wantSuccess(t, ranks)
}

func TestARankThatFindsOnlyOtherJobsSaysWhy(t *testing.T) {
	t.Parallel()
	hosts := twoHosts(t)
	wantLine(t, startMember(t, hosts[0], "host0", 0, underAgent), "29501")
	const brief = underAgent + "WEFT_JOIN_TIMEOUT=5s "
	ranks := map[string]*testproc.Child{
		"another job listens at 10.1.0.1:29501": startMember(t, hosts[1], "host1", 2, brief+"TORCHELASTIC_RUN_ID=other"),
		weft.ErrCredentials.Error():             startMember(t, hosts[1], "host1", 3, brief+otherSecret),
	}
	for want, c := range ranks {
		if got := c.Line(); !strings.Contains(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

// Each host has its own name for its end of the cable, so one host's zone means nothing on the other.
func TestTheRendezvousMayBeLinkLocal(t *testing.T) {
	t.Parallel()
	if _, err := os.Stat("/proc/net/if_inet6"); err != nil {
		t.Skip("the kernel has no IPv6")
	}
	for _, routable := range []bool{true, false} {
		hosts := twoHosts(t)
		var variables [2]string
		for n, h := range hosts {
			name := fmt.Sprint("end", n)
			h.Run("ip link set dev cable down")
			h.Run("ip link set dev cable name " + name + " addrgenmode none")
			h.Run("ip link set dev " + name + " up")
			h.Run(fmt.Sprintf("ip address add fe80::%d/64 dev %s nodad", n+1, name))
			if !routable {
				h.Run("ip -4 address flush dev " + name)
			}
			variables[n] = byWeft + "[fe80::1%" + name + "]:7000"
		}
		ranks := startMembers(t, hosts, variables)
		wantLine(t, ranks[0], "7000")
		wantSuccess(t, ranks)
	}
}

func TestAJobOutlastsAnOutageOfANetworkThatCarriesNoData(t *testing.T) {
	if testing.Short() {
		t.Skip("it waits for longer than PeerTimeout")
	}
	t.Parallel()
	hosts := twoHosts(t)
	hosts[0].Join(hosts[1], "data", "10.2.0.1", "10.2.0.2")
	const variables = byWeft + "10.1.0.1:7000 WEFT_INTERFACE=data"
	ranks := startMembers(t, hosts, [2]string{variables, variables}, "pause")
	wantLine(t, ranks[0], "7000")
	for _, c := range ranks {
		wantLine(t, c, "joined")
	}
	hosts[0].Run("nft add table inet t ; add chain inet t c { type filter hook input priority 0 ; } ; " +
		"add rule inet t c iifname cable drop")
	time.Sleep(11 * time.Second)
	hosts[0].Run("nft delete table inet t")
	for _, c := range ranks {
		c.Cue()
	}
	wantSuccess(t, ranks)
}

// The ranks are in containers with names of their own, and the launcher says that they share a host.
func TestLocalRankFollowsALauncherThatSaysThereIsOneHost(t *testing.T) {
	t.Parallel()
	h := twoHosts(t)[0]
	ranks := startMembers(t, []*testproc.Host{h, h}, [2]string{
		byTorch + "MASTER_ADDR=host0 LOCAL_WORLD_SIZE=4", byTorch + "MASTER_ADDR=host0 LOCAL_WORLD_SIZE=4",
	})
	wantLine(t, ranks[0], "29500")
	for rank, c := range ranks {
		wantLine(t, c, fmt.Sprint(rank, " 4 <nil>"))
	}
}

// Rank 0 is alone on its host, so its variable counts. The others get their local ranks from the job.
func TestTheRanksOfAHostTakeDifferentCards(t *testing.T) {
	t.Parallel()
	hosts := twoHosts(t)
	var ranks []*testproc.Child
	for rank := range 4 {
		n := min(rank, 1)
		ranks = append(ranks, hosts[n].Start(t, memberSpec("card", fmt.Sprint("host", n), rank,
			byWeft+"10.1.0.1:7000 LOCAL_RANK=3")))
	}
	for rank, want := range []string{"3", "0", "1", "2"} {
		wantLine(t, ranks[rank], want)
	}
}
