//go:build !race

package mem

// Watch is Load for a word that a peer's put may be overwriting together with other bytes.
func Watch(word []byte) uint64 { return Load(word) }
