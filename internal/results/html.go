package results

import (
	"html/template"
	"io"
)

// WriteHTML writes d as one page that needs no other file, no network and no script.
func (d Document) WriteHTML(w io.Writer) error {
	page, err := template.New("page").Parse(`<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><title>Weft on {{.Machine.Host}}</title>
<h1>Weft on {{.Machine.Host}}</h1>
<table><tr><th>Test<th>Label<th>Path<th>Bytes<th>Mean µs<th>MiB/s<th>Messages/s
{{range .Results}}<tr><td>{{.Test}}<td>{{.Label}}<td>{{.Transport}}<td>{{.Size}}<td>{{with .Latency.Mean}}{{.}}{{end}}<td>{{with .Bandwidth}}{{.}}{{end}}<td>{{with .Rate}}{{.}}{{end}}
{{end}}</table></html>
`)
	if err != nil {
		return err
	}
	return page.Execute(w, d)
}
