package loops

import (
	"context"
	"encoding/binary"
	"fmt"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// cpuHandlerID is the handler that tells the client the server's CPU time.
const cpuHandlerID = 1

// cpuMeter measures the CPU time of both processes in a test of many clients. In other tests it measures nothing.
type cpuMeter struct {
	worker         *worker
	client, server time.Duration // The processes had used this much at the start.
}

func startCPUMeter(ctx context.Context, w *worker) (m cpuMeter, err error) {
	m.worker = w
	if w.Spec.Clients {
		m.client, m.server, err = m.read(ctx)
	}
	return m, err
}

func (m cpuMeter) read(ctx context.Context) (client, server time.Duration, err error) {
	var reply [8]byte
	_, err = m.worker.ep.Call(ctx, cpuHandlerID, nil, weft.Buffer{}, weft.Bytes(reply[:]))
	if err != nil {
		return 0, 0, fmt.Errorf("asking for the server's CPU time: %w", err)
	}
	return results.ProcessCPUTime(), time.Duration(binary.LittleEndian.Uint64(reply[:])), nil
}

// perRequest returns the CPU time since the start for each of that many requests.
func (m cpuMeter) perRequest(ctx context.Context, requests int64) (cpu *results.CPUTime, err error) {
	if !m.worker.Spec.Clients || requests == 0 {
		return cpu, nil
	}
	client, server, err := m.read(ctx)
	if err != nil {
		return nil, err
	}
	micros := func(used time.Duration) float64 { return float64(used) / 1e3 / float64(requests) }
	cpu = &results.CPUTime{Client: micros(client - m.client)}
	if !m.worker.Loopback {
		cpu.Server = new(micros(server - m.server))
	}
	return cpu, nil
}

func replyWithCPUTime(ctx context.Context, m weft.Message) {
	// If the reply fails, so does the client's call.
	_ = m.Reply(ctx, weft.Bytes(binary.LittleEndian.AppendUint64(nil, uint64(results.ProcessCPUTime()))))
}
