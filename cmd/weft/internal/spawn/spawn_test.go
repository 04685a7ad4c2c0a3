package spawn

import (
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"time"
)

// With one of these arguments, the test binary is a child that prints no address, or prints it late.
const silent, slow = "silent", "slow"

func TestMain(m *testing.M) {
	switch os.Args[len(os.Args)-1] {
	case silent:
		_, _ = io.Copy(io.Discard, os.Stdin)
	case slow:
		time.Sleep(100 * time.Millisecond)
		fmt.Println("127.0.0.1:1")
	default:
		m.Run()
	}
}

func TestServerThatNeverStartsIsGivenUp(t *testing.T) {
	_, _, err := serverWithin(50*time.Millisecond, silent)
	if !strings.Contains(fmt.Sprint(err), "gave up on the server, which has not started in 50ms") {
		t.Fatal(err)
	}
}

func TestServerThatIsSlowToStartOutlastsAShortTimeout(t *testing.T) {
	_, stop, err := Server(time.Millisecond, slow)
	if err != nil {
		t.Fatal(err)
	}
	stop()
}
