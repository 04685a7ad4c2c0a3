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

// requestedFiles returns the files of --save and --html, if those are given.
func requestedFiles[R any](
	set *pflag.FlagSet, save, html string, writeJSON, writeHTML func(R, io.Writer) error,
) (files []resultFile[R]) {
	for _, file := range []resultFile[R]{{"save", save, writeJSON}, {"html", html, writeHTML}} {
		if set.Changed(file.flag) {
			files = append(files, file)
		}
	}
	return files
}

// checkResultFiles returns an error if a file cannot be written, so that this is known before anything
// is measured. taken maps the absolute path of each other file to the flag that names it.
func checkResultFiles[R any](files []resultFile[R], taken map[string]string) error {
	for _, file := range files {
		if err := results.CheckPath(file.path); err != nil {
			return fmt.Errorf("--%s: %w", file.flag, err)
		}
		full, _ := filepath.Abs(file.path) // Without a working directory, no file can be opened either.
		if other := taken[full]; other != "" {
			return fmt.Errorf("%s and --%s both name %s", other, file.flag, file.path)
		}
		taken[full] = "--" + file.flag
	}
	return nil
}

// writeResultFiles writes every file, even if one fails. A line in notes says where a file that was there has gone.
func writeResultFiles[R any](files []resultFile[R], report R, notes io.Writer) (err error) {
	var saver results.Saver
	note := func(text string) { _, _ = fmt.Fprintf(notes, "weft: %s\n", text) } // A lost note does no harm.
	for _, file := range files {
		write := func(w io.Writer) error { return file.write(report, w) }
		if bad := saver.Save(file.path, write, note); bad != nil {
			err = errors.Join(err, fmt.Errorf("--%s: %w", file.flag, bad))
		}
	}
	return err
}
