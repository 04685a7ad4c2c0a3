package control

import (
	"bytes"
	"compress/flate"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strconv"
	"strings"
)

// A nodeRole names one of the two nodes on which a rank connects to its peers. The job's own traffic has a
// node to itself, so that no receive of the program's can match one of its messages.
type nodeRole int

const (
	programNode nodeRole = iota
	internalNode
	nodeRoles
)

// An entry is a rank's line in the address table, which says where the rank listens.
type entry struct {
	host  string
	ip    netip.Addr // Zero means rank 0's host, at whichever address the reader can reach that.
	ports [nodeRoles]uint16
}

const (
	maxHost  = 253
	maxEntry = 512
)

// String gives "HOST IP PORT PORT". A reader ignores any further fields.
func (e entry) String() string {
	ip := "-"
	if e.ip.IsValid() {
		ip = e.ip.String()
	}
	return fmt.Sprint(e.host, " ", ip, " ", e.ports[programNode], " ", e.ports[internalNode])
}

func parseEntry(text string) (e entry, err error) {
	fields := strings.Fields(text)
	if len(text) > maxEntry || text != printable(text, maxEntry) || len(fields) < 2+int(nodeRoles) {
		return e, fmt.Errorf("%q is not a host, an address and two ports", printable(text, maxEntry))
	}
	e.host = fields[0]
	if fields[1] != "-" {
		e.ip, err = netip.ParseAddr(fields[1])
	}
	for role := range nodeRoles {
		number, bad := strconv.ParseUint(fields[2+role], 10, 16)
		e.ports[role], err = uint16(number), errors.Join(err, bad)
	}
	return e, err
}

// rezone returns an address as it is known to a host with a connection from local. The zone of a link-local
// address names an interface of the host that gave it. If local has a zone too, both are on that link.
func rezone(ip, local netip.Addr) netip.Addr {
	if ip.Zone() == "" || local.Zone() == "" {
		return ip
	}
	return ip.WithZone(local.Zone())
}

// A table is the job's address table. It has a line for each rank, which is empty if the rank never arrived.
// It is kept as text, since a rank looks at few of the lines.
type table struct {
	text   string
	starts []uint32 // The offset of each line in text, and then the length of text.
}

func packTable(lines []string) []byte {
	var packed bytes.Buffer
	w, _ := flate.NewWriter(&packed, flate.BestSpeed) // The level is valid, and writes to a Buffer cannot fail.
	_, _ = io.WriteString(w, strings.Join(lines, "\n")+"\n")
	_ = w.Close()
	return packed.Bytes()
}

func unpackTable(packed []byte, size int) (table, error) {
	text, err := io.ReadAll(io.LimitReader(flate.NewReader(bytes.NewReader(packed)), int64(size)*(maxEntry+1)))
	if err != nil {
		return table{}, fmt.Errorf("it sent a bad table: %w", err)
	}
	t := table{text: string(text), starts: make([]uint32, 1, size+1)}
	if n := strings.Count(t.text, "\n"); n != size {
		return table{}, fmt.Errorf("it sent a table of %d ranks for a job of %d", n, size)
	}
	for rank := range size {
		start := t.starts[rank]
		t.starts = append(t.starts, start+uint32(strings.IndexByte(t.text[start:], '\n'))+1)
	}
	return t, nil
}

// entry returns a rank's entry, or false if the rank never arrived.
func (t table) entry(rank int) (entry, bool) {
	if rank < 0 || rank+1 >= len(t.starts) {
		return entry{}, false
	}
	e, err := parseEntry(t.text[t.starts[rank] : t.starts[rank+1]-1])
	return e, err == nil
}

func (t table) host(rank int) string {
	e, _ := t.entry(rank)
	return e.host
}
