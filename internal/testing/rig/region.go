package rig

import (
	"bytes"
	"encoding/binary"

	"github.com/weftcomm/weft"
)

// Word returns a buffer that holds v as a region's word does.
func Word(v uint64) weft.Buffer { return weft.Bytes(binary.LittleEndian.AppendUint64(nil, v)) }

// Await runs WaitUntil on another goroutine.
func (r *Rig) Await(region *weft.Region, at int, c weft.Condition) <-chan error {
	return Async(func() error {
		_, err := region.WaitUntil(r.Ctx, at, c)
		return err
	})
}

// AllRights permits every one-sided operation.
const AllRights = weft.CanRead | weft.CanWrite | weft.CanAtomic

// Access is a rig with two connected nodes, for one-sided operations. B is an endpoint of Owner, which owns the
// regions, and A is its peer's.
type Access struct {
	*Rig
	Allocated bool
	Owner     *weft.Node
	A, B      *weft.Endpoint
}

// NewAccess returns an Access whose regions come from Node.Allocate if allocated is set, and else from
// Node.Register.
func NewAccess(r *Rig, allocated bool) *Access {
	x := &Access{Rig: r, Allocated: allocated, Owner: r.Open(weft.Config{MaxUnmatched: 64})}
	x.A, x.B = r.Join(r.Open(weft.Config{}), x.Owner)
	return x
}

// Region returns a new region of n, which is allocated or registered.
func (r *Rig) Region(n *weft.Node, allocated bool, size int, rights weft.Rights) (region *weft.Region) {
	r.Helper()
	var err error
	if allocated {
		region, err = n.Allocate(size, rights)
	} else {
		region, err = n.Register(weft.Bytes(make([]byte, size+16)[:size]), rights)
	}
	r.OK(err)
	r.Cleanup(func() { _ = region.Close() })
	return region
}

// Attach attaches a peer's region.
func (r *Rig) Attach(ep *weft.Endpoint, key []byte) *weft.Remote {
	r.Helper()
	remote, err := ep.Attach(r.Ctx, key)
	r.OK(err)
	return remote
}

// Share returns a new region, and the Remote by which A reaches it.
func (x *Access) Share(size int, rights weft.Rights) (*weft.Region, *weft.Remote) {
	x.Helper()
	region := x.Region(x.Owner, x.Allocated, size, rights)
	return region, x.Attach(x.A, region.Key())
}

// Same requires that got and want are equal.
func (r *Rig) Same(what string, got, want []byte) {
	r.Helper()
	if !bytes.Equal(got, want) {
		r.Fatalf("%s: %d bytes are not the %d expected", what, len(got), len(want))
	}
}
