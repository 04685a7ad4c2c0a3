package cuda

import (
	"fmt"
	"strings"

	"github.com/weftcomm/weft/internal/diag/waits"
)

// namedOps is how many of a step's operations its description has.
const namedOps = 4

// waitSource makes a Stream a waits.Source without adding an exported method to Stream.
type waitSource Stream

// Waiting describes the step under way. Once its operations have begun, their node's snapshot lists them too.
func (w *waitSource) Waiting() (waits.Wait, bool) {
	s := (*Stream)(w)
	what := fmt.Sprintf("GPU stream %#x", uintptr(s.gpu.Handle))
	if s.gpu.Parked() {
		what = "parked " + what
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.steps) == 0 {
		return waits.Wait{}, false
	}
	st := s.steps[0]
	var why string
	switch {
	case st.work != nil:
		why = "a call of Do or Launch has not returned"
	case st.ops == nil:
		why = "its work on the GPU has not finished"
	case st.reached.Load():
		why = "its later work is held behind its " + describe(st.ops)
	default:
		why = "its earlier work on the GPU has not finished, which holds back its " + describe(st.ops)
	}
	if n := len(s.steps) - 1; n > 0 {
		why += fmt.Sprintf("; calls behind that: %d", n)
	}
	return waits.Wait{Since: st.since, What: what, Why: why}, true
}

// describe names the first few of ops. It reads only fields that the worker does not write.
func describe(ops []Op) string {
	var names []string
	for i := range min(len(ops), namedOps) {
		names = append(names, fmt.Sprintf(ops[i].format, ops[i].number))
	}
	if len(ops) > namedOps {
		names = append(names, fmt.Sprintf("%d more", len(ops)-namedOps))
	}
	return strings.Join(names, " and ")
}
