package libfabric

import (
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"github.com/weftcomm/weft/internal/sys/ffi"
)

// Endpoint is an FI_EP_RDM endpoint with a domain and a completion queue of its own. It is not safe for
// concurrent use. The buffers, contexts and completions that it is given must lie outside Go's memory.
type Endpoint struct {
	fabric, domain, av, cq, endpoint uintptr
	regions                          []uintptr
	mrMode                           int32
	peer                             uintptr

	send, receive, read ffi.Func
	args                ffi.Args
}

// Open makes the endpoint of an offer, with room for that many completions.
func (o Offer) Open(completions int) (_ *Endpoint, err error) {
	domain := ffi.At[domainAttr](o.info.domainAttr)
	e := &Endpoint{mrMode: domain.mrMode}
	defer func() {
		if err != nil {
			e.Close()
		}
	}()
	result := library.Find("fi_fabric").Call(o.info.fabricAttr, uintptr(unsafe.Pointer(&e.fabric)), 0)
	if err := failure("fi_fabric", result); err != nil {
		return nil, err
	}
	if err := fiDomain.call(e.fabric, ffi.Address(o.info), uintptr(unsafe.Pointer(&e.domain)), 0); err != nil {
		return nil, err
	}
	av := &avAttr{kind: domain.avType, count: 1}
	if err := fiAVOpen.call(e.domain, uintptr(unsafe.Pointer(av)), uintptr(unsafe.Pointer(&e.av)), 0); err != nil {
		return nil, err
	}
	cq := &cqAttr{size: uintptr(completions), format: formatMessage}
	if err := fiCQOpen.call(e.domain, uintptr(unsafe.Pointer(cq)), uintptr(unsafe.Pointer(&e.cq)), 0); err != nil {
		return nil, err
	}
	if err := fiEndpoint.call(e.domain, ffi.Address(o.info), uintptr(unsafe.Pointer(&e.endpoint)), 0); err != nil {
		return nil, err
	}
	if err := errors.Join(fiBind.call(e.endpoint, e.av, 0), fiBind.call(e.endpoint, e.cq, send|receive)); err != nil {
		return nil, err
	}
	if err := fiControl.call(e.endpoint, enable, 0); err != nil {
		return nil, err
	}
	e.send, e.receive, e.read = fiSend.of(e.endpoint), fiRecv.of(e.endpoint), fiCQRead.of(e.cq)
	return e, nil
}

// Descriptor is the result of fi_mr_desc, which is passed with each buffer in a registered mapping.
type Descriptor uintptr

// Register registers a mapping for sends and receives until Close, if the provider needs that.
func (e *Endpoint) Register(mapping []byte) (Descriptor, error) {
	if e.mrMode&mrLocal == 0 {
		return 0, nil //nolint:nilnil // Such a provider accepts any descriptor.
	}
	var region uintptr
	key := uintptr(len(e.regions)) // This is the requested key, for a provider that does not pick one.
	err := fiMRReg.call(e.domain, ffi.Address(&mapping[0]), uintptr(len(mapping)), send|receive,
		0, key, 0, uintptr(unsafe.Pointer(&region)), 0)
	if err != nil {
		return 0, err
	}
	e.regions = append(e.regions, region)
	if e.mrMode&mrEndpoint != 0 {
		if err := errors.Join(fiBind.call(region, e.endpoint, 0), fiControl.call(region, enable, 0)); err != nil {
			return 0, err
		}
	}
	return *ffi.At[Descriptor](region + descriptorOffset), nil
}

// maxName is the longest address of any provider's.
const maxName = 512

// Name returns the endpoint's address.
func (e *Endpoint) Name() ([]byte, error) {
	name, size := make([]byte, maxName), maxName
	err := fiGetName.call(e.endpoint, uintptr(unsafe.Pointer(&name[0])), uintptr(unsafe.Pointer(&size)))
	return name[:min(size, maxName)], err
}

// Connect sets the peer's address, which comes from the peer's Name.
func (e *Endpoint) Connect(name []byte) error {
	padded := make([]byte, maxName+1) // The provider reads as many bytes as its own addresses have.
	copy(padded[:maxName], name)
	insert := fiAVInsert.of(e.av)
	inserted := insert.Call(e.av, uintptr(unsafe.Pointer(&padded[0])), 1, uintptr(unsafe.Pointer(&e.peer)), 0, 0)
	if err := failure(fiAVInsert.name, inserted); err != nil || int32(inserted) == 1 {
		return err
	}
	return errors.New("fi_av_insert: the peer's address is not one of this provider's")
}

// Send posts a send of p. If taken is false without an error, the provider has no room until the next Read.
func (e *Endpoint) Send(p []byte, d Descriptor, c *Context) (taken bool, err error) {
	return e.post(e.send, fiSend.name, p, d, e.peer, c)
}

// Receive posts a receive into p, with the same results as Send.
func (e *Endpoint) Receive(p []byte, d Descriptor, c *Context) (taken bool, err error) {
	return e.post(e.receive, fiRecv.name, p, d, ^uintptr(0), c)
}

func (e *Endpoint) post(f ffi.Func, name string, p []byte, d Descriptor, peer uintptr, c *Context) (bool, error) {
	e.args = ffi.Args{e.endpoint, ffi.Address(&p[0]), uintptr(len(p)), uintptr(d), peer, ffi.Address(c)}
	result := f.Fast(&e.args)
	if int(result) == -errAgain {
		return false, nil
	}
	return result == 0, failure(name, result)
}

// Read drives the provider, and returns what has completed.
func (e *Endpoint) Read(into []Completion) ([]Completion, error) {
	e.args = ffi.Args{e.cq, ffi.Address(&into[0]), uintptr(len(into))}
	switch n := int(e.read.Fast(&e.args)); {
	case n >= 0 || n == -errAgain:
		return into[:max(n, 0)], nil
	case n != -errAvailable:
		return nil, failure(fiCQRead.name, uintptr(n))
	}
	failed := new(cqErrEntry)
	if err := fiCQReadErr.call(e.cq, uintptr(unsafe.Pointer(failed)), 0); err != nil {
		return nil, err
	}
	detail := ffi.String(fiCQStrError.of(e.cq).Call(e.cq, uintptr(failed.provider), failed.data, 0, 0))
	return nil, fmt.Errorf("a transfer failed: %w (the provider says: %s)", codeError(failed.code), detail)
}

// Close frees each object before those that it refers to.
func (e *Endpoint) Close() {
	for _, object := range slices.Concat([]uintptr{e.endpoint}, e.regions, []uintptr{e.cq, e.av, e.domain, e.fabric}) {
		if object != 0 {
			_ = fiClose.call(object) // Nothing more can be done after a failure.
		}
	}
}
