package mapped

import "github.com/weftcomm/weft/internal/sys"

// HandOver closes the File, which a peer has been given. Free then leaves the contents as they are, so the peer
// can read them for as long as it keeps its mapping.
func (m *Memory) HandOver() {
	sys.Close(m.File)
	m.File = -1
}
