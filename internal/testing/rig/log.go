package rig

import (
	"log/slog"
	"slices"
	"strings"
	"sync"
)

// Log keeps what a node logs at any level, as lines of slog's text form.
type Log struct {
	mu    sync.Mutex
	lines []string
}

// Logger returns a logger that writes to l.
func (l *Log) Logger() *slog.Logger {
	return slog.New(slog.NewTextHandler(l, &slog.HandlerOptions{Level: slog.LevelDebug}))
}

// Write takes one line.
func (l *Log) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines = append(l.lines, string(line))
	return len(line), nil
}

// Lines returns the lines that have all of words.
func (l *Log) Lines(words ...string) []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(l.lines), func(line string) bool {
		return slices.ContainsFunc(words, func(w string) bool { return !strings.Contains(line, w) })
	})
}

// Logged requires that exactly count lines have all of words. Closing the node first has it log all that it will.
func (r *Rig) Logged(l *Log, count int, words ...string) {
	r.Helper()
	if got := len(l.Lines(words...)); got != count {
		r.Fatalf("%d lines have %q, want %d:\n%s", got, words, count, strings.Join(l.Lines(), ""))
	}
}
