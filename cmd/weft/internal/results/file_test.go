package results

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func writing(text string) func(io.Writer) error {
	return func(w io.Writer) error {
		_, err := io.WriteString(w, text)
		return err
	}
}

func holds(t *testing.T, path, want string) {
	t.Helper()
	if got, err := os.ReadFile(path); err != nil || string(got) != want {
		t.Errorf("%s holds %q (%v), want %q", path, got, err, want)
	}
}

func lists(t *testing.T, want string) {
	t.Helper()
	if names, _ := filepath.Glob("*"); strings.Join(names, " ") != want {
		t.Errorf("the directory has %q, want %q", names, want)
	}
}

func TestAFileIsReplacedWholeOrNotAtAll(t *testing.T) {
	t.Chdir(t.TempDir())
	must(t, CheckPath("out"))
	lists(t, "")
	must(t, WriteFile("out", writing("old")), os.Chmod("out", 0o606), CheckPath("out"))
	broken := errors.New("broken")
	failing := func(w io.Writer) error { return errors.Join(writing("half")(w), broken) }
	if err := WriteFile("out", failing); !errors.Is(err, broken) {
		t.Errorf("a failed write gives %v", err)
	}
	holds(t, "out", "old")

	reader, err := os.Open("out")
	must(t, err, WriteFile("out", writing("new")))
	defer reader.Close()
	if seen, _ := io.ReadAll(reader); string(seen) != "old" {
		t.Errorf("a reader of the old file saw %q", seen)
	}
	holds(t, "out", "new")
	lists(t, "out")
	if info, _ := os.Stat("out"); info.Mode() != 0o606 {
		t.Errorf("the mode became %v", info.Mode())
	}
}

func TestANewFileHasTheModeThatTheUmaskLeaves(t *testing.T) {
	t.Chdir(t.TempDir())
	defer syscall.Umask(syscall.Umask(0o027))
	must(t, WriteFile("out", writing("")))
	if info, _ := os.Stat("out"); info.Mode() != 0o640 {
		t.Errorf("the mode is %v", info.Mode())
	}
}

func TestLinksAreFollowedAndKept(t *testing.T) {
	t.Chdir(t.TempDir())
	must(t, os.MkdirAll("a/b", 0o777), os.Symlink("a/b", "short"), os.Symlink("../real", "a/b/link"),
		os.Symlink("short/link", "latest"))
	for _, text := range []string{"through a link to nothing", "through a link to a file"} {
		must(t, CheckPath("latest"), WriteFile("latest", writing(text)))
		holds(t, "a/real", text)
		lists(t, "a latest short")
	}
}

func TestAPathThatCannotBeWrittenIsNamedWithTheCause(t *testing.T) {
	t.Chdir(t.TempDir())
	must(t, os.Mkdir("dir", 0o555), os.WriteFile("file", []byte("kept"), 0o444), os.Symlink("loop", "loop"),
		os.Symlink("gone/out", "lost"))
	causes := map[string]string{
		"": "name is empty", "dir": "is a directory", "gone/": "directory does not exist",
		"gone/out": "directory does not exist", "lost": "directory does not exist", "file/out": "not a directory",
		"loop": "too many levels", strings.Repeat("n", 300): "too long",
	}
	if os.Geteuid() != 0 {
		causes["file"], causes["dir/out"] = "permission denied", "permission denied"
	}
	for path, cause := range causes {
		for _, err := range []error{CheckPath(path), WriteFile(path, writing("new"))} {
			if text := fmt.Sprint(err); !strings.HasPrefix(text, "cannot write "+path+": ") || !strings.Contains(text, cause) {
				t.Errorf("%q gives %v, want %q", path, err, cause)
			}
		}
	}
	holds(t, "file", "kept")
	lists(t, "dir file loop lost")
}

func TestAFileThatCannotBeReplacedIsWrittenInPlace(t *testing.T) {
	t.Chdir(t.TempDir())
	crowded := strings.Repeat("n", 255) // no temporary name can be made from it, even by root
	must(t, os.WriteFile(crowded, []byte("the old text"), 0o666), os.WriteFile("out", []byte("the old text"), 0o666),
		os.Chmod(".", 0o555))
	defer func() { must(t, os.Chmod(".", 0o755)) }()
	for _, path := range []string{crowded, "out"} {
		must(t, CheckPath(path), WriteFile(path, writing("new")))
		holds(t, path, "new")
	}
}

func TestAPipeStaysAPipe(t *testing.T) {
	t.Chdir(t.TempDir())
	must(t, syscall.Mkfifo("pipe", 0o666), CheckPath("pipe")) // with no reader, opening it would block
	reader, err := os.OpenFile("pipe", os.O_RDONLY|syscall.O_NONBLOCK, 0)
	must(t, err, WriteFile("pipe", writing("text")))
	defer reader.Close()
	got, _ := io.ReadAll(reader)
	if info, _ := os.Stat("pipe"); string(got) != "text" || info.Mode().Type() != fs.ModeNamedPipe {
		t.Errorf("read %q from a %v", got, info.Mode())
	}
}

func TestAnOpenDescriptorKeepsWhatItHad(t *testing.T) {
	t.Chdir(t.TempDir())
	log, err := os.Create("log")
	must(t, err, writing("before ")(log))
	defer log.Close()
	path := fmt.Sprint("/dev/fd/", log.Fd())

	stdout := os.Stdout
	os.Stdout = log
	err = errors.Join(CheckPath(path), WriteFile(path, writing("as output ")), writing("after ")(log))
	os.Stdout = stdout
	must(t, err, CheckPath(path), WriteFile(path, writing("as another")))
	holds(t, "log", "before as output after as another")
}
