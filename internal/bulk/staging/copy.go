package staging

import (
	"cmp"

	"github.com/weftcomm/weft/internal/mem"
)

// Copy copies src to dst, which must be as long, and returns when the copy is complete. Either may be GPU
// memory.
func Copy(dst, src mem.Buffer) error {
	for _, b := range [...]mem.Buffer{dst, src} {
		if !b.IsCUDA() {
			continue
		}
		err := b.Allocation().Verify()
		if err != nil {
			return err
		}
	}
	var p Pipe
	if onGPU := cmp.Or(deviceOf(dst), deviceOf(src)); onGPU == nil {
		var from, to mem.Cursor
		for at, n := 0, 1; at < src.Len() && n > 0; at += n {
			n = src.Read(&from, at, dst.At(&to, at))
		}
		return nil
	} else if err := p.Open(onGPU); err != nil {
		return err
	}
	defer p.Close()
	var err error
	switch {
	case dst.IsCUDA() && src.IsCUDA():
		err = p.Pull(dst, new(mem.Cursor), 0, []mem.Buffer{src})
	case src.OnDevice():
		err = p.download(dst, src)
	default:
		err = p.upload(dst, src)
	}
	p.Wait(p.Ticket())
	_, failed := p.Done(p.Ticket())
	return cmp.Or(err, failed)
}

func deviceOf(b mem.Buffer) mem.Device {
	if b.OnDevice() {
		return b.Allocation().Device
	}
	return nil
}

func (p *Pipe) download(dst, src mem.Buffer) error {
	var r Reader
	var cursor mem.Cursor
	defer r.Reset(p)
	for at := 0; at < src.Len(); p.FreeSpent() {
		bytes, err := r.Read(p, src, at, src.Len())
		if err != nil {
			return err
		} else if bytes == nil {
			p.Wait(r.ahead[0].ticket)
		}
		dst.Write(&cursor, at, bytes)
		at += len(bytes)
	}
	return nil
}

func (p *Pipe) upload(dst, src mem.Buffer) error {
	var w Writer
	var from, to mem.Cursor
	for at := 0; at < src.Len(); at += mem.ChunkSize {
		if err := w.Begin(p, dst, at); err != nil {
			return err
		}
		room := w.Room(src.Len() - at)
		if mem.UseNonTemporal(src.Len()) {
			w.Filled(readForGPU(room, src, &from, at))
		} else {
			w.Filled(src.Read(&from, at, room))
		}
		if err := w.Flush(p, &to); err != nil {
			return err
		}
	}
	return nil
}
