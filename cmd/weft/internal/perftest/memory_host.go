package perftest

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"unicode"

	"golang.org/x/sys/unix"
	textunicode "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
)

// maxPayloadFile is the most text that is read for --payload_file_path.
const maxPayloadFile = 64 << 20

// onHost maps the buffer, and fills it.
func (m *memory) onHost(s *Settings, size int, note func(string)) (err error) {
	switch have := sys.Memory(); {
	case s.MappedFile != "":
		m.host, err = mapFile(s.MappedFile, s.MappedOffset, size)
	case have != 0 && uint64(size) > have:
		err = fmt.Errorf("this host has %d MiB", have>>20)
	case s.HugePages:
		if m.host, err = sys.MapHuge(size); err == nil {
			break
		}
		note(fmt.Sprintf("The buffers have ordinary pages, which may lower the figures, since %d MiB of huge pages "+
			"could not be had (%v). The sysctl vm.nr_hugepages reserves them.", roundUp(size, 1<<20)>>20, err))
		fallthrough
	default:
		m.host, err = sys.MapPrivate(size)
	}
	if err != nil {
		return err
	}
	m.address = mem.AddressOf(m.host)
	m.fill(s, size)
	return nil
}

// fill repeats the payload, or else random bytes, from the start of each slot. A test that polls the last byte
// begins with zeros.
func (m *memory) fill(s *Settings, size int) {
	if s.pollsLastByte() {
		clear(m.host[:size])
		return
	}
	pattern := m.payload
	if pattern == nil {
		pattern = make([]byte, min(m.slot, 1<<20))
		_, _ = rand.Read(pattern) // It never fails.
	}
	for slot := 0; slot < size; slot += m.slot {
		for rest := m.host[slot:][:m.slot]; len(rest) > 0; {
			rest = rest[copy(rest, pattern):]
		}
	}
}

// mapFile maps part of a file or a device, such as another PCIe device's BAR. The test overwrites that part.
func mapFile(name string, offset int64, size int) ([]byte, error) {
	file, err := os.OpenFile(name, os.O_RDWR, 0)
	if err != nil {
		return nil, fmt.Errorf("--mmap: %w", err)
	}
	defer file.Close()
	info, err := file.Stat()
	switch {
	case err != nil:
		return nil, fmt.Errorf("--mmap: %w", err)
	case offset%int64(os.Getpagesize()) != 0:
		return nil, fmt.Errorf("--mmap-offset must be a multiple of the page size, %d", os.Getpagesize())
	case info.Mode().IsRegular() && info.Size()-offset < int64(size):
		return nil, fmt.Errorf("%q (--mmap) has %d bytes, and the buffers need %d from offset %d",
			name, info.Size(), size, offset)
	}
	mapping, err := unix.Mmap(int(file.Fd()), offset, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("mapping %q (--mmap): %w", name, err)
	}
	return mapping, nil
}

// readPayload reads a file of 32-bit words, such as 0xaaaaaaaa,0xbbbbbbbb, and returns them as little-endian bytes.
func readPayload(name string) (payload []byte, _ error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	decoded := transform.NewReader(file, textunicode.BOMOverride(transform.Nop))
	text, err := io.ReadAll(io.LimitReader(decoded, maxPayloadFile+1))
	if err != nil {
		return nil, err
	}
	if len(text) > maxPayloadFile {
		return nil, fmt.Errorf("the file has more than %d MiB", maxPayloadFile>>20)
	}
	for field := range strings.FieldsFuncSeq(string(text), func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		digits, isHex := strings.CutPrefix(strings.ToLower(field), "0x")
		word, err := strconv.ParseUint(digits, 16, 32)
		if !isHex || err != nil {
			return nil, fmt.Errorf("word %d is %.20q, and must be like 0xaabbccdd", len(payload)/4+1, field)
		}
		payload = binary.LittleEndian.AppendUint32(payload, uint32(word))
	}
	if payload == nil {
		return nil, errors.New("the file has no words, such as 0xaabbccdd")
	}
	return payload, nil
}
