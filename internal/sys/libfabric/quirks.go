package libfabric

import (
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/weftcomm/weft/internal/sys/interpose"
)

// This file works around faults of the providers in software.
//
// In old versions those over TCP crash if an endpoint is closed in the middle of a read. The layer ofi_rxm moves
// large messages by reads too. But in version 1.17 it can be told to send them straight into their receives.

const (
	safeReadsVersion = 1<<16 | 18
	eagerVersion     = 1<<16 | 17
)

// MaxMessage is the largest message that is safe with every provider that passes CheckLargeMessages.
const MaxMessage = 4 << 20

var eagerLimit = interpose.NewVariable("FI_OFI_RXM_EAGER_LIMIT", strconv.Itoa(MaxMessage))

var errUnsafeReads = errors.New("before libfabric 1.18, its providers over TCP crash if a read is cancelled")

// CheckReads fails if the endpoint could not be closed during a Read.
func (o Offer) CheckReads() error {
	core, _, _ := strings.Cut(o.Provider, ";")
	if (core == "tcp" || core == "net") && library.release < safeReadsVersion {
		return errUnsafeReads
	}
	return nil
}

// CheckLargeMessages is CheckReads for the Recv of a large message, on an offer with Hints.RMA.
func (o Offer) CheckLargeMessages() error {
	if o.isEFABefore(efaSafeErrorsVersion) {
		return errOldEFA
	}
	if strings.HasSuffix(o.Provider, ";ofi_rxd") {
		return errors.New("the libfabric provider ofi_rxd is not known to be sound for large transfers")
	}
	if !strings.HasSuffix(o.Provider, ";ofi_rxm") || o.endpointSettings() != nil {
		return nil
	}
	return o.CheckReads()
}

// endpointSettings returns what the provider is to see as it makes an endpoint, or nil.
func (o Offer) endpointSettings() *interpose.Variable {
	if o.Provider != "tcp;ofi_rxm" || library.release != eagerVersion || o.info.caps&capRMA == 0 {
		return nil
	}
	isSet := func(name string) bool { return os.Getenv("FI_OFI_RXM_"+name) != "" }
	if slices.ContainsFunc([]string{"EAGER_LIMIT", "ENABLE_DYN_RBUF", "ENABLE_DIRECT_SEND"}, isSet) {
		return nil
	}
	return eagerLimit
}

// IsStateless reports whether the provider's buffers need no registration, and it takes the keys that it is given.
// Such a provider's domain can be replaced along with its endpoint. The one over TCP needs that: if a peer is
// connecting to an endpoint as that is closed, the domain's next endpoint uses freed memory.
func (o Offer) IsStateless() bool {
	return o.attributes().mrMode&(mrLocal|mrProviderKey|mrEndpoint) == 0 && !o.ReachesGPU()
}
