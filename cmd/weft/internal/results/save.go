package results

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxKept is how many earlier files are kept for one path. Past that, each takes the place of the oldest.
	maxKept = 1000

	// lockTimeout bounds the wait for other runs that write the same path, one of which may have been stopped.
	lockTimeout = 30 * time.Second
)

// Saver writes the result files of one run, and loses no file of another run. The zero value is ready to use.
type Saver struct {
	written map[string][]byte // This has what the run last wrote, by the path that it asked for.
}

// Save is WriteFile that first keeps the file which it replaces, as PATH.1, PATH.2 and so on, and passes a
// sentence about that to note. So the path always has the latest result, for a script that reads it after each
// run, and a pattern such as *.json finds no more files than before.
//
// A run that saves a path again replaces its own file, even if another run has since moved that to a number.
func (s *Saver) Save(path string, write func(io.Writer) error, note func(string)) error {
	var content bytes.Buffer
	if err := write(&content); err != nil {
		return fmt.Errorf("cannot write %s: %w", path, err)
	}
	store := func(w io.Writer) error {
		_, err := w.Write(content.Bytes())
		return err
	}
	t, err := findTarget(path)
	if err != nil || t.stream || t.standard != nil {
		return WriteFile(path, store) // It reports the error, or appends to what is there.
	}
	defer lockPath(t.path)()
	destination := findContent(t.path, s.written[path])
	if destination == "" {
		destination = path
		switch kept, err := keep(t.path); {
		case err != nil:
			note(Printable(fmt.Sprintf("The earlier %s is replaced, and could not be kept: %v", path, err)))
		case kept != "":
			note(Printable(fmt.Sprintf("The earlier %s is kept as %s", path, kept)))
		}
	}
	if err := WriteFile(destination, store); err != nil {
		return err
	}
	if s.written == nil {
		s.written = map[string][]byte{}
	}
	s.written[path] = content.Bytes()
	return nil
}

func numbered(path string, n int) string { return path + "." + strconv.Itoa(n) }

// findContent returns the path, or that of one of its kept files, if the file has the content. Otherwise it
// returns "".
func findContent(path string, content []byte) string {
	for name, n := path, 1; content != nil && n <= maxKept+1; name, n = numbered(path, n), n+1 {
		if info, err := os.Stat(name); err != nil || info.Size() != int64(len(content)) {
			continue
		}
		if has, _ := os.ReadFile(name); bytes.Equal(has, content) {
			return name
		}
	}
	return ""
}

// keep copies a file to the first free number, with its mode and time, and returns the copy's path. That is ""
// if there is nothing to keep. A link would not do, since WriteFile writes some files in place.
func keep(path string) (string, error) {
	original, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	} else if err != nil {
		return "", err
	}
	defer original.Close()
	info, err := original.Stat()
	if err != nil || info.Size() == 0 {
		return "", err
	}
	kept, err := createNumbered(path, info.Mode().Perm())
	if err != nil {
		return "", err
	}
	_, err = io.Copy(kept, original)
	if err = errors.Join(err, kept.Sync(), kept.Close()); err != nil {
		return "", errors.Join(err, os.Remove(kept.Name()))
	}
	_ = os.Chtimes(kept.Name(), time.Time{}, info.ModTime()) // Some file systems keep no times.
	return kept.Name(), nil
}

// createNumbered creates the file of the first free number. If all are taken, it removes the oldest for that.
func createNumbered(path string, mode fs.FileMode) (*os.File, error) {
	create := func(name string) (*os.File, error) { return os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode) }
	var oldest string
	var oldestTime time.Time
	for n := 1; n <= maxKept; n++ {
		name := numbered(path, n)
		if file, err := create(name); !errors.Is(err, fs.ErrExist) {
			return file, err
		}
		if info, err := os.Lstat(name); err == nil && (oldest == "" || info.ModTime().Before(oldestTime)) {
			oldest, oldestTime = name, info.ModTime()
		}
	}
	if err := os.Remove(oldest); err != nil {
		return nil, err
	}
	return create(oldest)
}

// lockPath makes the runs that write a path take turns, by a lock on a hidden file beside it. Where no lock can be
// had, the run goes on without one, since its result must be written.
func lockPath(path string) (unlock func()) {
	name := filepath.Join(filepath.Dir(path), "."+filepath.Base(path)+".lock")
	for began := time.Now(); time.Since(began) < lockTimeout; time.Sleep(5 * time.Millisecond) {
		file, err := os.OpenFile(name, os.O_RDWR|os.O_CREATE|syscall.O_NOFOLLOW, 0o666)
		if err != nil {
			break
		}
		unlock = func() {
			_ = os.Remove(name) // A file that stays does no harm.
			_ = file.Close()
		}
		// The run before this one may have removed the file, whose lock then excludes nobody.
		err = unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if err == nil && isNamed(file, name) || err != nil && !errors.Is(err, unix.EWOULDBLOCK) {
			return unlock
		}
		_ = file.Close() // Nothing was written to it.
	}
	return func() {}
}

func isNamed(file *os.File, name string) bool {
	opened, err1 := file.Stat()
	named, err2 := os.Lstat(name)
	return err1 == nil && err2 == nil && os.SameFile(opened, named)
}
