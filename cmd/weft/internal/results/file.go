package results

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"
)

// CheckPath says whether WriteFile can write to path, so that a long run does not end in
// finding that it cannot. It leaves nothing behind, and opens no file that exists.
func CheckPath(path string) error {
	t, err := findTarget(path)
	if err == nil && t.old == nil {
		var temp *renameio.PendingFile
		temp, err = t.begin()
		if err == nil {
			err = temp.Cleanup()
		}
	}
	return cannotWrite(path, err)
}

// WriteFile stores what write writes. A reader, even after a crash, finds the old file or
// the whole new one, and nothing is touched if write fails. Symbolic links are followed,
// and a file that exists keeps its mode and, where that is allowed, its owner.
//
// What cannot be replaced is written in place: a pipe, a device, a descriptor such as
// /dev/stdout, a file that is mounted by itself, or one in a directory that forbids it.
func WriteFile(path string, write func(io.Writer) error) error {
	var content bytes.Buffer
	if err := write(&content); err != nil {
		return fmt.Errorf("cannot write %s: %w", path, err)
	}
	t, err := findTarget(path)
	if err == nil {
		err = t.store(content.Bytes())
	}
	return cannotWrite(path, err)
}

// cannotWrite names the path as the user gave it, and not a temporary file.
func cannotWrite(path string, err error) error {
	if err == nil {
		return nil
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		err = errno
	}
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("cannot write %s: its directory does not exist, or takes no files", path)
	}
	return fmt.Errorf("cannot write %s: %w", path, err)
}

// target is the file that a path leads to.
type target struct {
	path     string
	old      fs.FileInfo // The existing file, or nil if there is none.
	stream   bool        // It is a pipe, a device or a descriptor, which is appended to and not replaced.
	standard *os.File    // Standard output or standard error, if the path leads to one of those.
}

func findTarget(path string) (t target, err error) {
	if path == "" {
		return t, errors.New("the file's name is empty")
	}
	t.old, err = os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		t.path, _, err = followLinks(path)
		return t, err
	case err != nil:
		return t, err
	case t.old.IsDir():
		return t, syscall.EISDIR
	}
	for _, f := range []*os.File{os.Stdout, os.Stderr} {
		if info, err := f.Stat(); err == nil && os.SameFile(info, t.old) {
			t.standard = f
			return t, nil
		}
	}
	if t.old.Mode()&fs.ModeSocket != 0 {
		return t, errors.New("it is a socket")
	}
	// A rename would replace even a file that its owner has made read-only.
	if err := unix.Access(path, unix.W_OK); err != nil {
		return t, err
	}
	t.path, t.stream, err = followLinks(path)
	t.stream = t.stream || !t.old.Mode().IsRegular()
	return t, err
}

// followLinks is filepath.EvalSymlinks for a file that need not exist. It stops at the name
// of an open descriptor, whose holder would not see a file that took the old one's place.
func followLinks(path string) (final string, descriptor bool, err error) {
	const maxLinks = 40 // Linux has the same limit.
	for range maxLinks {
		dir, name := filepath.Split(path)
		dir, err = filepath.EvalSymlinks(dir + ".")
		if err != nil {
			return "", false, err
		}
		path = filepath.Join(dir, name)
		descriptor = dir == "/dev/fd" || strings.HasPrefix(dir, "/proc/") && filepath.Base(dir) == "fd"
		next, notLink := os.Readlink(path)
		if descriptor || notLink != nil {
			return path, descriptor, nil //nolint:nilerr // Readlink fails at the end of the chain.
		}
		path = next
		if !filepath.IsAbs(next) {
			path = dir + "/" + next // Join would clean ".." away, which is wrong after a symbolic link.
		}
	}
	return "", false, syscall.ELOOP
}

func (t target) store(content []byte) error {
	switch {
	case t.standard != nil:
		_, err := t.standard.Write(content)
		return err
	case t.stream:
		return t.writeInPlace(content, os.O_APPEND)
	}
	err := t.replace(content)
	if t.old != nil && irreplaceable(err) {
		return t.writeInPlace(content, os.O_TRUNC)
	}
	return err
}

func irreplaceable(err error) bool {
	return errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EBUSY) ||
		errors.Is(err, syscall.EROFS) || errors.Is(err, syscall.ENAMETOOLONG)
}

func (t target) begin() (*renameio.PendingFile, error) {
	return renameio.NewPendingFile(t.path,
		renameio.WithTempDir(filepath.Dir(t.path)), renameio.WithPermissions(0o666), renameio.WithExistingPermissions())
}

func (t target) replace(content []byte) error {
	temp, err := t.begin()
	if err != nil {
		return err
	}
	defer func() { _ = temp.Cleanup() }() // Cleanup does something only after an error, which is the one to report.
	if t.old != nil {
		if owner, ok := t.old.Sys().(*syscall.Stat_t); ok {
			_ = temp.Chown(int(owner.Uid), int(owner.Gid)) // Only root may give a file away, so a failure is ignored.
		}
	}
	if _, err := temp.Write(content); err != nil {
		return err
	}
	return temp.CloseAtomicallyReplace()
}

func (t target) writeInPlace(content []byte, flag int) error {
	f, err := os.OpenFile(t.path, os.O_WRONLY|flag, 0)
	if err != nil {
		return err
	}
	_, err = f.Write(content)
	return errors.Join(err, f.Close())
}
