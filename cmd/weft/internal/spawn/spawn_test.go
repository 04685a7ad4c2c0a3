package spawn

import (
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"time"
)

// With this argument, the test binary is a child that prints no address.
const silent = "silent"

func TestMain(m *testing.M) {
	if os.Args[len(os.Args)-1] == silent {
		_, _ = io.Copy(io.Discard, os.Stdin)
		return
	}
	m.Run()
}

func TestServerThatNeverStartsIsGivenUp(t *testing.T) {
	_, _, err := ServerWithin(50*time.Millisecond, silent)
	if !strings.Contains(fmt.Sprint(err), "gave up on the server, which has not started in 50ms") {
		t.Fatal(err)
	}
}
