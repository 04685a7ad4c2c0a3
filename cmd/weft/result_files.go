package main

import (
	"errors"
	"fmt"
	"io"
	"path/filepath"

	"github.com/spf13/pflag"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// resultFile is a file that a flag asks for, of a report of type R.
type resultFile[R any] struct {
	flag, path string
	write      func(R, io.Writer) error
}

// askedFor returns the files of --save and --html, if those are given.
func askedFor[R any](set *pflag.FlagSet, save, html string, writeJSON, writeHTML func(R, io.Writer) error) (files []resultFile[R]) {
	for _, file := range []resultFile[R]{{"save", save, writeJSON}, {"html", html, writeHTML}} {
		if set.Changed(file.flag) {
			files = append(files, file)
		}
	}
	return files
}

// checkResultFiles says why a result could not be written, while there is none to lose.
// taken has the flag that names each other file, by its absolute path.
func checkResultFiles[R any](files []resultFile[R], taken map[string]string) error {
	for _, file := range files {
		if err := results.CheckPath(file.path); err != nil {
			return fmt.Errorf("--%s: %w", file.flag, err)
		}
		full, _ := filepath.Abs(file.path) // without a working directory, nothing can be opened either
		if other := taken[full]; other != "" {
			return fmt.Errorf("%s and --%s both name %s", other, file.flag, file.path)
		}
		taken[full] = "--" + file.flag
	}
	return nil
}

// writeResultFiles tries every file.
func writeResultFiles[R any](files []resultFile[R], report R) (err error) {
	for _, file := range files {
		if bad := results.WriteFile(file.path, func(w io.Writer) error { return file.write(report, w) }); bad != nil {
			err = errors.Join(err, fmt.Errorf("--%s: %w", file.flag, bad))
		}
	}
	return err
}
