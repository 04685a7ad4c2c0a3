package mesh

import (
	"flag"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
)

var noisyRuns = flag.Int("runs", 100, "how many seeds each noisy cluster has")

// noisyCluster models a healthy cluster's noise, and the parts that its links share. docs/tools/mesh.md describes it.
type noisyCluster struct {
	*model
	random         *rand.Rand
	oversubscribed bool
	slowHost       int // This host has half of its speed, if there is such a host.

	hostSpeed []float64
	pairSpeed map[edge]float64
	switches  map[edge]float64
	busyUntil []int // Another program takes half of each host until this step.
	step      int
}

func newNoisyCluster(seed uint64, hosts, perHost int) *noisyCluster {
	c := &noisyCluster{
		model: &model{size: hosts * perHost, perHost: perHost}, random: rand.New(rand.NewPCG(seed, 1)), slowHost: -1,
		pairSpeed: map[edge]float64{}, switches: map[edge]float64{}, busyUntil: make([]int, hosts),
	}
	c.harm = c.disturb
	for a := range hosts {
		c.hostSpeed = append(c.hostSpeed, 1-0.15*c.random.Float64())
		for b := range hosts {
			c.pairSpeed[edge{a, b}] = 1 - 0.05*c.random.Float64()
			c.switches[edge{a, b}] = float64(1 + 2*c.random.IntN(3))
		}
	}
	return c
}

// advance begins a step. A host gets busy in one step of a hundred, and stays so for three on average.
func (c *noisyCluster) advance() {
	c.step++
	for host := range c.busyUntil {
		if c.random.IntN(100) == 0 {
			c.busyUntil[host] = c.step + 1 + int(2.5*c.random.ExpFloat64())
		}
	}
}

func (c *noisyCluster) disturb(e edge, _ bool, o *outcome) {
	if e == c.busy[0] {
		c.advance()
	}
	hosts := edge{e.from / c.perHost, e.to / c.perHost}
	speed := min(c.hostSpeed[hosts.from], c.hostSpeed[hosts.to]) * c.pairSpeed[hosts]
	if hosts.from != hosts.to {
		if hosts.from == c.slowHost || hosts.to == c.slowHost {
			speed /= 2
		}
		speed = min(speed/c.crowd(e), c.fabricLimit())
		*o.latency.P50 = 1 + 0.3*c.switches[edge{min(hosts.from, hosts.to), max(hosts.from, hosts.to)}]
	}
	slowdown := 1 + 0.05*math.Abs(c.random.NormFloat64())
	if c.random.IntN(20) == 0 {
		slowdown *= 1 + 3*c.random.Float64()
	}
	if c.step < max(c.busyUntil[hosts.from], c.busyUntil[hosts.to]) {
		slowdown *= 2
	}
	*o.bandwidth *= speed / slowdown
	*o.latency.P50 *= slowdown
}

// crowd counts the streams between hosts that leave the pair's sender's host at once, or reach its receiver's.
func (c *noisyCluster) crowd(e edge) float64 {
	leaving, arriving := 0, 0
	reversed := !slices.Contains(c.busy, e)
	for _, other := range c.busy {
		if reversed {
			other = other.reverse()
		}
		if from, to := other.from/c.perHost, other.to/c.perHost; from != to {
			if from == e.from/c.perHost {
				leaving++
			}
			if to == e.to/c.perHost {
				arriving++
			}
		}
	}
	return float64(max(leaving, arriving))
}

// fabricLimit is a stream's part of a fabric that carries half of what a full round asks.
func (c *noisyCluster) fabricLimit() float64 {
	if !c.oversubscribed {
		return 1
	}
	return float64(len(c.hostSpeed)) / 4 / float64(len(c.busy))
}

func TestFalseAlarmsAreRareAndHalfSpeedIsFound(t *testing.T) {
	for _, shape := range []struct {
		hosts, perHost int
		oversubscribed bool
	}{{4, 1, false}, {16, 1, false}, {16, 1, true}, {4, 4, false}} {
		alarms, missed := 0, 0
		for seed := range uint64(*noisyRuns) {
			for _, slowHost := range []int{-1, int(seed) % shape.hosts} {
				c := newNoisyCluster(seed, shape.hosts, shape.perHost)
				c.oversubscribed, c.slowHost = shape.oversubscribed, slowHost
				r := c.run(t, Thresholds{})
				namesIt := func(f Finding) bool { return slices.Equal(f.Hosts, []string{c.Host(slowHost * c.perHost)}) }
				if slowHost < 0 && !r.Healthy {
					alarms++
				} else if slowHost >= 0 && !slices.ContainsFunc(r.Findings, namesIt) {
					missed++
				}
			}
		}
		t.Logf("%+v: of %d runs each, %d healthy ones had a finding, and %d did not name a host at half speed",
			shape, *noisyRuns, alarms, missed)
		if alarms > *noisyRuns/200 || missed > *noisyRuns/20 {
			t.Fail()
		}
	}
}
