package main

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
)

// This file has what the scripts that qualify clusters count on.

// perftestFlags has every flag of perftest's ib_ programs as of July 2026, and those of 4.5 that have gone since.
const perftestFlags = `port ib-dev ib-port mtu size iters tx-depth qp-timeout sl gid-index all CPU-freq connection qp
	events vector inline_size outs mcg comm_rdma_cm com_rdma_cm rdma_cm tos hop_limit help MGID rx-depth bidirectional
	cq-mod noPeak version report-cycles report-histogrm report-unsorted atomic_type dualport post_list duration margin
	source_mac dest_mac dest_ip source_ip dest_port source_port ethertype limit_bw limit_msgrate server client mac_fwd
	use_rss report-counters force-link remote_mac local_mac remote_ip local_ip remote_port local_port run_infinitely
	report_gbits use-srq no_lock use-null-mr report-both reversed pkey_index tcp burst_size typical_pkt_size rate_limit
	rate_limit_type rate_units output cpu_util out_json out_json_file latency_gap flow_label retry_count
	dont_xchg_versions payload_file_path use_cuda use_cuda_bus_id use_cuda_dmabuf use_cuda_pcie_mapping use_data_direct
	cuda_mem_type use_musa use_musa_bus_id use_musa_dmabuf use_musa_pcie_mapping use_rocm use_rocm_dmabuf use_neuron
	use_neuron_dmabuf use_hl use_mlu use_mlu_dmabuf use_opencl opencl_platform_id use_ib_dm_dmabuf gpu_touch mmap
	mmap-offset ipv6 ipv6-addr raw_ipv6 report-per-port odp use_hugepages use_old_post_send promiscuous sniffer raw_mcast
	mr_per_qp dlid tclass wait_destroy flows flows_burst reply_every perform_warm_up vlan_en vlan_pcp recv_post_list
	aes_xts encrypt_on_tx sig_before aes_block_size kek_path credentials_path data_enc_keys_number data_enc_key_app_path
	log_dci_streams log_active_dci_streams disable_pcie_relaxed use_ooo congest_type bind_source_ip write_with_imm
	send_with_imm no_enhanced_reorder unsolicited_write connectionless cqe_poll tph_mem cpu_id ph
	disable_dynamic_polling sig_offload data_validation data_validation_debug pin_cores numa_node disable_numa
	inline_recv`

func TestIBTakesOrRefusesEachFlagAsTheDocsSay(t *testing.T) {
	page, err := os.ReadFile("../../docs/tools/perftest.md")
	if err != nil {
		t.Fatal(err)
	}
	taken, refused, _ := strings.Cut(string(page), "### What is refused")
	refused, _, _ = strings.Cut(refused, "\n## ")
	set := ibCommands()[0].Flags()
	for name := range strings.FieldsSeq(perftestFlags) {
		flag := set.Lookup(name)
		if flag == nil {
			t.Errorf("--%s is unknown", name)
			continue
		}
		listed := regexp.MustCompile("`(--" + flag.Name + "|-" + flag.Shorthand + ")[` ]")
		if section := map[bool]string{true: refused, false: taken}[flag.Hidden]; !listed.MatchString(section) {
			t.Errorf("the docs do not list --%s where it belongs", name)
		}
	}
}

func TestIBHelpHasPerftestsShape(t *testing.T) {
	services := regexp.MustCompile(`(?m)^  -c, --connection=<([A-Z/]+)>  `)
	for program, want := range map[string]string{"ib_send_lat": "RC/XRC/UC/UD/SRD", "ib_read_bw": "RC/XRC/SRD"} {
		end := startEnd(t, ours, program+" --help")
		end.ends(0)
		end.prints("Usage:\n  "+program+" ", "\nOptions:\n", "\n      --use_cuda=<N>  ", "\n      --use_cuda_dmabuf  ")
		if got := services.FindStringSubmatch(end.out.String()); got == nil || got[1] != want {
			t.Errorf("%s offers %q", program, got)
		}
	}
}

func TestLinkMayOnlyBeginWithAProgramsName(t *testing.T) {
	for link, program := range map[string]string{
		"ib_write_bw_host": "ib_write_bw", "ib_read_lat.cuda": "ib_read_lat", "ucx_perftest-1.22": "ucx_perftest",
		"my_ib_write_bw": "weft",
	} {
		end := startEnd(t, ours, link+" --wrong")
		<-end.done
		if !strings.HasPrefix(end.err.String(), program+": ") {
			t.Errorf("%s said %q", link, &end.err)
		}
	}
}

// runOverNullVerbs runs a server and a client, each with its flags, and returns them once the client has ended.
func runOverNullVerbs(t *testing.T, line, serverFlags, clientFlags string) (server *command, client *ibEnd) {
	t.Helper()
	server, port := startIBServer(t, line+" "+serverFlags, "Anyone")
	client = startEnd(t, ours, line+" "+clientFlags+" 127.0.0.1 -p "+port)
	<-client.done
	return server, client
}

func TestIBServerFollowsItsClient(t *testing.T) {
	line := overNullVerbs(t)
	for _, c := range []struct {
		server, client, note string
		size, count          float64
	}{
		{"", "--report_gbits", "", 8, 10},
		{"-l 10", "-n 77", "the length (-n, -D) is 10 iterations here and 77", 8, 77},
		{"-D 9 -f 4", "-s 4096", "the size (-s) is 8 here and 4096", 4096, 10},
		{"-a", "-s 1M -b", "-b is off here and on at the peer", 1 << 20, 10},
		{"-b --report_gbits", "", "-b is on here and off at the peer", 8, 10},
	} {
		server, client := runOverNullVerbs(t, line, c.server, c.client)
		client.ends(0)
		if said := server.wait(0); !strings.Contains(said, c.note) || c.note == "" && said != "" {
			t.Errorf("with %+v the server said %q", c, said)
		}
		shown := &ibEnd{t: t, cmd: client.cmd}
		_, _ = shown.out.Write(server.stdout.Bytes())
		for _, row := range [][]float64{client.row(), shown.row()} {
			if row[sizeColumn] != c.size || row[countColumn] != c.count || row[rateColumn] != client.row()[rateColumn] {
				t.Errorf("with %+v the rows are %v and %v", c, client.row(), shown.row())
			}
		}
	}
}

func TestIBFileOfOneRunNamesEachFigureOnce(t *testing.T) {
	server, client := runOverNullVerbs(t, overNullVerbs(t), "", "--out_json --report_gbits --html page.html")
	client.ends(0)
	server.wait(0)
	firstUnit := regexp.MustCompile(`Gb/s|MiB/s`).Find(client.file("page.html"))
	if storedBy(client).Weft.Results[0].PeakRate == nil || string(firstUnit) != "Gb/s" {
		t.Errorf("the file lacks the peak, or the page is in %s", firstUnit)
	}
	for _, key := range []string{"BW_average", "BW_peak", "MsgRate", "MsgSize"} {
		lines := regexp.MustCompile(`(?m)^.*`+key+`.*$`).FindAll(client.file("perftest_out.json"), -1)
		if len(lines) != 1 || !regexp.MustCompile(`^"`+key+`": [0-9.]+,?$`).Match(lines[0]) {
			t.Errorf("%s is on the lines %q", key, lines)
		}
	}
}

func TestIBMissedFloorsAreSaved(t *testing.T) {
	line := overNullVerbs(t)
	for flags, want := range map[string][]string{
		"-w 1e15 -y 1e9 --report_gbits": {"below the limit (-w) of 1e+15 Gb/sec", "below the limit (-y) of 1e+09 Mpps"},
		"-a -y 1e9":                     {"(-y) of 1e+09 Mpps, and no size is faster"},
		"-w 1e-9":                       nil,
		// The pace keeps the smallest size below 0.01 MB/sec. The largest would need an hour to be so slow.
		"-a -n 5 --rate_limit 5000 --rate_units p -w 0.01": nil,
	} {
		server, client := runOverNullVerbs(t, line, "-a", flags+" --out_json --html page.html")
		client.ends(min(len(want), 1), want...)
		server.wait(0)
		var missed []string
		for _, r := range storedBy(client).Weft.Results {
			missed = append(missed, r.Missed...)
		}
		if len(missed) != len(want) {
			t.Fatalf("with %s the file has %q", flags, missed)
		}
		page := strings.ReplaceAll(string(client.file("page.html")), "&#43;", "+")
		for i := range want {
			if !strings.Contains(missed[i], want[i]) || !strings.Contains(page, want[i]) {
				t.Errorf("with %s the file has %q, or the page lacks it", flags, missed)
			}
		}
	}
}

func TestIBPassiveServerDoesNotJudgeASweepByItsLastRow(t *testing.T) {
	name := filepath.Join(t.TempDir(), "server.json")
	server, client := runOverNullVerbs(t, overNullVerbs(t)+" -a", "-y 1e9 --out_json_file "+name, "")
	client.ends(0)
	server.wait(0)
	if text, err := os.ReadFile(name); err != nil || bytes.Contains(text, []byte("no size is faster")) {
		t.Errorf("the server's file has %s, %v", text, err)
	}
}

func TestIBServerKeepsItsFloorWhenItFollowsItsClient(t *testing.T) {
	line := overNullVerbs(t)
	for flags, status := range map[string]int{"-b -w 1e15": 1, "-b -w 1e-9": 0, "-w 1e15": 0} {
		server, client := runOverNullVerbs(t, line, flags, "")
		client.ends(0)
		if said := server.wait(status); strings.Contains(said, "below the limit (-w)") != (status == 1) {
			t.Errorf("with %s the server said %q", flags, said)
		}
	}
}

func TestIBPacesInEachUnit(t *testing.T) {
	line := overNullVerbs(t) + " -s 1024 -n 40"
	for _, flags := range []string{
		"1024 --rate_units p", "1 --rate_units=M --burst_size 16", "0.008388608 --rate_units g",
	} {
		server, client := runOverNullVerbs(t, line, "", "--rate_limit_type SW --rate_limit "+flags)
		client.ends(0)
		server.wait(0)
		if rate := client.row()[rateColumn] * 1e6; rate > 1024.5 {
			t.Errorf("%s gives %v messages a second", flags, rate)
		}
	}
}

// inGuest runs commands that change the emulated machine, and others that undo that after the test.
func inGuest(t *testing.T, commands, undo string) {
	t.Helper()
	run := func(script string) {
		if out, err := exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
			t.Fatalf("%s: %v\n%s", script, err, out)
		}
	}
	run(commands)
	t.Cleanup(func() { run(undo) })
}

func TestPerftestRunsWhenOnlyTheClientHasAFlag(t *testing.T) {
	inVM(t)
	t.Parallel()
	for _, c := range []struct{ server, client, line, flags, note string }{
		{stock, ours, "ib_read_bw -s 64", "--report_gbits -n 20", ""},
		{ours, stock, "ib_read_bw -s 64", "--report_gbits -n 20", ""},
		{ours, ours, "ib_send_bw -s 64", "--report_gbits -n 20", "follows the client's settings"},
		{ours, ours, "ib_send_lat -R", "-D 1", "is 1000 iterations here and 1 seconds at the peer"},
		{ours, stock, "ib_send_bw -n 50 -s 16", "-s 8", "is 16 here and 8 at the peer, and the row has the peer's"},
		{stock, ours, "ib_read_bw -n 5", "-b", "The peer was not given -b"},
		{stock, ours, "ib_read_bw -n 9 -s 64 -b", "-s 8 -n 5", "is 8 here and 64 at the peer, and the row adds both"},
		{stock, ours, "ib_atomic_bw -n 5 -b", "--bidirectional=false", "Only the peer has -b"},
	} {
		t.Run(c.server+" "+c.line+" "+c.flags, func(t *testing.T) {
			server, client := startPair(t, c.server, c.line, c.client, c.line+" "+c.flags)
			client.ends(0)
			server.ends(0)
			if said := server.err.String() + client.err.String(); !strings.Contains(said, c.note) &&
				!lostItsClock(server) {
				t.Errorf("neither end said %q", c.note)
			}
			if c.server == ours && server.row()[sizeColumn] != client.row()[sizeColumn] {
				t.Errorf("the rows are %v and %v", server.row(), client.row())
			}
		})
	}
}

func TestPerftestCyclesGoByTheLengthThatIsFollowed(t *testing.T) {
	inVM(t)
	for _, c := range []struct {
		server, client string
		inCycles       bool
	}{{"-n 20", "-D 1", false}, {"-D 1", "-n 20", true}} {
		server, client := startPair(t, ours, "ib_send_lat -C "+c.server, ours, "ib_send_lat "+c.client)
		client.ends(0)
		server.ends(0)
		if strings.Contains(server.err.String(), "in cycles (-C)") != c.inCycles {
			t.Errorf("with %+v the server's row is %v", c, server.row())
		}
	}
}

func TestPerftestOverIPv6(t *testing.T) {
	inVM(t)
	inGuest(t, `ip addr add 2001:db8::1/128 dev d0 nodad
		timeout 120 sh -c 'until grep -qs ^2001:0db8 /sys/class/infiniband/rxe0/ports/1/gids/[0-9]; do sleep 0.1; done'`,
		"ip addr del 2001:db8::1/128 dev d0")
	const gid = "GID: 32:01:13:184:"
	for _, flags := range []string{"--ipv6", "-R"} {
		line := "ib_send_lat -n 20 --ipv6-addr --bind_source_ip 2001:db8::1 " + flags
		server, client := startPairAt(t, "2001:db8::1", ours, line, ours, line)
		client.ends(0)
		server.ends(0)
		if n := strings.Count(client.out.String(), gid); n != 2 {
			t.Errorf("with %s, %d ends have the IPv6 GID", flags, n)
		}
	}
}

func TestPerftestWarmsUpAndPauses(t *testing.T) {
	inVM(t)
	// The device sends a packet for each fetch-and-add, and one for its answer. So there are 80, or 40 without a
	// warm-up. It counts a packet after delivering it, so the last may be missing.
	line := "ib_atomic_bw -n 10 -q 2 --perform_warm_up -W hw_counters/sent_pkts"
	_, client := runPair(t, ours, ours, line)
	var packets int
	_, after, _ := strings.Cut(client.out.String(), "\n\thw_counters/sent_pkts=")
	if _, err := fmt.Sscan(after, &packets); err != nil || packets < 60 || client.row()[countColumn] != 20 {
		t.Errorf("there were %d packets", packets)
	}
	const least = 2 // The column of t_min.
	_, client = runPair(t, ours, ours, "ib_read_lat -n 5 --latency_gap 20000 -C")
	var perMicro float64
	_, after, _ = strings.Cut(client.err.String(), "of which ")
	if _, err := fmt.Sscan(after, &perMicro); err != nil || client.row()[least] < 19900*perMicro {
		t.Errorf("with %v cycles in a microsecond, the row is %v", perMicro, client.row())
	}
}

func TestPerftestUsesHugePagesAndAPayload(t *testing.T) {
	inVM(t)
	buffers, target := mappedFile(t, 9)
	payload, page := payloadFile(t)
	const line = "ib_write_bw -n 5 -s 4096"
	server, client := startPair(t, ours, line+" --mmap "+buffers,
		ours, line+" --use_hugepages --payload_file_path "+payload)
	client.ends(0, "vm.nr_hugepages")
	server.ends(0)
	if !bytes.Equal(target(), page) {
		t.Errorf("the target begins with %x", target()[:16])
	}
	_, client = startPair(t, ours, "ib_write_bw", ours, "ib_write_bw --mmap "+buffers)
	client.ends(1, "has 12288 bytes, and the buffers need 131072 from offset 4096")

	inGuest(t, "echo 4 >/proc/sys/vm/nr_hugepages", "echo 0 >/proc/sys/vm/nr_hugepages")
	_, client = startPair(t, ours, line, ours, line+" --use_hugepages --wait_destroy 600")
	if got := held(client, "HugetlbPages"); got != "2048 kB" {
		t.Errorf("it has %s of huge pages", got)
	}
}

// held waits for the pause of --wait_destroy, returns a field of the process's status, and ends the pause.
func held(e *ibEnd, field string) string {
	e.t.Helper()
	e.await("it paused", func() bool { return strings.Contains(e.out.String(), "Waiting 600 seconds before releasing") })
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", e.cmd.Process.Pid))
	_ = e.cmd.Process.Signal(syscall.SIGINT)
	e.ends(0)
	return string(regexp.MustCompile(field + `:\s+(.*)`).FindSubmatch(status)[1])
}

// fakeSysfs gives rxe0 a NUMA node that has only CPU 1, and a counter of errors. It returns that counter's file.
func fakeSysfs(t *testing.T) string {
	t.Helper()
	const device, cpus = "/sys/class/infiniband/rxe0", "/sys/devices/system/node/node0/cpulist"
	list := filepath.Join(t.TempDir(), "cpulist")
	inGuest(t, fmt.Sprintf(`mount -t tmpfs fake /sys/class/infiniband; mkdir -p %s/device %[1]s/ports/1/counters
		echo 0 >%[1]s/device/numa_node; echo 5 >%[1]s/ports/1/counters/symbol_error
		echo 1 >%s; mount --bind %[2]s %s`, device, list, cpus), "umount /sys/class/infiniband "+cpus)
	return device + "/ports/1/counters/symbol_error"
}

func TestPerftestBindsToTheDevicesNUMANode(t *testing.T) {
	inVM(t)
	fakeSysfs(t)
	const line = "ib_read_lat -n 5"
	for flags, want := range map[string]string{
		"": "1", "--disable_numa": "0-1", "--pin_cores 0": "0", "--numa_node 0": "1",
	} {
		_, client := startPair(t, ours, line, ours, line+" --wait_destroy 600 "+flags)
		if got := held(client, "Cpus_allowed_list"); got != want {
			t.Errorf("with %q it runs on %s", flags, got)
		}
		if strings.Contains(client.out.String(), " NUMA node       : 0\n") != (want == "1") {
			t.Errorf("with %q the banner is wrong", flags)
		}
	}
}

func TestPerftestNamesCountersThatRose(t *testing.T) {
	inVM(t)
	counter := fakeSysfs(t)
	const line = "ib_read_bw -s 64 --run_infinitely -D 1 --disable_numa"
	_, client := startPair(t, ours, line, ours, line+" -W counters/symbol_error --out_json --html page.html")
	awaitTable(client)
	// A rename never shows the reader an empty file.
	if os.WriteFile(counter+".new", []byte("12\n"), 0o600) != nil || os.Rename(counter+".new", counter) != nil {
		t.Fatal("the counter cannot be changed")
	}
	client.await("a row had the rise", func() bool {
		return strings.Contains(client.out.String(), "\n\tcounters/symbol_error=7\n\n")
	})
	_ = client.cmd.Process.Signal(syscall.SIGINT)
	client.ends(130, "rxe0:1 symbol_error rose by 7")
	rises := storedBy(client).Weft.Counters
	if len(rises) != 1 || rises[0].By != 7 || !bytes.Contains(client.file("page.html"), []byte("symbol_error")) {
		t.Errorf("the file has %v, or the page lacks that", rises)
	}
}
