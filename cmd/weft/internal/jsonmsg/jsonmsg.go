// Package jsonmsg sends and receives JSON records, each as one tagged message. The control
// protocols of weft perf and weft mesh are made of these.
package jsonmsg

import (
	"context"
	"encoding/json"
	"errors"

	"github.com/weftcomm/weft"
)

// ErrMalformed means that a message arrived, but is not JSON of the record's type.
var ErrMalformed = errors.New("the message is not a JSON record")

// Send sends record with the tag.
func Send(ctx context.Context, ep *weft.Endpoint, tag weft.Tag, record any) error {
	body, err := json.Marshal(record)
	if err != nil {
		return err
	}
	return ep.Send(ctx, tag, weft.Bytes(body))
}

// Recv receives a matching message into buf, decodes it into record, and returns its tag.
// A message that is longer than buf is an error.
func Recv(ctx context.Context, ep *weft.Endpoint, match weft.Match, buf []byte, record any) (weft.Tag, error) {
	st, err := ep.RecvMatch(ctx, match, weft.Bytes(buf))
	if err == nil && json.Unmarshal(buf[:st.Len], record) != nil {
		err = ErrMalformed
	}
	return st.Tag, err
}
