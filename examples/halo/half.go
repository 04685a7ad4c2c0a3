package main

import (
	"bytes"
	"context"
	_ "embed"
	"encoding/binary"
	"errors"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster"
	"github.com/weftcomm/weft/cuda"
)

//go:embed relax.ptx
var ptx string

const (
	tagRow weft.Tag = iota
	tagBarrier

	threads = 256
)

// half is one process's half of the grid. Its rows lie between two extra rows: the grid's fixed edge, and a
// ghost row, which is a copy of the peer's nearest row.
type half struct {
	upper  bool
	peer   *weft.Endpoint
	stream *cuda.Stream
	relax  *cuda.Kernel
	grids  [2]*cuda.Memory
}

// openGPU gives the ranks of a host its GPUs in turn.
func openGPU(job *cluster.Job) (*cuda.Device, error) {
	gpus, err := cuda.Count()
	if err != nil {
		return nil, err
	}
	return cuda.Open(job.LocalRank() % gpus)
}

func newHalf(ctx context.Context, job *cluster.Job) (*half, error) {
	gpu, err := openGPU(job)
	if err != nil {
		return nil, err
	}
	h := &half{upper: job.Rank() == 0}
	h.peer, err = job.Endpoint(ctx, 1-job.Rank())
	if err != nil {
		return nil, err
	}
	var errs [4]error
	h.relax, errs[0] = gpu.LoadKernel(ctx, ptx, "relax")
	h.stream, errs[1] = gpu.NewStream()
	for i := range h.grids {
		h.grids[i], errs[2+i] = gpu.Alloc(cuda.OnDevice, 4*(*rows+2)**width)
	}
	return h, errors.Join(errs[:]...)
}

// enqueue exchanges the border rows in stream order. It returns at once, yet the next kernel sees the peer's
// row.
func (h *half) enqueue(ctx context.Context, out, in weft.Buffer) error {
	send := cuda.Send(h.peer, tagRow, out)
	recv := cuda.Recv(h.peer, weft.Match{Tag: tagRow}, in, nil)
	return h.stream.Enqueue(ctx, send, recv)
}

// syncThenSend exchanges the border rows from the host, after it has waited for the GPU.
func (h *half) syncThenSend(ctx context.Context, out, in weft.Buffer) error {
	if err := h.stream.Sync(ctx); err != nil {
		return err
	}
	var send weft.Request
	if err := h.peer.StartSend(&send, tagRow, out); err != nil {
		return err
	}
	_, err := h.peer.Recv(ctx, tagRow, in)
	return errors.Join(err, weft.WaitAll(ctx, &send))
}

// exchangeFunc sends the border row out, and receives the peer's into the ghost row in.
type exchangeFunc func(ctx context.Context, out, in weft.Buffer) error

// solve runs all the steps, and checks the result. It returns how long its calls took, and the whole run.
func (h *half) solve(ctx context.Context, exchange exchangeFunc, want []byte) (calls, total time.Duration, err error) {
	start := weft.Bytes(h.cut(initial()))
	err = errors.Join(cuda.Copy(h.grids[0].Buffer(), start), cuda.Copy(h.grids[1].Buffer(), start), h.barrier(ctx))
	if err != nil {
		return 0, 0, err
	}
	border, ghost := 1, 0
	if h.upper {
		border, ghost = *rows, *rows+1
	}
	last, next, began := h.grids[0], h.grids[1], time.Now()
	row := func(i int) weft.Buffer { return next.Slice(4*i**width, 4*(i+1)**width) }
	for range *steps {
		blocks := (*rows**width + threads - 1) / threads
		dst, src := uint64(next.Pointer()), uint64(last.Pointer())
		err := h.stream.Launch(ctx, h.relax, blocks, threads, dst, src, uint64(*rows), uint64(*width))
		if err == nil {
			err = exchange(ctx, row(border), row(ghost))
		}
		if err != nil {
			return 0, 0, err
		}
		last, next = next, last
	}
	calls = time.Since(began)
	if err := h.stream.Sync(ctx); err != nil {
		return 0, 0, err
	}
	total = time.Since(began)
	got := make([]byte, last.Len())
	err = cuda.Copy(weft.Bytes(got), last.Buffer())
	if err == nil && !bytes.Equal(got, want) {
		err = errors.New("the result is not the CPU's")
	}
	return calls, total, err
}

// barrier returns when the peer has called it too.
func (h *half) barrier(ctx context.Context) error {
	if h.upper {
		return h.peer.SendSync(ctx, tagBarrier, weft.Buffer{})
	}
	_, err := h.peer.Recv(ctx, tagBarrier, weft.Buffer{})
	return err
}

// initial returns the whole grid, with its two edges.
func initial() []float32 {
	grid := make([]float32, (2**rows+2)**width)
	for i := range grid {
		grid[i] = float32(i * 7919 % 1000)
	}
	return grid
}

// cut returns this half of the whole grid.
func (h *half) cut(grid []float32) []byte {
	if !h.upper {
		grid = grid[*rows**width:]
	}
	p, _ := binary.Append(nil, binary.NativeEndian, grid[:(*rows+2)**width]) // A fixed-size type cannot fail.
	return p
}

// onCPU computes the expected result. It adds in the kernel's order, so the two are equal to the bit.
func (h *half) onCPU() []byte {
	last, next, w := initial(), initial(), *width
	for range *steps {
		for y := w; y < len(last)-w; y += w {
			for x := range w {
				across := last[y+max(x-1, 0)] + last[y+min(x+1, w-1)]
				next[y+x] = 0.25 * (across + (last[y+x-w] + last[y+x+w]))
			}
		}
		last, next = next, last
	}
	return h.cut(last)
}
