package pmix

import "structs"

// These are libpmix's structures. Each tag names the C field, and a test holds the offsets
// against the installed headers.

// proc mirrors pmix_proc_t.
type proc struct {
	_         structs.HostLayout
	namespace [256]byte `c:"nspace"`
	rank      uint32    `c:"rank"`
}

// value mirrors pmix_value_t, whose data is a union. On the little-endian processors that ffi supports, a number
// is the low part of the union's first word.
type value struct {
	_    structs.HostLayout
	kind uint16  `c:"type"`
	word uintptr `c:"data.bo.bytes"`
	size uintptr `c:"data.bo.size"`
	_    uintptr
}

// info mirrors pmix_info_t.
type info struct {
	_     structs.HostLayout
	key   [512]byte `c:"key"`
	_     uint32
	value value `c:"value"`
}

const (
	kindBool   = 1
	kindInt    = 6
	kindUint32 = 14
	kindBytes  = 27

	scopeGlobal = 3
	wholeJob    = 1<<32 - 2 // This is PMIX_RANK_WILDCARD.

	errTimeout      = -24
	errNotFound     = -46
	succeededAtOnce = -157 // This is PMIX_OPERATION_SUCCEEDED.

	keyCollectData = "pmix.collect"
	keyJobSize     = "pmix.job.size"
	keyLocalSize   = "pmix.local.size"
	keyTimeout     = "pmix.timeout"
)
