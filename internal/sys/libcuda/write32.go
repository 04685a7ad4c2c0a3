package libcuda

var cuStreamWriteValue32 = function{name: "cuStreamWriteValue32_v2"}

// Write32 is Write for a word of 4 bytes.
func (s Stream) Write32(word uintptr, value uint32) error {
	return cuStreamWriteValue32.call(uintptr(s), word, uintptr(value), 0)
}
