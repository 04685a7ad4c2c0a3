package bench

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/weftcomm/weft/internal/testing/testnet"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// copySize is larger than the processor's caches.
const copySize = 256 << 20

// receiveCopies reads the path of a sink from each connection, copies the rest there, and answers with the count.
func receiveCopies(l net.Listener) error {
	return serveEach(l, func(conn net.Conn) error {
		defer conn.Close()
		var name [256]byte
		if _, err := io.ReadFull(conn, name[:]); err != nil {
			return err
		}
		var sink io.Writer = struct{ io.Writer }{io.Discard} // This hides a ReadFrom that reads only 8 KiB at a time.
		if path := strings.TrimSpace(string(name[:])); path != "" {
			file, err := os.OpenFile(path, os.O_WRONLY, 0)
			if err != nil {
				return err
			}
			defer file.Close()
			sink = file
		}
		n, err := io.Copy(sink, conn)
		if err == nil {
			_, err = fmt.Fprint(conn, n)
		}
		return err
	})
}

// copier is a server on one network, and what its copies have cost.
type copier struct {
	network string
	dial    testnet.Dial
	pid     int

	cpu, seconds []float64
}

// copy sends source to the file at sink, or to nowhere if that is empty. Each io.Copy takes that many bytes, as
// if they were a file of their own.
func (c *copier) copy(b *testing.B, source io.Reader, sink string, each int64) {
	conn, err := c.dial(b.Context())
	ok(b, err)
	defer conn.Close()
	_, err = fmt.Fprintf(conn, "%-256s", sink)
	ok(b, err)
	began, used := time.Now(), cpuTime(b)+testproc.CPUTime(b, c.pid)
	for sent := int64(0); sent < copySize && err == nil; sent += each {
		if each == copySize {
			_, err = io.Copy(conn, source)
		} else {
			_, err = io.CopyN(conn, source, each)
		}
	}
	ok(b, errors.Join(err, conn.(interface{ CloseWrite() error }).CloseWrite()))
	var arrived int
	_, err = fmt.Fscan(conn, &arrived)
	ok(b, err)
	if arrived != copySize {
		b.Fatalf("%d bytes arrived, not %d", arrived, copySize)
	}
	c.cpu = append(c.cpu, (cpuTime(b) + testproc.CPUTime(b, c.pid) - used).Seconds())
	c.seconds = append(c.seconds, time.Since(began).Seconds())
}

// BenchmarkCopy has io.Copy at both ends of a connection between two processes. Each iteration makes one copy
// on each network. It reports the median CPU time of the two processes together, and the median rate.
// The files are in the page cache.
func BenchmarkCopy(b *testing.B) {
	data := make([]byte, copySize)
	_, _ = rand.Read(data) // It never fails.
	from, to := filepath.Join(b.TempDir(), "from"), filepath.Join(b.TempDir(), "to")
	ok(b, errors.Join(os.WriteFile(from, data, 0o600), os.WriteFile(to, data, 0o600)))
	file, err := os.Open(from)
	ok(b, err)
	defer file.Close()
	for _, c := range []struct {
		name   string
		source io.ReadSeeker
		sink   string
		each   int64
	}{
		{"file-to-memory", file, "", copySize},
		{"memory-to-file", bytes.NewReader(data), to, copySize},
		{"file-to-file", file, to, copySize},
		{"files-of-4MiB", file, "", 4 << 20},
		{"files-of-1MiB", file, "", 1 << 20},
		{"files-of-64KiB", file, "", 64 << 10},
	} {
		b.Run(c.name, func(b *testing.B) {
			var copiers []*copier
			for _, network := range testnet.Networks() {
				dial, pid := testnet.StartProcess(b, "copies", network)
				copiers = append(copiers, &copier{network: network, dial: dial, pid: pid})
			}
			for b.Loop() {
				for _, each := range copiers {
					_, err := c.source.Seek(0, io.SeekStart)
					ok(b, err)
					each.copy(b, c.source, c.sink, c.each)
				}
			}
			for _, each := range copiers {
				b.ReportMetric(quantile(each.cpu, 0.5)*1e3*(1<<30)/copySize, each.network+"-cpu-ms/GiB")
				b.ReportMetric(copySize/quantile(each.seconds, 0.5)/1e9, each.network+"-GB/s")
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}
