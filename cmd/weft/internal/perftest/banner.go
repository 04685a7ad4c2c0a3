package perftest

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

// This file prints what precedes the rows of results: the title, the settings and the QPs' addresses.

func (s *Settings) title() string {
	verbs := map[Verb]string{Send: "Send", Write: "RDMA_Write", Read: "RDMA_Read", Atomic: "Atomic FETCH_AND_ADD"}
	words := []string{verbs[s.Verb]}
	if s.CompareSwap {
		words[0] = "Atomic CMP_AND_SWAP"
	} else if s.Immediate || s.SendImmediate {
		words[0] += "_imm"
	}
	if s.Bidirectional {
		words = append(words, "Bidirectional")
	}
	if s.PostList > 1 {
		words = append(words, "Post List")
	}
	words = append(words, map[bool]string{true: "Latency", false: "BW"}[s.Latency])
	if s.Multicast {
		words = append(words, "Multicast")
	}
	return strings.Join(words, " ") + " Test"
}

// fact is a setting as the banner and the JSON file give it.
type fact struct {
	label, key string
	value      string
	number     bool
	after      string // The text that follows the value in the banner.
}

func (x *session) facts() (all []fact) {
	word := func(label, key, value, after string) { all = append(all, fact{label, key, value, false, after}) }
	number := func(shown bool, label, key string, n int, after string) {
		if shown {
			all = append(all, fact{label, key, fmt.Sprint(n), true, after})
		}
	}
	on := func(set bool) string { return strings.ToUpper(onOff(set)) }
	word(" Dual-port       ", "Dual_port", on(x.DualPort), "\t\t")
	word("Device         ", "Device", x.port.Name, "\n")
	number(true, " Number of qps   ", "Number_of_qps", x.describedPairs(), "\t\t")
	word("Transport type ", "Transport_type", map[bool]string{true: "IB", false: "Unknown"}[x.port.IsIB], "\n")
	word(" Connection type ", "Connection_type", x.Service.String(), "\t\t")
	word("Using SRQ      ", "Using_SRQ", on(x.SRQ), "\n")
	word(" PCIe relax order", "PCIe_relax_order", on(x.memory.relaxed), "\n")
	word(" ibv_wr* API     ", "ibv_wr_API", on(x.usesBuilder()), "\n")
	number(x.requester() || x.Bidirectional, " TX depth        ", "TX_depth", x.TxDepth, "\n")
	number(x.PostList > 1, " Post List       ", "Post_List", x.PostList, "\n")
	number(x.RecvList > 1, " Recv Post List  ", "Recv_Post_List", x.RecvList, "\n")
	number(x.usesReceives() && (!x.requester() || x.Bidirectional), " RX depth        ", "RX_depth", x.RxDepth, "\n")
	number(!x.Latency, " CQ Moderation   ", "CQ_Moderation", x.Moderation, "\n")
	number(x.PollBatch > 0, " CQE Poll Batch  ", "CQE_Poll_Batch", x.PollBatch, "\n")
	number(true, " Mtu             ", "Mtu", mtuBytes(x.agreed.mtu), "[B]\n")
	word(" Link type       ", "Link_type", map[bool]string{true: "Ethernet", false: "IB"}[x.port.ethernet()], "\n")
	if g := x.port.gid; g != nil {
		number(true, " GID index       ", "GID_index", int(g.Index), "\n")
	}
	if g := x.secondPort.gid; g != nil {
		number(true, " GID index2      ", "GID_index2", int(g.Index), "\n")
	}
	number(!x.Fetches(), " Max inline data ", "Max_inline_data", x.inline, "[B]\n")
	number(x.Fetches(), " Outstand reads  ", "Outstand_reads", x.port.reads(x.Settings), "\n")
	word(" rdma_cm QPs\t ", "rdma_cm_QPs", on(x.CM), "\n")
	word("", "Use_ROCm_memory", "OFF", "")
	method := map[bool]string{true: "rdma_cm", false: "Ethernet"}[x.CMControl]
	word(" Data ex. method ", "Data_ex_method", method, map[bool]string{true: "\n", false: " \t"}[x.TOS == Unset])
	number(x.TOS != Unset, "TOS    ", "TOS", x.TOS, "\n")
	number(x.node != Unset, " NUMA node       ", "NUMA_node", x.node, "\n")
	number(x.usesCUDA(), "", "cuda_device", x.memory.ordinal, "")
	return all
}

func (r *report) banner() {
	r.printLayout(rule + strings.Repeat(" ", 20) + r.title() + "\n")
	if r.Events {
		r.printLayout(" Test with events. Using " + r.port.Name + "_comp" + strconv.Itoa(max(r.Vector, 0)) + "\n")
	}
	if r.Multicast {
		r.printLayout(" MultiCast runs on UD!\n")
	}
	for _, f := range r.facts() {
		if f.label != "" {
			r.printLayout(f.label + ": " + f.value + f.after)
		}
	}
	r.printLayout(rule)
	if r.CM && !r.client() {
		r.printLayout(" The client has connected through rdma_cm,\n which chose the device by its address.\n" + rule)
	}
}

func (r *report) addresses() {
	for _, e := range r.exchanges {
		r.address("local", e.mine)
	}
	for _, e := range r.exchanges {
		peer := *e.theirs
		peer.LID = r.peerLID(peer)
		r.address("remote", peer)
	}
	r.printLayout(r.tableRule())
}

func (r *report) address(whose string, q qpInfo) {
	line := fmt.Sprintf(" %s address: LID %04x QPN %#04x PSN %#04x", whose, q.LID, q.QP, q.PSN)
	if q.LID != 0 {
		line = fmt.Sprintf(" %s address: LID %#02x QPN %#04x PSN %#04x", whose, q.LID, q.QP, q.PSN)
	}
	if r.Verb == Read && !r.CMControl {
		line += fmt.Sprintf(" OUT %#02x", q.Reads)
	}
	if (r.Verb == Read || r.Verb == Write) && !r.CMControl {
		line += fmt.Sprintf(" RKey %#06x VAddr %#014x", q.Key, q.Address)
	}
	if r.Service == ibverbs.XRC {
		line += fmt.Sprintf(" SRQn %#06x", q.SRQ)
	}
	if r.port.gid != nil {
		line += map[bool]string{true: "\n MGID: ", false: "\n GID: "}[q.QP == ibverbs.MulticastQP]
		line += strings.ReplaceAll(strings.Trim(fmt.Sprintf("%02d", q.GID), "[]"), " ", ":")
	}
	r.printLayout(line + "\n")
}
