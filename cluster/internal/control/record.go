package control

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"
	"unicode"
)

// A record is one message on a control connection or through the relay. It is sent as a length of 4 bytes and
// then JSON. A reader ignores the kinds and fields that it does not know.
type record struct {
	Kind string `json:"kind"`

	Rank  int    `json:"rank,omitempty"`
	Size  int    `json:"size,omitempty"`
	Entry string `json:"entry,omitempty"`

	Job   string `json:"job,omitempty"`
	Table []byte `json:"table,omitempty"`

	// Entered counts the collective calls that the sender has begun. Call is the latest of them, and Inside
	// says that it has not returned.
	Entered uint64 `json:"entered,omitempty"`
	Call    Call   `json:"call,omitempty"`
	Inside  bool   `json:"inside,omitempty"`

	// Ranks are the ranks to blame, Cause is one of the causes below, and Why is the text for the error.
	Ranks []int  `json:"ranks,omitempty"`
	Cause string `json:"cause,omitempty"`
	Why   string `json:"why,omitempty"`

	// Run tells jobs at one port apart, and Addresses are those of rank 0's host.
	Run       string       `json:"run,omitempty"`
	Addresses []netip.Addr `json:"addresses,omitempty"`

	HostID string `json:"host_id,omitempty"` // It is the same at the ranks that share a host.
}

// The kinds of record, with the fields that each uses. The strings are part of the protocol.
const (
	// From a rank.
	kindHello     = "hello"     // Rank, Size, Entry, HostID. The rank asks to join.
	kindCallError = "complaint" // Entered, Call, Ranks, Cause, Why. A collective call, or Join, has failed.
	kindStatus    = "answer"    // Entered, Call, Inside. It answers a poll.
	kindSuspect   = "suspect"   // Ranks. The rank has lost its connections to those ranks.
	kindPong      = "pong"      // It answers a ping.
	kindClosing   = "closing"   // Entered, Call. The rank is about to close its connections.
	kindLeave     = "leave"     // Entered. It is a rank's last record. See also Coordinator.lastRecord.

	// From the coordinator.
	kindBanner      = "banner"  // Run, Addresses. It comes first, and the rank waits for it.
	kindAdmitted    = "seat"    // The rank has joined. A coordinator that hangs up before this is an earlier job's.
	kindLocal       = "local"   // Rank, Size. They count only the ranks on this rank's host. The table follows.
	kindTable       = "table"   // Job, Table. The job has begun.
	kindPoll        = "poll"    // It asks for the rank's status.
	kindPing        = "ping"    // It asks a suspect for a pong.
	kindCleared     = "cleared" // Rank. That suspect is not lost, or this rank's closing has been noted.
	kindProvisional = "excuse"  // Ranks, Cause, Why. The report to use if rank 0 is lost. Empty Ranks withdraw it.
	kindReport      = "verdict" // Ranks, Cause, Why. The job has failed, or refuses this process.
)

// The causes of a failure.
const (
	causeLost   = "lost"   // The rank died, aborted or cannot be reached.
	causeLeft   = "left"   // The rank closed too early.
	causeWaited = "waited" // A deadline passed.
)

// Limits on a record, in bytes.
const (
	maxFromRank        = 16 << 10
	maxFromCoordinator = 8 << 20
	maxWhy             = 2 << 10
)

// describeCall names the collective call that a record is about.
func (r record) describeCall() string {
	return fmt.Sprintf("the job's collective call %d, %v", r.Entered, r.Call)
}

// inJob sorts the ranks that another process has named, and drops those that are out of range.
func inJob(ranks []int, size int) []int {
	ranks = slices.DeleteFunc(ranks, func(rank int) bool { return rank < 0 || rank >= size })
	slices.Sort(ranks)
	return ranks
}

func (r record) encode() []byte {
	r.Why = printable(r.Why, maxWhy)
	text, _ := json.Marshal(r) // None of the fields can fail to encode.
	return append(binary.LittleEndian.AppendUint32(nil, uint32(len(text))), text...)
}

func readRecord(from io.Reader, most int) (r record, err error) {
	var length [4]byte
	if _, err := io.ReadFull(from, length[:]); err != nil {
		return r, err
	}
	n := binary.LittleEndian.Uint32(length[:])
	if n > uint32(most) {
		return r, fmt.Errorf("it sent a record of %d bytes, and the limit is %d; is it a rank of a job?", n, most)
	}
	text := make([]byte, n)
	if _, err := io.ReadFull(from, text); err != nil {
		return r, err
	}
	if err := json.Unmarshal(text, &r); err != nil {
		return record{}, fmt.Errorf("it sent a bad record: %w", err)
	}
	r.Why = printable(r.Why, maxWhy)
	return r, nil
}

// printable makes another process's text fit for one line of an error. Unlike wire.Printable, it takes the
// limit as an argument, since a failure report and an entry may both be longer than that function allows.
func printable(s string, most int) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return '?'
		}
		return r
	}, strings.ToValidUTF8(s[:min(len(s), most)], "?"))
}
