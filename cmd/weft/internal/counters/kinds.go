package counters

import (
	"regexp"
	"strings"
)

// Kind says what a counter's rise means.
type Kind string

// The kinds of counters.
const (
	Errors          Kind = "errors"
	Retransmissions Kind = "retransmissions"
	Pauses          Kind = "pauses"
	Congestion      Kind = "congestion"
)

// portCounters has the kinds of the files in a port's folders counters and hw_counters. The lines of each kind are
// for InfiniBand, and for the drivers mlx5, efa, bnxt_re, irdma and rxe. Flushed work requests are left out, since
// closing a queue pair causes those.
var portCounters = byName(map[Kind]string{
	Errors: `
		symbol_error link_error_recovery link_downed port_rcv_errors port_rcv_remote_physical_errors
		port_rcv_switch_relay_errors port_xmit_discards port_xmit_constraint_errors port_rcv_constraint_errors
		local_link_integrity_errors excessive_buffer_overrun_errors
		rx_icrc_encapsulated req_remote_access_errors req_remote_invalid_request resp_remote_access_errors
		resp_local_length_error req_transport_retries_exceeded req_rnr_retries_exceeded
		rx_drops rdma_read_wr_err rdma_write_wr_err unresponsive_remote_events impaired_remote_conn_events
		rx_roce_errors tx_roce_errors rx_roce_discards tx_roce_discards max_retry_exceeded
		ip4InDiscards ip6InDiscards
		retry_exceeded_err retry_rnr_exceeded_err send_err`,
	Retransmissions: `
		duplicate_request implied_nak_seq_err local_ack_timeout_err out_of_buffer out_of_sequence packet_seq_err
		rnr_nak_retry_err roce_adp_retrans roce_adp_retrans_to
		retrans_pkts retrans_timeout_events
		to_retransmits seq_err_naks_rcvd rnr_naks_rcvd dup_req
		RetransSegs
		out_of_seq_request rcvd_seq_err rcvd_rnr_err send_rnr_err completer_retry_err`,
	Pauses: `
		port_xmit_wait`,
	Congestion: `
		np_cnp_sent np_ecn_marked_roce_packets rp_cnp_handled rp_cnp_ignored
		rx_ecn_marked_pkts rx_cnp_pkts tx_cnp_pkts
		cnpSent cnpHandled cnpIgnored RxECNMrkd`,
})

func byName(lists map[Kind]string) map[string]Kind {
	kinds := map[string]Kind{}
	for kind, names := range lists {
		for name := range strings.FieldsSeq(names) {
			kinds[name] = kind
		}
	}
	return kinds
}

// These match the statistics of a network interface, as ethtool -S names them for mlx5, bnxt_en and ice.
var (
	pauseFrames = regexp.MustCompile(
		`^[rt]x_(pause_ctrl_phy|prio\d_pause|pause_frames|pfc_ena_frames_pri\d|priority_\d_xoff\.nic)$`)
	badFrames = regexp.MustCompile(
		`^([rt]x_discards_phy|rx_(crc_errors_phy|symbol_err_phy|prio\d_discards|fcs_err_frames|crc_errors\.nic))$`)
)

// interfaceKind returns the kind of a network interface's statistic, or "" if that shows no trouble.
func interfaceKind(name string) Kind {
	switch {
	case pauseFrames.MatchString(name):
		return Pauses
	case badFrames.MatchString(name):
		return Errors
	}
	return ""
}
