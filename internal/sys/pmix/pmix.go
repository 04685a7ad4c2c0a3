// Package pmix binds the part of libpmix that Weft uses: a client's rank, values that one rank puts and
// others get, and a fence. Every call may block in C, and none can be interrupted.
package pmix

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"unsafe"

	"github.com/weftcomm/weft/internal/sys/ffi"
)

// ErrNotFound is the cause of a Get that may succeed later.
var ErrNotFound = errors.New("the launcher has no such value")

// Client is the process's connection to its launcher. It takes one call at a time.
type Client struct {
	library *library
	self    proc
}

// Init opens the library, and connects. WEFT_LIBPMIX names its file.
func Init() (*Client, error) {
	l, err := load()
	if err != nil {
		return nil, err
	}
	c := &Client{library: l}
	if err := l.failure("PMIx_Init", l.init.Call(uintptr(unsafe.Pointer(&c.self)), 0, 0)); err != nil {
		return nil, err
	}
	return c, nil
}

// Rank returns this process's rank.
func (c *Client) Rank() int { return int(c.self.rank) }

// Size returns the number of ranks in the job.
func (c *Client) Size() (int, error) { return c.count(keyJobSize) }

// LocalSize returns the number of the job's ranks on this host.
func (c *Client) LocalSize() (int, error) { return c.count(keyLocalSize) }

func (c *Client) count(key string) (int, error) {
	v, err := c.get(wholeJob, key, kindUint32)
	return int(uint32(v.word)), err
}

// Put offers data to the job's other ranks. It waits for none of them.
func (c *Client) Put(key string, data []byte) error {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	v := &value{kind: kindBytes, size: uintptr(len(data))}
	if len(data) > 0 {
		pinner.Pin(&data[0])
		v.word = uintptr(unsafe.Pointer(&data[0]))
	}
	l := c.library
	result := l.put.Call(scopeGlobal, uintptr(unsafe.Pointer(cString(key))), uintptr(unsafe.Pointer(v)))
	if err := l.failure("PMIx_Put", result); err != nil {
		return err
	}
	return l.failure("PMIx_Commit", l.commit.Call())
}

// Get returns up to limit bytes that a rank has put. It asks the launcher to wait a second
// for them, which not every launcher heeds.
func (c *Client) Get(rank int, key string, limit int) ([]byte, error) {
	v, err := c.get(uint32(rank), key, kindBytes)
	if err != nil {
		return nil, err
	}
	defer c.library.free.Call(v.word)
	if v.size > uintptr(limit) {
		return nil, fmt.Errorf("PMIx_Get of %s: %d bytes are more than the limit of %d", key, v.size, limit)
	}
	return slices.Clone(unsafe.Slice(ffi.At[byte](v.word), v.size)), nil
}

// get returns a value of that kind. The caller frees what it points to.
func (c *Client) get(rank uint32, key string, kind uint16) (value, error) {
	l, owner := c.library, &proc{namespace: c.self.namespace, rank: rank}
	timeout := &info{value: value{kind: kindInt, word: 1}}
	copy(timeout.key[:], keyTimeout)
	var address uintptr
	result := l.get.Call(uintptr(unsafe.Pointer(owner)), uintptr(unsafe.Pointer(cString(key))),
		uintptr(unsafe.Pointer(timeout)), 1, uintptr(unsafe.Pointer(&address)))
	if status := int32(result); status == errTimeout || status == errNotFound || status == 0 && address == 0 {
		return value{}, fmt.Errorf("PMIx_Get of %s: %w", key, ErrNotFound)
	}
	if err := l.failure("PMIx_Get of "+key, result); err != nil {
		return value{}, err
	}
	defer l.free.Call(address)
	v := *ffi.At[value](address)
	if v.kind != kind {
		return value{}, fmt.Errorf("PMIx_Get of %s: the value has type %d, not %d", key, v.kind, kind)
	}
	return v, nil
}

// Finalize disconnects from the launcher. It waits for no other rank.
func (c *Client) Finalize() error {
	return c.library.failure("PMIx_Finalize", c.library.finalize.Call(0, 0))
}

func cString(s string) *byte { return &append([]byte(s), 0)[0] }
