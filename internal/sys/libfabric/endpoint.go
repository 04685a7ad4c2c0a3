package libfabric

import (
	"bytes"
	"errors"
	"fmt"
	"syscall"
	"unsafe"

	"github.com/weftcomm/weft/internal/sys/ffi"
	"github.com/weftcomm/weft/internal/sys/headroom"
)

// Endpoint is an FI_EP_RDM endpoint with an address vector, a completion queue and an event queue of its own.
// Bind is safe for concurrent use, and the other methods are called one at a time.
type Endpoint struct {
	// Name is the endpoint's address.
	Name []byte

	// GPURefusal says why the endpoint must be given no GPU memory though its offer ReachesGPU, or is nil.
	GPURefusal error

	domain               *Domain
	av, cq, eq, endpoint uintptr

	*callSpace
	contexts []opContext
	mapping  []byte

	posts [opcodes]ffi.Func
	read  ffi.Func
	args  ffi.Args
}

// pollBatch is the most completions of one Poll.
const pollBatch = 32

// callSpace holds the structs that the library reads and writes, outside Go's memory.
type callSpace struct {
	entries    [pollBatch]cqEntry
	tagged     taggedMessage
	rma        rmaMessage
	local      iovec
	descriptor Descriptor
	remote     rmaPiece
	event      [64]uint64
}

// NewEndpoint makes an endpoint whose operations have the ids from 0 to requests-1.
func (d *Domain) NewEndpoint(requests int) (*Endpoint, error) {
	mapping, err := headroom.MapPrivate(ffi.Size[callSpace]() + requests*ffi.Size[opContext]())
	if err != nil {
		return nil, err
	}
	e := &Endpoint{domain: d, mapping: mapping, callSpace: ffi.Place[callSpace](mapping)}
	e.contexts = ffi.PlaceAll[opContext](mapping[ffi.Size[callSpace]():])[:requests]
	if err := e.open(); err != nil {
		e.Close()
		return nil, err
	}
	for opcode, m := range postMethods {
		if Opcode(opcode) < Read || d.info.caps&capRMA != 0 {
			e.posts[opcode] = m.of(e.endpoint)
		}
	}
	e.read = fiCQRead.of(e.cq)
	return e, nil
}

// expectedPeers is the size that an address vector starts with.
const expectedPeers = 64

func (e *Endpoint) open() error {
	d := e.domain
	defer d.endpointSettings().Show()()
	av := &avAttr{kind: d.attributes().avType, count: expectedPeers}
	if err := fiAVOpen.call(d.domain, uintptr(unsafe.Pointer(av)), uintptr(unsafe.Pointer(&e.av)), 0); err != nil {
		return err
	}
	cq := &cqAttr{size: uintptr(len(e.contexts)), format: formatTagged}
	if err := fiCQOpen.call(d.domain, uintptr(unsafe.Pointer(cq)), uintptr(unsafe.Pointer(&e.cq)), 0); err != nil {
		return err
	}
	if err := fiEndpoint.call(d.domain, ffi.Address(d.info), uintptr(unsafe.Pointer(&e.endpoint)), 0); err != nil {
		return err
	}
	bothWays := uintptr(AccessSend | AccessRecv)
	if err := errors.Join(fiBind.call(e.endpoint, e.av, 0), fiBind.call(e.endpoint, e.cq, bothWays)); err != nil {
		return err
	}
	// EFA's provider aborts the process if it has no such queue for an error. Some others take none.
	if err := e.bindEventQueue(); err != nil && (d.Provider == "efa" || !errors.Is(err, syscall.ENOSYS)) {
		return err
	}
	e.GPURefusal = e.forbidCUDACalls()
	if err := fiControl.call(e.endpoint, enable, 0); err != nil {
		return err
	}
	name, size := make([]byte, MaxName), MaxName
	err := fiGetName.call(e.endpoint, uintptr(unsafe.Pointer(&name[0])), uintptr(unsafe.Pointer(&size)))
	e.Name = name[:min(size, MaxName)]
	return err
}

func (e *Endpoint) bindEventQueue() error {
	attr := &eqAttr{size: maxEvents}
	err := fiEQOpen.call(e.domain.fabric, uintptr(unsafe.Pointer(attr)), uintptr(unsafe.Pointer(&e.eq)), 0)
	if err != nil {
		return err
	}
	return fiBind.call(e.endpoint, e.eq, 0)
}

// Bind makes a registration usable with this endpoint, if the provider needs that.
func (e *Endpoint) Bind(m MR) error {
	if !e.domain.BindsBuffers() {
		return nil
	}
	return errors.Join(fiBind.call(m.handle, e.endpoint, 0), fiControl.call(m.handle, enable, 0))
}

// MaxName is the longest address of any provider's.
const MaxName = 256

// Address is a peer's place in the address vector.
type Address uint64

const anyPeer = ^Address(0)

// Insert adds a peer, by its Name. The caller must not insert a peer that is there.
func (e *Endpoint) Insert(name []byte) (peer Address, err error) {
	if err := checkName(e.domain.info.format, e.Name, name); err != nil {
		return 0, err
	}
	padded := make([]byte, MaxName+1) // The provider reads as many bytes as its own addresses have.
	copy(padded[:MaxName], name)
	insert := fiAVInsert.of(e.av)
	inserted := insert.Call(e.av, uintptr(unsafe.Pointer(&padded[0])), 1, uintptr(unsafe.Pointer(&peer)), 0, 0)
	if err := failure(fiAVInsert.name, inserted); err != nil || int32(inserted) == 1 {
		return peer, err
	}
	return 0, errors.New("fi_av_insert: the peer's address is not one of this provider's")
}

// checkName fails unless a peer's address is of the same kind as this side's. The providers over IP take the size of
// all their addresses from the family of the last one, so after a bad one they would refuse every other.
func checkName(format uint32, own, name []byte) error {
	const familySize = 2
	isSocket := format >= formatSocket && format <= formatSocketIB
	switch {
	case format != formatString && len(name) != len(own):
		return fmt.Errorf("the peer's address has %d bytes, and this side's has %d", len(name), len(own))
	case isSocket && !bytes.HasPrefix(name, own[:familySize]):
		return errors.New("the peer's address is of another family than this side's")
	}
	return nil
}

// NumbersMessages reports whether the provider numbers the messages between two endpoints for as long as both last,
// as EFA's does. After a Remove, or a send that has failed, the two sides' numbers never agree again.
func (e *Endpoint) NumbersMessages() bool { return e.domain.Provider == "efa" }

// Remove takes out a peer to which no operation is under way. It is not for an endpoint that NumbersMessages.
func (e *Endpoint) Remove(peer Address) {
	_ = fiAVRemove.call(e.av, uintptr(unsafe.Pointer(&peer)), 1, 0) // After a failure it stays until Close.
}

// Opcode says what a Request does.
type Opcode uint8

// The opcodes. A Write completes when its bytes are in the peer's memory.
const (
	Send Opcode = iota
	Recv
	Read
	Write
	opcodes
)

var postMethods = [opcodes]method{fiTSendMsg, fiTRecvMsg, fiReadMsg, fiWriteMsg}

// TagMask has the bits of a tag that every provider carries.
const TagMask = 1<<48 - 1

// Request describes an operation.
type Request struct {
	Opcode Opcode
	Peer   Address // A Recv takes a message from any peer.

	// These give this side's buffer, which must stay in place until the operation has completed.
	Local      uintptr
	Size       int
	Descriptor Descriptor

	Tag    uint64
	AnyTag bool

	Remote, Key uint64 // These give the peer's memory, for a Read or a Write.
}

// Post begins an operation. If taken is false without an error, the provider has no room until the next Poll.
func (e *Endpoint) Post(id int, r *Request) (taken bool, err error) {
	e.local.address, e.local.size, e.descriptor = r.Local, uintptr(r.Size), r.Descriptor
	pieces, descriptors, context := ffi.Address(&e.local), ffi.Address(&e.descriptor), ffi.Address(&e.contexts[id])
	e.args = ffi.Args{e.endpoint, ffi.Address(&e.tagged), completion}
	switch r.Opcode {
	case Send, Recv:
		e.tagged = taggedMessage{
			pieces: pieces, descriptors: descriptors, count: 1, peer: r.Peer, tag: r.Tag & TagMask, context: context,
		}
		if r.Opcode == Recv {
			e.tagged.peer = anyPeer
		}
		if r.AnyTag {
			e.tagged.ignore = TagMask
		}
	default:
		e.remote = rmaPiece{address: r.Remote, size: uintptr(r.Size), key: r.Key}
		e.rma = rmaMessage{
			pieces: pieces, descriptors: descriptors, count: 1, peer: r.Peer,
			remote: ffi.Address(&e.remote), remoteCount: 1, context: context,
		}
		e.args[1] = ffi.Address(&e.rma)
		if r.Opcode == Write {
			e.args[2] |= deliveryComplete
		}
	}
	result := e.posts[r.Opcode].Fast(&e.args)
	if int(result) == -errAgain {
		return false, nil
	}
	return result == 0, failure(postMethods[r.Opcode].name, result)
}

// Cancel has a Recv that no message has matched complete with an error. It may do nothing.
func (e *Endpoint) Cancel(id int) {
	_ = fiCancel.call(e.endpoint, ffi.Address(&e.contexts[id])) // The completion tells the outcome.
}

// Completion is the outcome of an operation, or with the ID -1, an error that belongs to none.
type Completion struct {
	ID   int
	Size int    // This is set for a Recv.
	Tag  uint64 // So is this.
	Err  error
}

// Poll drives the provider, and appends some completions. more says that there may be others. An error is final.
func (e *Endpoint) Poll(into []Completion) (_ []Completion, more bool, err error) {
	e.args = ffi.Args{e.cq, ffi.Address(&e.entries[0]), pollBatch}
	switch n := int(e.read.Fast(&e.args)); {
	case n >= 0 || n == -errAgain:
		for i := range n {
			c := &e.entries[i]
			into = append(into, Completion{ID: e.idOf(c.context), Size: c.size, Tag: c.tag & TagMask})
		}
		return into, n == pollBatch, nil
	case n != -errAvailable:
		return into, false, failure(fiCQRead.name, uintptr(n))
	}
	failed := new(cqErrEntry)
	if err := fiCQReadErr.call(e.cq, uintptr(unsafe.Pointer(failed)), 0); err != nil {
		return into, false, err
	}
	detail := ffi.String(fiCQStrError.of(e.cq).Call(e.cq, uintptr(failed.provider), failed.data, 0, 0))
	why := fmt.Errorf("a transfer failed: %w (the provider says: %s)", codeError(failed.code), detail)
	return append(into, Completion{ID: e.idOf(failed.context), Err: why}), true, nil
}

func (e *Endpoint) idOf(context uintptr) int {
	id := (context - ffi.Address(&e.contexts[0])) / uintptr(ffi.Size[opContext]())
	if id >= uintptr(len(e.contexts)) {
		return -1
	}
	return int(id)
}

// maxEvents is the size of an event queue, and so the most that one call of ReadEvents takes.
const maxEvents = 256

// ReadEvents empties the event queue, and returns the last error there. Such errors belong to no operation.
func (e *Endpoint) ReadEvents() (last error) {
	for i := 0; e.eq != 0 && i < maxEvents; i++ {
		e.args = ffi.Args{e.eq, ffi.Address(&e.event[0]), ffi.Address(&e.event[1]), uintptr(8 * (len(e.event) - 1))}
		n := int(fiEQRead.of(e.eq).Fast(&e.args))
		if n > 0 {
			continue
		}
		if n != -errAvailable {
			break
		}
		failed := new(eqErrEntry)
		if fiEQReadErr.call(e.eq, uintptr(unsafe.Pointer(failed)), 0) != nil {
			break
		}
		detail := ffi.String(fiEQStrError.of(e.eq).Call(e.eq, uintptr(failed.provider), failed.data, 0, 0))
		last = fmt.Errorf("%w (%s)", codeError(failed.code), detail)
	}
	return last
}

// Close drops the operations that are under way. When it returns, the provider no longer uses their buffers.
func (e *Endpoint) Close() {
	closeAll(e.endpoint, e.eq, e.cq, e.av)
	headroom.Unmap(e.mapping)
}
