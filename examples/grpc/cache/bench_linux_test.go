package main

import (
	"testing"

	"github.com/weftcomm/weft/internal/testing/cachetest"
)

// BenchmarkCache is for bench/cache.sh.
func BenchmarkCache(b *testing.B) { cachetest.Benchmark(b, cache) }
