package inspect_test

import (
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/inspect"
)

func ExampleHandler() {
	node, err := weft.Open(weft.Config{})
	if err != nil {
		log.Panic(err)
	}
	defer node.Close()
	mux := http.NewServeMux()
	mux.Handle("/debug/weft", inspect.Handler(node))

	answer := httptest.NewRecorder()
	mux.ServeHTTP(answer, httptest.NewRequest(http.MethodGet, "/debug/weft?format=json", nil))
	fmt.Println(answer.Code, answer.Header().Get("Content-Type"))
	// Output: 200 application/json
}
