package wire

import (
	"testing"

	"github.com/weftcomm/weft/internal/mem"
)

// These bytes are protocol version 1. Peers of every release depend on them.
func TestEncodingIsFixed(t *testing.T) {
	h := Header{Kind: Data, Seq: 0x04030201, A: 0x1817161514131211, B: 0x21}
	want := "\x05\x56\x34\x12\x01\x02\x03\x04\x11\x12\x13\x14\x15\x16\x17\x18\x21\x00\x00\x00\x00\x00\x00\x00"
	if got := AppendHeader(nil, h, 0x123456); string(got) != want {
		t.Errorf("a header is %q", got)
	}
	if got, n := ParseHeader([]byte(want)); got != h || n != 0x123456 {
		t.Errorf("it parses as %+v with %d bytes", got, n)
	}
	for i, k := range []Kind{
		Eager, EagerSync, RTS, CTS, Data, Withdraw, Decline, Credit, Flush, FlushAck, Closing, Fin, DeferredEager,
		Attach, Attached, Detach, Revoke, Put, Spans, Write, Read, Atomic, AtomicReply, AccessRefused, WakeUp,
		Active, ActiveRTS, ActiveCredit, Unhandled, StreamCredit, StreamEnd,
		IPCShare, IPCUnshare, IPCOffer, IPCCopied, Confirm, MoverControl, RoundCTS, RoundReceived, WantWakeUp,
		StatusRequest, StatusReply, ReceiveAck, Restart, RestartAck, CallCancel, CallFailed, Draining,
		CallCheck, CallCheckAck, WindowShare, WindowData, WindowAck, WindowWanted,
	} {
		if int(k) != i+1 {
			t.Errorf("kind %d has become %d", i+1, k)
		}
	}

	o := Operation{Atomic: mem.Atomic{Op: mem.Xor, Size: 4, Value: 1, Compare: 2}, Fetch: true, Guard: 3}
	const zeros = "\x00\x00\x00\x00\x00\x00\x00"
	want = "\x06\x04\x01\x00\x00\x00\x00\x00\x01" + zeros + "\x02" + zeros + "\x03" + zeros
	if got, ok := ParseOperation([]byte(want)); string(AppendOperation(nil, o)) != want || got != o || !ok {
		t.Errorf("an operation is %q, and parses as %+v", AppendOperation(nil, o), got)
	}
	if g := (Grant{Unshared, CanRead | CanAtomic, 9}); g.Word() != 0x0305000000000009 || ParseGrant(g.Word()) != g {
		t.Errorf("a grant is %#x", g.Word())
	}
	if got := AppendSpan(nil, Span{1, 2}); string(got) != "\x01"+zeros+"\x02"+zeros || Pair(1, 2) != 0x200000001 {
		t.Errorf("a span is %q, and a pair %#x", got, Pair(1, 2))
	}
}

func TestPayloadsAreFixed(t *testing.T) {
	const zeros = "\x00\x00\x00\x00\x00\x00\x00"
	s := PeerStatus{Receives: 1, AnyPeer: 2, Sends: 3, Oldest: []Pattern{{Tag: 4, Ignore: 5}}}
	want := "\x01" + zeros + "\x02" + zeros + "\x03" + zeros + "\x04" + zeros + "\x05" + zeros
	if got := AppendPeerStatus(nil, s); string(got) != want {
		t.Errorf("a status is %q", got)
	}
	if span, round := SharedSpan(1, 2, 3), Round(1, 2); span != (Span{1<<48 | 2, 3}) || round != 0x200000001 {
		t.Errorf("a shared span is %#x, and a round %#x", span, round)
	}
}

// Neither side tells the other these, and each ends a connection that breaks them.
func TestNumbersAreFixed(t *testing.T) {
	for name, n := range map[string]struct{ got, want uint64 }{
		"MaxEager": {MaxEager, 64 << 10}, "MaxMessage": {MaxMessage, 1 << 40}, "MaxCredit": {MaxCredit, 1 << 50},
		"MessageIDs": {MessageIDs, 0}, "WriteIDs": {WriteIDs, 1 << 62},
		"ReadIDs": {ReadIDs, 2 << 62}, "StreamID": {StreamID, 3 << 62},
		"MaxHandles": {MaxHandles, 1 << 16}, "MaxReads": {MaxReads, 256}, "MaxSpans": {MaxSpans, 1 << 18},
		"KeyFormat": {KeyFormat, 1}, "a key's size": {uint64(len(Key{})), 24},
		"UnknownKey": {uint64(UnknownKey), 0}, "Offered": {uint64(Offered), 1}, "Registered": {uint64(Registered), 2},
		"MaxHandlers": {MaxHandlers, 1024}, "ReplyLane": {ReplyChannel, 1024}, "MaxHeader": {MaxHeader, 4 << 10},
		"ChannelMessages": {ChannelMessages, 1024}, "ChannelBytes": {ChannelBytes, 1 << 20},
		"StreamWindow": {StreamWindow, 4 << 20},
		"MaxShares":    {MaxShares, 256}, "MaxToken": {MaxToken, 256}, "MaxRound": {MaxRound, 32 << 20},
		"ReportPatterns": {MaxStatusPatterns, 4},
	} {
		if n.got != n.want {
			t.Errorf("%s was %d, and is %d", name, n.want, n.got)
		}
	}
}
