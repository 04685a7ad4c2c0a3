package cuda_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/weftcomm/weft/internal/testing/gputest"
)

func TestMain(m *testing.M) {
	defer gputest.Install()()
	m.Run()
}

// The examples have no Output comment, since go test could not skip them where there is no driver.
func TestGPUExamples(t *testing.T) {
	gputest.Need(t)
	out, stdout := must(os.Create(filepath.Join(t.TempDir(), "out"))), os.Stdout
	defer out.Close()
	os.Stdout = out
	defer func() { os.Stdout = stdout }()

	ExampleDevice_Alloc()
	ExampleWrap()
	ExampleStream_Enqueue()
	if got := must(os.ReadFile(out.Name())); string(got) != "on the GPU\n512 bytes of cuda\nordered\n" {
		t.Errorf("they printed %q", got)
	}
}
