package libcuda

const peerAccessAlreadyEnabled = 704 // CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED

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
