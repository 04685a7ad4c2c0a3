package mem

import "sync/atomic"

// Page is host memory that a process shares with one peer. It holds the Guards and Receipts of direct GPU
// transfers, which must work even when no frame can be sent. The peer can write anything to it.
type Page struct {
	Bytes []byte
	File  int
	Free  func() // The last Close calls it.

	others atomic.Int32 // This counts the page's users other than the first.
}

// Share adds a user, who must call Close.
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

// Unmapped reports whether the peer has closed the mapping.
func (r Receipt) Unmapped() bool { return r.Word.Load() != r.Serial }
