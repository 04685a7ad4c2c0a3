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

// MaxFileSize is the most bytes of text that ReadFile takes, enough for 25,000 results or a mesh of 500 ranks.
const MaxFileSize = 128 << 20

// Stored is what a result file holds, whichever tool wrote it.
type Stored struct {
	Document

	// Mesh is set for a file of weft mesh, whose Document has no Results.
	Mesh *Mesh `json:"-"`

	// TestInfo has the settings in the "test_info" of a perftest program's file.
	TestInfo []Fact `json:"-"`
}

// ReadFile reads the JSON file of weft perf, of weft mesh, or of a perftest program, Weft's or stock. The text is
// UTF-8, or UTF-16 after a byte order mark. An error names the file.
func ReadFile(path string) (s Stored, err error) {
	f, err := os.Open(path)
	if err == nil {
		defer f.Close()
		s, err = read(f)
	}
	if named, ok := errors.AsType[*fs.PathError](err); ok {
		err = named.Err
	}
	if err != nil {
		return Stored{}, fmt.Errorf("%s: %w", Printable(path), err)
	}
	return s, nil
}

func read(r io.Reader) (Stored, error) {
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(r, unicode.BOMOverride(transform.Nop)), MaxFileSize+1))
	switch {
	case err != nil:
		return Stored{}, err
	case len(text) > MaxFileSize:
		return Stored{}, fmt.Errorf("it is larger than the limit of %d MiB", MaxFileSize>>20)
	case len(bytes.TrimSpace(text)) == 0:
		return Stored{}, errors.New("it is empty")
	}
	text = mendPerftest(text)
	var outer struct {
		Info    perftestInfo    `json:"test_info"`
		Weft    json.RawMessage `json:"weft"`
		Version json.RawMessage `json:"format_version"`
	}
	err = json.Unmarshal(text, &outer)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return Stored{}, notJSON(text, syntax)
	}
	var s Stored
	switch {
	case err != nil:
		err = explainDecodeError(err)
	case outer.Weft != nil: // One of Weft's perftest programs wrote the file.
		s, err = decodeOwn(outer.Weft)
	case outer.Info != nil && outer.Version == nil:
		s.Document, err = decodeStock(text, outer.Info)
	default:
		s, err = decodeOwn(text)
	}
	s.TestInfo = outer.Info.facts()
	return s, err
}

// decodeOwn decodes an object in one of Weft's formats. It looks at the version first, since a later one may
// have changed the other members.
func decodeOwn(text []byte) (s Stored, err error) {
	var head struct {
		Version *int            `json:"format_version"`
		Pairs   json.RawMessage `json:"pairs"`
	}
	switch err := json.Unmarshal(text, &head); {
	case err != nil:
		return s, explainDecodeError(err)
	case head.Version == nil || *head.Version < 1:
		return s, errors.New(`it is not a result file: Weft's have a "format_version" of 1 or more, ` +
			`and perftest's a "test_info"`)
	case *head.Version > FormatVersion:
		return s, fmt.Errorf("its format_version is %d, and this weft reads up to %d: use a newer weft",
			*head.Version, FormatVersion)
	case head.Pairs != nil:
		return decodeMesh(text)
	}
	s.Document, err = decodeDocument(text)
	return s, err
}

func decodeDocument(text []byte) (Document, error) {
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
	return r, r.checkFigures()
}

func (r *Result) checkFigures() error {
	for _, figure := range r.figures() {
		if v := *figure; v != nil && *v < 0 {
			return fmt.Errorf("it has the figure %v, which is below zero", *v)
		}
	}
	return nil
}
