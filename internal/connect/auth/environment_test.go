package auth

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"

	"github.com/weftcomm/weft/internal/testing/authtest"
)

// These are the encodings in which Notepad and PowerShell save text.
var marked = map[string]encoding.Encoding{
	"UTF-8":    unicode.UTF8BOM,
	"UTF-16LE": unicode.UTF16(unicode.LittleEndian, unicode.UseBOM),
	"UTF-16BE": unicode.UTF16(unicode.BigEndian, unicode.UseBOM),
}

// setFile has a variable name a file with these contents.
func setFile(t *testing.T, variable, contents string) {
	path := filepath.Join(t.TempDir(), "file")
	err := os.WriteFile(path, []byte(contents), 0o600)
	if err != nil {
		t.Fatal(err)
	}
	t.Setenv(variable, path)
}

func TestFilesMayHaveAByteOrderMark(t *testing.T) {
	t.Setenv("WEFT_SECRET", "")
	files := authtest.NewAuthority(t).Env("a")
	for name, e := range marked {
		for _, want := range []string{sharedSecret, "hunter2"} {
			setFile(t, "WEFT_SECRET_FILE", must(e.NewEncoder().String(want+"\r\n")))
			got, err := SecretFromEnv()
			if err != nil || got != want {
				t.Errorf("%s: %q was read as %q: %v", name, want, got, err)
			}
		}
		for _, entry := range files {
			variable, path, _ := strings.Cut(entry, "=")
			setFile(t, variable, must(e.NewEncoder().String(string(must(os.ReadFile(path))))))
		}
		_, err := TLSFromEnv()
		if err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestSecretFileMayBeBinary(t *testing.T) {
	const want = "\x9c\x00\xff\xfe\x80\r\n\xc3\x28\x01\xf5\xe2\x82\xd8\x00\xa7"
	t.Setenv("WEFT_SECRET", "")
	setFile(t, "WEFT_SECRET_FILE", want)
	got, err := SecretFromEnv()
	if err != nil || got != want || CheckSecret(got) != nil {
		t.Errorf("it was read as %q: %v, %v", got, err, CheckSecret(got))
	}
}

func TestShortSecretGainsNothingByPaddingOrWideCharacters(t *testing.T) {
	for _, secret := range []string{
		"hunter2" + strings.Repeat(" ", 20), "0123456789abcde\n", "мойпароль", strings.Repeat(" ", 16),
	} {
		if CheckSecret(secret) == nil {
			t.Errorf("%q was accepted", secret)
		}
	}
}
