package testnet

import (
	"math"
	"slices"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
)

// Service is a server with its clients.
type Service struct {
	// Requests has a function for each client, which makes one request and waits for its reply.
	Requests []func() error

	// CPUTime returns the CPU time that both processes have used. It may be nil.
	CPUTime func() time.Duration
}

// measurement is the outcome of one period of load.
type measurement struct {
	rate, p99, cpu float64 // These are requests a second, microseconds, and microseconds for each request.
	fairness       float64 // This is the fewest requests of any client over the most.
}

// period is how long each side of a comparison runs at a time.
const period = 400 * time.Millisecond

// Compare runs Weft's service and a socket's in alternation, and reports the medians of the rounds' figures and
// ratios. A ratio is Weft's figure over the socket's. The clients make pace requests a second in all, or as many
// as they can if that is 0.
func Compare(b *testing.B, ours, socket Service, pace int) {
	b.Helper()
	figures := map[string][]float64{}
	ours.warmUp(b)
	socket.measure(b, 0)
	for b.Loop() {
		x, y := ours.measure(b, pace), socket.measure(b, pace)
		for unit, figure := range map[string]float64{
			"requests/s": x.rate, "socket-requests/s": y.rate, "rate-ratio": x.rate / y.rate,
			"p99-µs": x.p99, "p99-ratio": x.p99 / y.p99, "cpu-ratio": x.cpu / y.cpu, "fairness": x.fairness,
		} {
			if !math.IsNaN(figure) {
				figures[unit] = append(figures[unit], figure)
			}
		}
	}
	for unit, values := range figures {
		slices.Sort(values)
		b.ReportMetric(values[len(values)/2], unit)
	}
	b.ReportMetric(slices.Min(figures["rate-ratio"]), "lowest")
	b.ReportMetric(slices.Max(figures["rate-ratio"]), "highest")
	b.ReportMetric(0, "ns/op")
}

// warmUp has the clients touch the memory that their connections will use: a ring of shared memory has 512 slots.
func (s Service) warmUp(b *testing.B) {
	b.Helper()
	const requestsEach, mostPeriods = 512, 8
	for i, made := 0, 0.0; i < mostPeriods && made < float64(requestsEach*len(s.Requests)); i++ {
		made += s.measure(b, 0).rate * period.Seconds()
	}
}

// timedEvery is how many requests of an unpaced client share one timing, since the clock is not free.
const timedEvery = 8

func (s Service) measure(b *testing.B, pace int) (m measurement) {
	b.Helper()
	cpuTime := s.CPUTime
	if cpuTime == nil {
		cpuTime = func() time.Duration { return 0 }
	}
	clients := len(s.Requests)
	counts, times := make([]int, clients), make([][]time.Duration, clients)
	began, cpuBefore := time.Now(), cpuTime()
	var tasks errgroup.Group
	for i, request := range s.Requests {
		tasks.Go(func() (err error) {
			made := 0
			for now := time.Duration(0); now < period && err == nil; made++ {
				if pace == 0 && made%timedEvery != 0 {
					err = request()
					continue
				}
				if pace > 0 {
					time.Sleep(time.Duration(made*clients+i)*time.Second/time.Duration(pace) - now)
				}
				sent := time.Since(began)
				err = request()
				now = time.Since(began)
				times[i] = append(times[i], now-sent)
			}
			counts[i] = made
			return err
		})
	}
	if err := tasks.Wait(); err != nil {
		b.Fatal(err)
	}
	took, used, total := time.Since(began), cpuTime()-cpuBefore, 0
	for _, count := range counts {
		total += count
	}
	sorted := slices.Sorted(slices.Values(slices.Concat(times...)))
	return measurement{
		rate: float64(total) / took.Seconds(), p99: float64(sorted[len(sorted)*99/100]) / 1e3,
		cpu: float64(used) / 1e3 / float64(total), fairness: float64(slices.Min(counts)) / float64(slices.Max(counts)),
	}
}

// Rivals pairs each of Weft's networks with the socket that it is held against.
func Rivals() [][2]string { return [][2]string{{"weft-shm", "unix"}, {"weft-tcp", "tcp"}} }
