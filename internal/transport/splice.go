package transport

import (
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/wire"
)

// Splicer is a Link that can take a payload from a pipe, which saves a copy of a file's bytes.
type Splicer interface {
	// Splices reports whether PostPipe may be called. The answer never changes.
	Splices() bool

	// PassesPages reports whether the link moves references to a pipe's pages, and not copies of them. Such a link
	// also fills the pipe of a PipeSink.
	PassesPages() bool

	// PostPipe is Post for a Data frame whose payload is the next n bytes of the pipe. They have left the pipe
	// on return, unless the result is NoRoom or InPlace.
	PostPipe(h wire.Header, pipe *sys.Pipe, n int) PostResult
}

// PipeSink is a Sink that may want the bytes of a Data frame in a pipe.
type PipeSink interface {
	// PipeRoom is Room for a link that can splice. It returns an empty pipe and how many bytes to add at most,
	// after which the link calls Filled. If it returns nil, the link uses Room.
	PipeRoom(id, offset uint64, most int) (*sys.Pipe, int)
}
