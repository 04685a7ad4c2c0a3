package main

import (
	"bytes"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// onDevices returns the variables with which Weft runs over testdata/devices.c.
func onDevices() string {
	library := os.Getenv("WEFT_TEST_DEVICES_LIBRARY")
	return "WEFT_LIBIBVERBS=" + library + " WEFT_LIBEFA=" + library + " WEFT_LIBMLX5=" + library + " "
}

// mappedFile returns a file for --mmap that has room for the buffers of one QP with messages of up to a page.
func mappedFile(t *testing.T, fill byte) (flags string, target func() []byte) {
	t.Helper()
	name := filepath.Join(t.TempDir(), "buffers")
	if err := os.WriteFile(name, bytes.Repeat([]byte{fill}, 3*4096), 0o600); err != nil {
		t.Fatal(err)
	}
	return name + " --mmap-offset 4096", func() []byte {
		p, err := os.ReadFile(name)
		if err != nil || p[4095] != fill {
			t.Fatalf("the bytes before the offset have changed: %v", err)
		}
		return p[2*4096:]
	}
}

// payloadFile returns a file for --payload_file_path, as Windows saves one, and the bytes that it stands for.
func payloadFile(t *testing.T) (name string, page []byte) {
	t.Helper()
	name = filepath.Join(t.TempDir(), "payload")
	if err := os.WriteFile(name, []byte("\ufeff0x04030201,0xAABBCCDD\r\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	return name, bytes.Repeat([]byte{1, 2, 3, 4, 0xdd, 0xcc, 0xbb, 0xaa}, 512)
}

func TestPerftestFlagsReachTheDevice(t *testing.T) {
	inVM(t)
	t.Parallel()
	const line = "ib_send_bw -n 20 -s 64 -q 2 -b"
	server, client := startPair(t, stock, line, ours, onDevices()+line+" --flow_label 7,0x10 -L 9 --dlid 5 "+
		"--retry_count 3 --pkey_index 2 --rate_limit 25 --rate_limit_type HW --mr_per_qp --odp --no_lock")
	client.ends(0, "LID 5, flow 7, 9 hops, 25781 Mb/s", "flow 16", "3 retries", "partition 2",
		"a CQ without locks", "a QP without locks")
	server.ends(0)
	if n := strings.Count(client.err.String(), "a region of 8192 bytes on demand"); n != 2 {
		t.Errorf("%d regions were registered", n)
	}
}

func TestPerftestSaysWhatTheDeviceLacks(t *testing.T) {
	inVM(t)
	t.Parallel()
	for line, want := range map[string]string{
		"ib_write_bw --odp":                "on-demand paging (--odp)",
		"ib_write_bw --no_lock":            "(--no_lock): ibv_alloc_td",
		"ib_write_bw --use-null-mr":        "no null memory region",
		"ib_send_bw -e -X 99":              "completion vectors",
		onDevices() + "ib_write_bw -I 150": "does not send 150 bytes inline (-I); it takes 100",
	} {
		_, client := startPair(t, ours, line, ours, line)
		client.ends(1, want)
	}
	efa := onDevices() + "WEFT_TEST_EFA=" + t.TempDir()
	for line, want := range map[string]string{
		"ib_write_bw -O":                               "-O needs two ports",
		"ib_write_bw -W hw_counters/none":              "reading a counter (-W)",
		"ib_send_bw -c SRD":                            "rxe0 is not an EFA device",
		"WEFT_LIBEFA=/none.so ib_send_bw -c SRD":       "libefa.so.1 cannot be opened",
		efa + " ib_send_bw":                            "an EFA device needs -c SRD",
		efa + " ib_send_bw -c SRD -s 9000":             "up to 8928 bytes",
		efa + " WEFT_TEST_EFA_OLD=1 ib_write_bw -cSRD": "has no RDMA writes",
	} {
		startEnd(t, ours, line+" -d rxe0").ends(1, want)
	}
}

func TestPerftestSendsInlineAsMuchAsTheDeviceTakes(t *testing.T) {
	inVM(t)
	t.Parallel()
	const line = "ib_send_lat -n 20 -s 100 -e"
	server, client := startPair(t, stock, line, ours, onDevices()+line+" -X 1")
	client.ends(0, "a CQ on vector 1")
	server.ends(0)
	client.prints("Max inline data : 100[B]", "Using rxe0_comp1")
}

func TestPerftestOverSRD(t *testing.T) {
	inVM(t)
	t.Parallel()
	efa := func() string { return onDevices() + "WEFT_TEST_EFA=" + t.TempDir() + " " }
	for line, want := range map[string]struct{ rows, lastSize int }{
		"ib_send_bw -n 20 -q 2 -b":                           {1, 8928},
		"ib_send_lat -n 5 -a --send_with_imm":                {13, 8192},
		"ib_read_bw -n 8 -l 4 -a":                            {16, 65536},
		"ib_write_lat -n 20 -s 16 -I 16":                     {1, 16},
		"ib_write_bw -n 50 -t 8 -s 64 -q 2 --write_with_imm": {1, 64},
	} {
		_, client := runPair(t, ours, ours, efa()+line+" -c SRD")
		if rows := client.rows(); len(rows) != want.rows || rows[len(rows)-1][sizeColumn] != float64(want.lastSize) {
			t.Errorf("%s: the rows are %v", line, rows)
		}
		client.prints("Connection type : SRD")
	}
	buffers, target := mappedFile(t, 9)
	payload, page := payloadFile(t)
	line := efa() + "ib_write_bw -c SRD -n 5 -s 4096"
	server, client := startPair(t, ours, line+" --mmap "+buffers, ours, line+" --payload_file_path "+payload)
	client.ends(0)
	server.ends(0)
	if !bytes.Equal(target(), page) {
		t.Errorf("the target begins with %x", target()[:16])
	}
}

func TestPerftestUsesANullRegion(t *testing.T) {
	inVM(t)
	t.Parallel()
	buffers, target := mappedFile(t, 9)
	const line = "ib_write_bw -n 5 -s 4096"
	server, client := startPair(t, ours, line+" --mmap "+buffers, ours, onDevices()+line+" --use-null-mr")
	client.ends(0)
	server.ends(0)
	if !bytes.Equal(target(), make([]byte, 4096)) {
		t.Errorf("the target begins with %x", target()[:16])
	}
	_, client = runPair(t, ours, ours, onDevices()+"ib_read_bw -n 5 --use-null-mr")
	if n := strings.Count(client.out.String(), "RKey 0x000700"); n != 2 {
		t.Errorf("%d ends gave the null region's key", n)
	}
}

// The GPU is simulated.
func TestPerftestReachesAGPUByDataDirectAndOnDemand(t *testing.T) {
	inVM(t)
	t.Parallel()
	const line = "ib_write_bw -n 20 -q 2 -b"
	for flags, want := range map[string]string{
		"--use_cuda_bus_id=00000001:01:01.0 --use_cuda_dmabuf --use_data_direct --mr_per_qp": "mlx5 access 1, " +
			"CUDA's export flags 1",
		"--use_cuda=0 --cuda_mem_type=1 --odp": "on demand",
	} {
		card := "WEFT_TEST_CARD=dma-buf,peer-memory "
		server, client := startPair(t, ours, line, ours, onDevices()+card+line+" "+flags)
		client.ends(0, want)
		server.ends(0)
	}
	// Debian's libmlx5 is too old for Data Direct, and soft-RoCE would not have it.
	_, client := startPair(t, ours, line, ours, line+" --use_cuda=0 --use_cuda_dmabuf --use_data_direct")
	client.ends(1, "cannot register the GPU's memory for Data Direct", "mlx5dv_reg_dmabuf_mr")
	startEnd(t, ours, line+" --use_cuda_bus_id=7f:00.0").ends(1, "no GPU is at 0000:7f:00.0", "0001:01:01.0")
}

func TestPerftestUsesTwoPorts(t *testing.T) {
	inVM(t)
	t.Parallel()
	const line = "ib_write_bw -O -x 1 -D 1 -s 64 -Q 1 --report-per-port"
	theirs := "LD_PRELOAD=" + os.Getenv("WEFT_TEST_DEVICES_LIBRARY") + " " + line
	server, client := startPair(t, stock, theirs, ours, onDevices()+line)
	client.ends(0, "port 1, ", "port 2, ")
	server.ends(0)
	client.prints("Dual-port       : ON", "Number of qps   : 2", "MsgRate Port2[Mpps]")
	const firstRate, secondRate = 6, 8
	got, shown := client.row(), server.row()
	if math.Abs(got[firstRate]+got[secondRate]-got[rateColumn]) > 2e-6 {
		t.Errorf("the ports do not add up in %v", got)
	}
	if got[firstRate] != shown[firstRate] || got[secondRate] != shown[secondRate] {
		t.Errorf("the client has %v and the server %v", got, shown)
	}
}
