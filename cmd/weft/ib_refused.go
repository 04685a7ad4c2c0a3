package main

import (
	"fmt"
	"strings"

	"github.com/spf13/pflag"
)

// ibRefusals lists the flags of perftest that Weft refuses, each with its letter if it has one. The advice gives the
// reason and the nearest way.
var ibRefusals = [...]struct{ flags, advice string }{
	{"connectionless", "a run always has a client; -g measures multicast between the two ends"},
	{"unsolicited_write", "leave it out, and each write with an immediate takes a posted receive"},
	{"log_dci_streams log_active_dci_streams", "it has no DC; use -c RC, with -q for more queue pairs"},
	{
		"aes_xts aes_block_size encrypt_on_tx sig_before sig_offload kek_path credentials_path " +
			"data_enc_keys_number data_enc_key_app_path",
		"it has none of mlx5's encryption or signatures; leave it out to measure the plain transfer",
	},
	{"use_ooo", "only a vendor's libibverbs has that attribute; leave it out, and the device's setting holds"},
	{"congest_type", "that is HiSilicon's own call; leave it out, and the device's setting holds"},
	{"tph_mem cpu_id ph", "it sets no PCIe processing hints; --pin_cores or --numa_node keeps the run near the device"},
	{"gpu_touch", "it runs no kernel on the buffer; leave it out, with --use_cuda and --cuda_mem_type as they are"},
	{
		"use_rocm use_rocm_dmabuf use_neuron use_neuron_dmabuf use_hl use_mlu use_mlu_dmabuf use_musa " +
			"use_musa_bus_id use_musa_dmabuf use_musa_pcie_mapping use_opencl opencl_platform_id use_ib_dm_dmabuf",
		"it has host and CUDA memory only; run perftest at that end and this program at the other, " +
			"or map the device's BAR with --mmap",
	},
	{"typical_pkt_size", "that is for the packet pacing of raw Ethernet; use --rate_limit and --burst_size"},
	{
		"source_mac:B dest_mac:E dest_ip:J dest_port:K source_port:k ethertype:Y server:Z client:P mac_fwd:v " +
			"use_rss:G remote_mac local_mac remote_ip local_ip remote_port local_port tcp raw_ipv6 promiscuous " +
			"sniffer raw_mcast flows flows_burst reply_every vlan_en vlan_pcp",
		"that is for raw Ethernet; leave it out, and ib_send_bw -c UD is the nearest test",
	},
}

func (f *ibFlags) declareRefused(set *pflag.FlagSet) {
	for _, group := range ibRefusals {
		for entry := range strings.FieldsSeq(group.flags) {
			name, short, _ := strings.Cut(entry, ":")
			spelled := "--" + name
			if short != "" {
				spelled += " (-" + short + ")"
			}
			flag := set.VarPF(action("", func(string) error {
				f.refused = fmt.Errorf("this program does not have perftest's %s: %s", spelled, group.advice)
				return f.refused
			}), name, short, "")
			flag.Hidden, flag.NoOptDefVal = true, "given"
		}
	}
}

// refuseWords has a flag answer some of the words that perftest takes for it with advice.
func refuseWords(flag *pflag.Flag, advice map[string]string) {
	inner := flag.Value
	flag.Value = action(inner.Type(), func(text string) error {
		if nearest, refused := advice[strings.ToUpper(text)]; refused {
			return fmt.Errorf("this program does not have perftest's %s; %s", strings.ToUpper(text), nearest)
		}
		return inner.Set(text)
	})
}
