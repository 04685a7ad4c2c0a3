package main

import (
	"os"
	"strings"
	"testing"
)

func TestPerftestPostsAndPollsInTheBatchesGiven(t *testing.T) {
	inVM(t)
	t.Parallel()
	const line = "ib_send_bw -n 240 -s 64 -r 50 -q 2"
	watched := onDevices() + "WEFT_TEST_BATCHES=1 " + line
	server, client := startPair(t, ours, watched+" --recv_post_list 40 --cqe_poll 3", ours, watched+" --cqe_poll 500")
	client.ends(0, "polls of 500\n")
	server.ends(0, "polls of 3\n")
	said := server.err.String()
	if n := strings.Count(said, "a list of 40 receives"); n != 12 || strings.Count(said, "a list of") != n {
		t.Errorf("480 receives were replaced by %d lists of 40", n)
	}
	runPair(t, ours, stock, "ib_send_bw -n 64 -s 64 -r 32 -q 2 -b --use-srq --recv_post_list 16")
}

func TestPerftestServerFindsThatItsClientLacksBothWays(t *testing.T) {
	inVM(t)
	const line, alone = "ib_read_bw -D 3 -f 0 -s 64 -Q 1", "the row is of this end's direction alone"
	for _, flag := range []string{"", " -b"} {
		server, client := startPair(t, ours, line+" -b --report-both", stock, line+flag)
		client.ends(0)
		server.ends(0)
		noted, added := strings.Contains(server.err.String(), alone), len(server.rows()) > 1
		if noted == added || added != (flag != "") {
			t.Errorf("with %q at the client, the note is %t and the total %t", flag, noted, added)
		}
	}
}

func TestPerftestNotesTheFlagsThatFollowingVoids(t *testing.T) {
	inVM(t)
	t.Parallel()
	server, client := startPair(t, ours, "ib_read_lat -H -Q 2", ours, "ib_read_lat -D 3")
	client.ends(0)
	server.ends(0, "-H and -U have no effect with -D")
	if n := strings.Count(server.err.String(), "no effect on a latency test"); n != 1 {
		t.Errorf("the note on -Q was printed %d times", n)
	}
}

func TestPerftestOverMulticast(t *testing.T) {
	inVM(t)
	t.Parallel()
	const group = " -M 0:0:0:0:0:0:0:0:0:0:255:255:239:1:2:0x3"
	for _, c := range []struct{ server, client, line string }{
		{ours, stock, "ib_send_bw -g -x 1 -n 20 -s 64" + group},
		{ours, ours, "ib_send_bw -g -n 20 -s 64 --ipv6"},
		{ours, ours, "ib_send_lat -g -n 20"},
	} {
		t.Run(c.client+" "+c.line, func(t *testing.T) {
			server, _ := runPair(t, c.server, c.client, c.line)
			server.prints("Multicast Test", "QPN 0xffffff", "MGID: ")
			if got := server.row()[1]; got != 20 {
				t.Errorf("%v messages arrived", got)
			}
		})
	}
	_, client := startPair(t, ours, "ib_send_lat -g"+group, ours, "ib_send_lat -g -M 239.1.2.3")
	client.ends(1, "both ends have the same group")
	_, client = startPair(t, ours, "ib_send_bw -c UD", ours, "ib_send_bw -g")
	client.ends(1, "multicast (-g) is on here and off at the peer")
	startEnd(t, ours, "ib_send_bw -g -d rxe0 --force-link IB").ends(1, "subnet administrator; -c UD")
}

// XRC is that of testdata/devices.c, for perftest too.
func TestPerftestOverXRC(t *testing.T) {
	inVM(t)
	t.Parallel()
	preload := "LD_PRELOAD=" + os.Getenv("WEFT_TEST_DEVICES_LIBRARY") + " "
	over := map[string]string{ours: onDevices(), stock: preload}
	for _, c := range []struct{ server, client, line string }{
		{stock, ours, "ib_send_bw -s 64 -q 2 -b"},
		{ours, stock, "ib_send_bw -s 64 -q 2"},
		{stock, ours, "ib_read_bw -s 64"},
		{ours, stock, "ib_write_lat"},
		{ours, ours, "ib_atomic_bw -q 2 -b --threads 2 -z"},
	} {
		t.Run(c.server+" "+c.line, func(t *testing.T) {
			line := c.line + " -c XRC -n 20 --use_old_post_send"
			server, client := startPair(t, c.server, over[c.server]+line, c.client, over[c.client]+line)
			for _, e := range []*ibEnd{client, server} {
				e.ends(0)
				e.prints("Connection type : XRC", "SRQn 0x5")
			}
		})
	}
	_, client := startPair(t, ours, "ib_send_bw -c XRC", ours, "ib_send_bw -c XRC")
	client.ends(1, "rxe0 has no XRC", "the nearest is -c RC")
}

func TestPerftestValidatesData(t *testing.T) {
	inVM(t)
	t.Parallel()
	const flags = " --data_validation -n 300 -s 1000"
	server, client := runPair(t, ours, ours, "ib_write_bw -q 2 -b"+flags)
	server.prints("VALIDATION: PASSED - 600 chunks, 600000 bytes")
	client.prints("VALIDATION: PASSED - 600 chunks, 600000 bytes")
	_, client = runPair(t, ours, ours, "ib_read_bw -t 300"+flags)
	client.prints("VALIDATION: PASSED - 300 chunks")

	stray := onDevices() + "WEFT_TEST_STRAY=280 "
	server, _ = startPair(t, ours, "ib_write_bw"+flags, ours, stray+"ib_write_bw"+flags)
	server.ends(1, "VALIDATION: FAILED - message 280 ")
	_, client = startPair(t, ours, "ib_read_bw"+flags, ours, stray+"ib_read_bw"+flags)
	client.ends(1, "VALIDATION: FAILED - message 280 ")

	_, client = startPair(t, stock, "ib_read_bw", ours, "ib_read_bw"+flags)
	client.ends(1, "needs Weft at both ends")
	_, client = startPair(t, ours, "ib_read_bw", ours, "ib_read_bw"+flags)
	client.ends(1, "--data_validation is on here and off at the peer")
}
