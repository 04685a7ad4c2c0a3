package libcuda

const (
	invalidDevice            = 101 // CUDA_ERROR_INVALID_DEVICE
	peerAccessUnsupported    = 217 // CUDA_ERROR_PEER_ACCESS_UNSUPPORTED
	peerAccessAlreadyEnabled = 704 // CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
	tooManyPeers             = 711 // CUDA_ERROR_TOO_MANY_PEERS
)

// LacksPeerAccess reports whether an error of EnablePeerAccess says that the hardware cannot do it.
func LacksPeerAccess(err error) bool {
	return HasCode(err, peerAccessUnsupported) || HasCode(err, invalidDevice) || HasCode(err, tooManyPeers)
}

// EnablePeerAccess lets the current context reach what Alloc has returned, or will return, in another. It
// reports whether that is new.
func EnablePeerAccess(peer Context) (changed bool, err error) {
	err = cuCtxEnablePeerAccess.call(uintptr(peer), 0)
	if HasCode(err, peerAccessAlreadyEnabled) {
		return false, nil
	}
	return err == nil, err
}

// DisablePeerAccess undoes EnablePeerAccess.
func DisablePeerAccess(peer Context) error { return cuCtxDisablePeerAccess.call(uintptr(peer)) }
