package mem

import (
	"bytes"
	"testing"

	"pgregory.net/rapid"
)

func counting(n int) []byte {
	p := make([]byte, n)
	for i := range p {
		p[i] = byte(i%251 + 1)
	}
	return p
}

func TestCopiesWriteTheirBytesAndNoOthers(t *testing.T) {
	words := func(dst, src []byte) { CopyWords(&dst[0], &src[0], len(src)) }
	source := counting(chainBelow + 500)
	for name, c := range map[string]struct {
		copy     func(dst, src []byte)
		from, to int
	}{
		"Copy":        {Copy, vectorFrom - 2, vectorFrom + 260},
		"a long Copy": {Copy, chainBelow - 2, chainBelow + 130},
		"CopyWords":   {words, 8, 16},
	} {
		for n := c.from; n <= c.to; n++ {
			for offset := range LineSize + 1 {
				got, want := make([]byte, n+200), make([]byte, n+200)
				src := source[offset*3%7:][:n]
				c.copy(got[offset:], src)
				copy(want[offset:], src)
				if !bytes.Equal(got, want) {
					t.Fatalf("%s of %d bytes to offset %d", name, n, offset)
				}
			}
		}
	}
	if IsWords(7) || !IsWords(8) || !IsWords(16) || IsWords(17) {
		t.Fatal("IsWords admits a size that CopyWords would overrun")
	}
}

func TestListIsItsPiecesEndToEnd(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var pieces [][]byte
		for _, n := range rapid.SliceOf(rapid.IntRange(0, 9)).Draw(t, "sizes") {
			pieces = append(pieces, make([]byte, n))
		}
		b, model := List(pieces), bytes.Join(pieces, nil)
		var c Cursor
		for range 20 {
			offset, n := rapid.IntRange(0, b.Len()).Draw(t, "offset"), rapid.IntRange(0, 30).Draw(t, "n")
			got := make([]byte, n)
			if read := b.Read(&c, offset, got); !bytes.Equal(got[:read], model[offset:min(offset+n, len(model))]) {
				t.Fatalf("read %v at %d of %v", got[:read], offset, model)
			}
			b.Write(&c, offset, counting(n))
			copy(model[offset:], counting(n))
			if !bytes.Equal(bytes.Join(pieces, nil), model) {
				t.Fatalf("the pieces are %v, want %v", pieces, model)
			}
		}
	})
}

func TestChainCopiesEveryPieceAndNoMore(t *testing.T) {
	src := make([]byte, 1<<20)
	for i := range src {
		src[i] = byte(i%251 + 1)
	}
	for _, nonTemporal := range []bool{false, true} {
		for count := range 40 {
			got, want, chain := make([]byte, len(src)), make([]byte, len(src)), Chain{NonTemporal: nonTemporal}
			for i := range count {
				n := []int{0, 1, shortFrom - 1, shortFrom, 4096, chainBelow + 77}[(i+count)%6]
				to, from := (39-i)*20_001+count, i*20_003
				copy(want[to:to+n], src[from:])
				chain.Add(got[to:to+n], src[from:from+n])
			}
			chain.Finish()
			if !bytes.Equal(got, want) {
				t.Fatalf("a chain of %d, nonTemporal %v, copied other bytes", count, nonTemporal)
			}
		}
	}
}
