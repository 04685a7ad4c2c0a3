// Package inspect serves a node's snapshot over HTTP, to be mounted beside net/http/pprof:
//
//	http.Handle("/debug/weft", inspect.Handler(node))
//
// It is a package of its own so that package weft does not link net/http. As with pprof,
// keep it off ports that strangers reach: it shows addresses, tags and the words that
// WaitUntil waits on.
package inspect

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/weftcomm/weft"
)

// timeLimit is how long a request waits for a node whose lock is stuck.
const timeLimit = 5 * time.Second

// Handler answers GET with Node.Snapshot: as plain text, or as JSON for "?format=json" or a
// request that accepts application/json. If there is no snapshot in 5 s, it answers 503 with the reason.
func Handler(node *weft.Node) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		format := r.URL.Query().Get("format")
		switch {
		case r.Method != http.MethodGet && r.Method != http.MethodHead:
			w.Header().Set("Allow", "GET, HEAD")
			http.Error(w, "only GET and HEAD are allowed", http.StatusMethodNotAllowed)
			return
		case format != "" && format != "text" && format != "json":
			http.Error(w, "format must be text or json", http.StatusBadRequest)
			return
		}
		ctx, cancel := context.WithTimeout(r.Context(), timeLimit)
		defer cancel()
		s, err := node.Snapshot(ctx)
		if err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		w.Header().Set("Cache-Control", "no-store")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		// A failure to write means that the client has gone.
		if format == "json" || format == "" && strings.Contains(r.Header.Get("Accept"), "application/json") {
			w.Header().Set("Content-Type", "application/json")
			_ = json.NewEncoder(w).Encode(s)
		} else {
			w.Header().Set("Content-Type", "text/plain; charset=utf-8")
			_, _ = io.WriteString(w, s.String())
		}
	})
}
