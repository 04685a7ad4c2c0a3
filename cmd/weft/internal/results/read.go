package results

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// MaxFileSize is the most bytes of text that ReadFile takes, enough for 25,000 results.
const MaxFileSize = 128 << 20

// ReadFile reads a Document, or the JSON file of one of Weft's perftest programs, which
// holds one under "weft". The text is UTF-8, or UTF-16 after a byte order mark. An error
// names the file.
func ReadFile(path string) (d Document, err error) {
	f, err := os.Open(path)
	if err == nil {
		defer f.Close()
		d, err = read(f)
	}
	if named, ok := errors.AsType[*fs.PathError](err); ok {
		err = named.Err
	}
	if err != nil {
		return Document{}, fmt.Errorf("%s: %w", Printable(path), err)
	}
	return d, nil
}

func read(r io.Reader) (Document, error) {
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(r, unicode.BOMOverride(transform.Nop)), MaxFileSize+1))
	switch {
	case err != nil:
		return Document{}, err
	case len(text) > MaxFileSize:
		return Document{}, fmt.Errorf("it is larger than the limit of %d MiB", MaxFileSize>>20)
	case len(bytes.TrimSpace(text)) == 0:
		return Document{}, errors.New("it is empty")
	}
	text, err = findDocument(text)
	if err != nil {
		return Document{}, err
	}
	// The results are decoded one at a time, so that an error can say which it is about.
	var stored struct {
		Document
		Results []json.RawMessage `json:"results"`
	}
	if err := json.Unmarshal(text, &stored); err != nil {
		return Document{}, explainDecodeError(err)
	}
	d := stored.Document
	for i, text := range stored.Results {
		r, err := decodeResult(text)
		if err != nil {
			return Document{}, fmt.Errorf("result %d: %w", i+1, err)
		}
		d.Results = append(d.Results, r)
	}
	return d, nil
}

// findDocument returns the part of a file that is a Document of a known version. It decodes only the members
// that it needs for that, since a later version may have changed the others.
func findDocument(text []byte) ([]byte, error) {
	var outer struct {
		Weft json.RawMessage `json:"weft"`
	}
	err := json.Unmarshal(text, &outer)
	if outer.Weft != nil {
		text = outer.Weft
	} else if bytes.Contains(text[:min(len(text), 32)], []byte("test_info")) &&
		!bytes.Contains(text, []byte(`"test_info"`)) {
		return nil, errStock // Before release 24.01, perftest did not quote its keys.
	}
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return nil, notJSON(text, syntax)
	}
	var head struct {
		Version *int            `json:"format_version"`
		Stock   json.RawMessage `json:"test_info"`
		Pairs   json.RawMessage `json:"pairs"`
	}
	switch err := json.Unmarshal(text, &head); {
	case err != nil:
		return nil, explainDecodeError(err)
	case head.Version == nil && head.Stock != nil:
		return nil, errStock
	case head.Pairs != nil:
		return nil, errors.New("it is from weft mesh, " +
			"and only the results of weft perf and the perftest programs can be compared")
	case head.Version == nil || *head.Version < 1:
		return nil, errors.New(`it is not a result file of Weft's, which has a "format_version" of 1 or more`)
	case *head.Version > FormatVersion:
		return nil, fmt.Errorf("its format_version is %d, and this weft reads up to %d: use a newer weft",
			*head.Version, FormatVersion)
	}
	return text, nil
}

var errStock = errors.New(`it is from stock perftest, and has no "weft" object: ` +
	`run the test with weft, as in "weft ib_write_bw --out_json"`)

func notJSON(text []byte, syntax *json.SyntaxError) error {
	line := 1 + bytes.Count(text[:max(syntax.Offset-1, 0)], []byte("\n"))
	switch err := json.NewDecoder(bytes.NewReader(text)).Decode(new(json.RawMessage)); {
	case errors.Is(err, io.ErrUnexpectedEOF):
		return fmt.Errorf("it is cut short at line %d", line)
	case err == nil:
		return fmt.Errorf("more text follows its JSON, at line %d: a file holds one run, which --repeat can repeat", line)
	}
	return fmt.Errorf("it is not JSON: line %d: %w", line, syntax)
}

// explainDecodeError rewords an error of encoding/json, so that it does not name Go's types.
func explainDecodeError(err error) error {
	if bad, ok := errors.AsType[*time.ParseError](err); ok {
		return fmt.Errorf(`"time" is %q, and must be like "2006-01-02T15:04:05Z"`, bad.Value)
	}
	wrong, ok := errors.AsType[*json.UnmarshalTypeError](err)
	switch {
	case !ok:
		return errors.New(Printable(err.Error()))
	case wrong.Field == "":
		return fmt.Errorf("it holds a JSON %s in place of an object", wrong.Value)
	}
	return fmt.Errorf("%q cannot be a JSON %s", strings.TrimPrefix(wrong.Field, "Document."), wrong.Value)
}

func decodeResult(text []byte) (Result, error) {
	r := Result{Size: -1} // 0 is a valid size, so -1 marks a missing one.
	if err := json.Unmarshal(text, &r); err != nil {
		return r, explainDecodeError(err)
	}
	if r.Test == "" || r.Transport == "" || r.Size < 0 {
		return r, errors.New(`it needs a "test", a "transport" and a "size" of 0 or more`)
	}
	for _, figure := range r.figures() {
		if v := *figure; v != nil && *v < 0 {
			return r, fmt.Errorf("it has the figure %v, which is below zero", *v)
		}
	}
	return r, nil
}
