package conformance

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
)

// These tests hold Conn.ReadFrom and Conn.WriteTo.

// overWindow is more than a writer can be ahead of its reader.
const overWindow = 5<<20 + 13

func fileWith(r *rig.Rig, content []byte, flag int) *os.File {
	r.Helper()
	path := filepath.Join(r.TempDir(), "file")
	r.OK(os.WriteFile(path, content, 0o600))
	file, err := os.OpenFile(path, flag, 0)
	r.OK(err)
	r.Cleanup(func() { _ = file.Close() })
	return file
}

func copies(r *rig.Rig, to io.Writer, from io.Reader, size int) {
	r.Helper()
	if n, err := io.Copy(to, from); n != int64(size) || err != nil {
		r.Errorf("the copy gave %d bytes of %d, and the error %v", n, size, err)
	}
}

// sendsAll copies from to ep's stream on another goroutine, and then ends the stream.
func sendsAll(r *rig.Rig, ep *weft.Endpoint, from io.Reader, size int) <-chan error {
	return rig.Async(func() error {
		copies(r, ep.Conn(), from, size)
		return ep.Conn().CloseWrite()
	})
}

func isOpError(r *rig.Rig, err error, op string, target error) {
	r.Helper()
	r.Is(err, target)
	opErr, ok := err.(*net.OpError) //nolint:errorlint // It must be the outermost.
	if !ok || opErr.Op != op || os.IsTimeout(err) != os.IsTimeout(target) {
		r.Fatalf("%q is not the *net.OpError of a %s that met %q", err, op, target)
	}
}

// unspliced returns how much of a file's end the rig's path takes through memory, though it splices the rest.
func unspliced(r *rig.Rig) int {
	if r.Path == "tcp" {
		return 5 << 20
	}
	return 0
}

func TestCopyCarriesAFileToAFile(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		more := unspliced(r)
		want := rig.Payload(1, 3<<20+more)
		source := fileWith(r, want, os.O_RDONLY)
		for _, c := range []struct{ from, size, flag int }{
			{0, 0, 0}, {5, 1000, 0}, {7, 2<<20 + 1 + more, 0}, {1 << 20, 2 << 20, os.O_APPEND}, // The last cannot be spliced.
		} {
			a, b := r.Pair()
			_, err := source.Seek(int64(c.from), io.SeekStart)
			r.OK(err)
			limited, sink := &io.LimitedReader{R: source, N: int64(c.size)}, fileWith(r, nil, os.O_WRONLY|c.flag)
			sent := sendsAll(r, a, limited, c.size)
			copies(r, sink, b.Conn(), c.size)
			r.OK(<-sent)
			got, err := os.ReadFile(sink.Name())
			r.OK(err)
			r.Same("the file", got, want[c.from:][:c.size])
			if at, _ := source.Seek(0, io.SeekCurrent); at != int64(c.from+c.size) || limited.N != 0 {
				r.Fatalf("after %+v, the file is at %d and the limit is %d", c, at, limited.N)
			}
		}
	})
}

// Guarantee 2.
func TestCopyOfAFileGoesOnAfterDeadlines(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		want := rig.Payload(1, overWindow+unspliced(r))
		size := int64(len(want))
		source := &io.LimitedReader{R: fileWith(r, want, os.O_RDONLY), N: size}
		sink := fileWith(r, nil, os.O_WRONLY)
		r.OK(a.Conn().SetWriteDeadline(time.Now().Add(rig.Moment)))
		first, err := a.Conn().ReadFrom(source)
		isOpError(r, err, "readfrom", os.ErrDeadlineExceeded)
		if source.N != size-first {
			r.Fatalf("%d bytes were written, and %d are left", first, source.N)
		}

		// insist repeats a copy that has ever more time.
		insist := func(setDeadline func(time.Time) error, to io.Writer, from io.Reader) (total int64) {
			for limit := 20 * time.Microsecond; ; limit += limit / 4 {
				setErr := setDeadline(time.Now().Add(limit))
				n, err := io.Copy(to, from)
				total += n
				if setErr != nil || !os.IsTimeout(err) || r.Ctx.Err() != nil {
					return total
				}
			}
		}
		var rest int64
		sent := rig.Async(func() error {
			rest = insist(a.Conn().SetWriteDeadline, a.Conn(), source)
			return a.Conn().CloseWrite()
		})
		received := insist(b.Conn().SetReadDeadline, sink, b.Conn())
		got, err := os.ReadFile(sink.Name())
		r.OK(errors.Join(err, <-sent))
		r.Same("the file", got, want)
		if first+rest != size || received != size {
			r.Fatalf("the counts are %d sent and %d received", first+rest, received)
		}
	})
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func TestWriterThatFailsLosesNothingOfTheStream(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		want, errFull := rig.Payload(1, overWindow), errors.New("full")
		sent := sendsAll(r, a, bytes.NewReader(want), len(want))
		var got bytes.Buffer
		for _, c := range []struct {
			room       int
			give, want error
		}{{0, errFull, errFull}, {1, nil, io.ErrShortWrite}, {700_001, errFull, errFull}, {9, io.EOF, io.EOF}} {
			end := got.Len() + c.room
			n, err := b.Conn().WriteTo(writerFunc(func(p []byte) (int, error) {
				if got.Len()+len(p) <= end {
					return got.Write(p)
				}
				n, _ := got.Write(p[:end-got.Len()])
				return n, c.give
			}))
			isOpError(r, err, "writeto", c.want)
			if n != int64(c.room) {
				r.Fatalf("the count is %d, and the writer took %d", n, c.room)
			}
		}
		_, err := b.Conn().WriteTo(fileWith(r, nil, os.O_RDONLY))
		isOpError(r, err, "writeto", syscall.EBADF)
		_, err = got.ReadFrom(b.Conn())
		r.OK(errors.Join(err, <-sent))
		r.Same("the stream", got.Bytes(), want)
	})
}

func TestReaderThatFailsHasItsBytesSent(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		want, errBroken := rig.Payload(1, 1_400_000), errors.New("broken")
		var got []byte
		received := rig.Async(func() (err error) { got, err = io.ReadAll(b.Conn()); return err })
		n, err := a.Conn().ReadFrom(iotest.DataErrReader(io.MultiReader(bytes.NewReader(want), iotest.ErrReader(errBroken))))
		isOpError(r, err, "readfrom", errBroken)
		_, err = a.Conn().ReadFrom(fileWith(r, want, os.O_WRONLY))
		isOpError(r, err, "readfrom", syscall.EBADF)
		r.OK(a.Conn().CloseWrite())
		r.OK(<-received)
		r.Same("the stream", got, want[:n])
		r.Same("the stream", got, want)
		_, err = a.Conn().ReadFrom(fileWith(r, want, os.O_RDONLY))
		isOpError(r, err, "readfrom", syscall.EPIPE)
	})
}

func TestBlockedSourceAndSinkHoldUpNothingElse(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		blocked, release := make(chan bool, 2), make(chan bool)
		const before = 1 << 20
		source := io.MultiReader(bytes.NewReader(make([]byte, before)), readerFunc(func([]byte) (int, error) {
			blocked <- true
			<-release
			return 0, io.EOF
		}))
		sent := sendsAll(r, a, struct{ io.Reader }{source}, before)
		var got bytes.Buffer
		received := rig.Async(func() error {
			_, err := b.Conn().WriteTo(writerFunc(func(p []byte) (int, error) {
				if got.Len() < before/2 && got.Len()+len(p) >= before/2 {
					blocked <- true
					<-release
				}
				return got.Write(p)
			}))
			return err
		})
		<-blocked
		<-blocked
		_, err := a.Conn().Write([]byte("between"))
		r.OK(errors.Join(err, a.Flush(r.Ctx))) // Only the background can answer this.
		r.Talks(a, b)
		streams(r, b.Conn(), a.Conn(), 1, 100)
		close(release)
		r.OK(errors.Join(<-sent, <-received))
		r.Same("the stream", got.Bytes(), append(make([]byte, before), "between"...))
	})
}

func TestWritesStayWholeBesideACopy(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		const writes = 50
		record, source := bytes.Repeat([]byte("record"), 2000), fileWith(r, make([]byte, overWindow), os.O_RDONLY)
		sent := rig.Async(func() (err error) {
			copied := rig.Async(func() error { copies(r, a.Conn(), source, overWindow); return nil })
			for i := 0; i < writes && err == nil; i++ {
				_, err = a.Conn().Write(record)
			}
			return errors.Join(err, <-copied, a.Conn().CloseWrite())
		})
		var got bytes.Buffer
		copies(r, &got, b.Conn(), overWindow+writes*len(record))
		r.OK(<-sent)
		r.Same("what is not a record", bytes.ReplaceAll(got.Bytes(), record, nil), make([]byte, overWindow))
	})
}

func TestCloseEndsCopies(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		source := fileWith(r, make([]byte, overWindow), os.O_RDONLY)
		sending := rig.Async(func() error { _, err := a.Conn().ReadFrom(source); return err })
		receiving := rig.Async(func() error { _, err := a.Conn().WriteTo(io.Discard); return err })
		_, err := b.Conn().Read(make([]byte, 1))
		r.OK(err)
		_ = a.Conn().Close() // It may find that the last bytes have no room.
		isOpError(r, <-sending, "readfrom", net.ErrClosed)
		isOpError(r, <-receiving, "writeto", net.ErrClosed)

		a, b = r.Pair()
		a.Abort()
		_, err = b.Conn().WriteTo(io.Discard)
		isOpError(r, err, "writeto", weft.ErrPeerLost)
	})
}

func TestHTTPServesAFile(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		want := rig.Payload(1, 2<<20)
		path, l := fileWith(r, want, os.O_RDONLY).Name(), r.Listen(r.Open(weft.Config{}))
		server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			http.ServeFile(w, req, path)
		})}
		served := rig.Async(func() error { return server.Serve(l.Net()) })
		client := &http.Client{Transport: &http.Transport{DialContext: r.Open(weft.Config{}).DialContext}}
		parts := map[string][]byte{"": want, "bytes=11-1000010": want[11:1000011], "bytes=-9": want[2<<20-9:]}
		for part, want := range parts {
			req, err := http.NewRequestWithContext(r.Ctx, http.MethodGet, "http://"+l.Addr().String(), nil)
			r.OK(err)
			req.Header.Set("Range", part)
			response, err := client.Do(req)
			r.OK(err)
			got, err := io.ReadAll(response.Body)
			r.OK(errors.Join(err, response.Body.Close()))
			r.Same("the range "+part, got, want)
		}
		client.CloseIdleConnections()
		r.OK(server.Shutdown(r.Ctx))
		r.Is(<-served, http.ErrServerClosed)
	})
}

func TestConnsTimeoutsAreThoseOfASocket(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, _ := r.PairWith(weft.Config{CloseTimeout: rig.Moment})
		r.StartSend(a, 1, 0, 100_000) // Nobody receives it, so the stream cannot end.
		r.OK(a.Conn().SetDeadline(time.Now().Add(rig.Moment)))
		_, err := a.Conn().Write(make([]byte, overWindow))
		isOpError(r, err, "write", os.ErrDeadlineExceeded)
		_, err = a.Conn().Read(make([]byte, 1))
		isOpError(r, err, "read", os.ErrDeadlineExceeded)
		isOpError(r, a.Conn().Close(), "close", context.DeadlineExceeded)
		isOpError(r, a.Conn().CloseWrite(), "close", net.ErrClosed)

		// After a write that was cut short, Close does not wait for CloseTimeout.
		a, b := r.PairWith(weft.Config{CloseTimeout: time.Hour})
		r.StartSend(a, 1, 0, 100_000)
		_, err = a.Conn().Write([]byte{1})
		r.OK(err)
		written := rig.Async(func() error { _, err := a.Conn().Write(make([]byte, overWindow)); return err })
		r.Eventually("the write has begun", func() bool { return a.Stats().BytesSent > 1 })
		r.OK(a.Conn().SetDeadline(time.Now()))
		r.Is(<-written, os.ErrDeadlineExceeded)
		defer context.AfterFunc(r.Ctx, a.Abort)()
		isOpError(r, a.Conn().Close(), "close", os.ErrDeadlineExceeded)
		b.Abort()
	})
}

// Guarantee 2.
func TestFileMayBeChangedOnceItsCopyHasSucceeded(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		const unread = 512 << 10
		for _, size := range []int{unread, 1<<20 + unspliced(r)} {
			a, b := r.Pair()
			file, got := fileWith(r, rig.Payload(1, size), os.O_RDWR), make([]byte, size)
			read := rig.Async(func() error { _, err := io.ReadFull(b.Conn(), got[:size-unread]); return err })
			copies(r, a.Conn(), file, size)
			_, err := file.WriteAt(make([]byte, unread), int64(size-unread))
			r.OK(errors.Join(err, <-read))
			_, err = io.ReadFull(b.Conn(), got[size-unread:])
			r.OK(err)
			r.Same("the stream", got, rig.Payload(1, size))
		}
	})
}

func TestNegativeLimitCopiesNothingOfAFile(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		a, _ := r.Pair()
		copies(r, a.Conn(), io.LimitReader(fileWith(r, []byte("text"), os.O_RDONLY), math.MinInt64), 0)
	})
}

// blankedFile is a file whose own Read gives only zeros.
type blankedFile struct{ *os.File }

func (f blankedFile) Read(p []byte) (int, error) {
	n, err := f.File.Read(p)
	clear(p)
	return n, err
}

func TestCopyUsesTheReadOfATypeThatEmbedsAFile(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		const size = 512 << 10
		a, b := r.Pair()
		copies(r, a.Conn(), io.LimitReader(blankedFile{fileWith(r, rig.Payload(1, size), os.O_RDONLY)}, size), size)
		got := make([]byte, size)
		_, err := io.ReadFull(b.Conn(), got)
		r.OK(err)
		r.Same("the stream", got, make([]byte, size))
	})
}
