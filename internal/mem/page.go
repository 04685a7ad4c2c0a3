package mem

import "sync/atomic"

// Page is host memory that a process shares with one peer, to tell of the state of
// direct transfers where no frame can. The peer can write anything to it.
type Page struct {
	Bytes []byte
	File  int
	Free  func() // The last Close calls it.

	others atomic.Int32 // This counts its users but the first.
}

// Share adds a user, who calls Close.
func (p *Page) Share() { p.others.Add(1) }

// Close ends one use of the page.
func (p *Page) Close() {
	if p.others.Add(-1) < 0 {
		p.Free()
	}
}

// Receipt is a word of a Page that holds Serial until the peer has closed its
// mapping of one allocation.
type Receipt struct {
	Page   *Page
	Word   *atomic.Uint64
	Serial uint64
}

// Signed reports whether the peer has closed the mapping.
func (r Receipt) Signed() bool { return r.Word.Load() != r.Serial }
