package auth

import (
	"fmt"
	"sync"
)

// maxNotes is how many callers a server names, so that unwanted callers cannot fill its disk.
const maxNotes = 1000

// Audience returns a sentence for a benchmark server to print, which says who may connect.
func Audience() string {
	if InEnv() {
		return "Only a client with the same credentials may connect."
	}
	return "Anyone who can reach that port may connect; WEFT_SECRET keeps strangers out."
}

// Notes reports the callers that a benchmark server turns away. It is safe for concurrent use.
type Notes struct {
	Print func(line string)

	mu    sync.Mutex
	count int
}

// TurnedAway prints one line. The error's text must be safe to print.
func (n *Notes) TurnedAway(caller any, why error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.count++
	if n.count <= maxNotes {
		n.Print(fmt.Sprintf("Turned away %v: %v", caller, why))
	}
	if n.count == maxNotes {
		n.Print("Further callers that are turned away will not be named.")
	}
}
