package pmix

import (
	"fmt"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/testing/abitest"
)

func TestLayoutsAreTheHeaders(t *testing.T) {
	debian, _ := filepath.Glob("/usr/lib/*/pmix2/include")
	t.Setenv("C_INCLUDE_PATH", strings.Join(debian, ":"))
	constants := map[string]uint64{
		"PMIX_INT": kindInt, "PMIX_UINT32": kindUint32, "PMIX_BYTE_OBJECT": kindBytes, "PMIX_GLOBAL": scopeGlobal,
		"PMIX_RANK_WILDCARD": wholeJob, "-PMIX_ERR_TIMEOUT": -errTimeout, "-PMIX_ERR_NOT_FOUND": -errNotFound,
		"PMIX_BOOL": kindBool, "-PMIX_OPERATION_SUCCEEDED": -succeededAtOnce,
	}
	keys := map[string]string{
		"PMIX_JOB_SIZE": keyJobSize, "PMIX_LOCAL_SIZE": keyLocalSize, "PMIX_TIMEOUT": keyTimeout,
		"PMIX_COLLECT_DATA": keyCollectData,
	}
	for name, key := range keys {
		constants[fmt.Sprintf("__builtin_strcmp(%s, %q)", name, key)] = 0
	}
	abitest.Check(t, []string{"pmix.h"}, []abitest.Struct{
		{Go: reflect.TypeFor[proc](), C: "pmix_proc"},
		{Go: reflect.TypeFor[value](), C: "pmix_value"},
		{Go: reflect.TypeFor[info](), C: "pmix_info"},
	}, constants)
}
