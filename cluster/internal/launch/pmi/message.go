package pmi

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
)

// maxLine bounds a line from the server, including its newline.
const maxLine = 4096

// message is one line's fields, such as those of "cmd=get_result rc=0 value=x".
type message map[string]string

// parse passes over words without "=", which servers leave in their explanations.
// Its errors quote nothing, since a line may hold a secret.
func parse(line string) (message, error) {
	if strings.ContainsFunc(line, func(r rune) bool { return r < ' ' || r > '~' }) {
		return nil, errors.New("the launcher sent a line that is not printable ASCII")
	}
	m := message{}
	for word := range strings.FieldsSeq(line) {
		if key, value, ok := strings.Cut(word, "="); ok {
			if _, twice := m[key]; twice {
				return nil, errors.New("the launcher sent a line that has a field twice")
			}
			m[key] = value
		}
	}
	if m["cmd"] == "" {
		return nil, errors.New("the launcher sent a line with no command")
	}
	return m, nil
}

// refusal returns nil if the message reports success. Slurm says that in "info" for the
// name service, and some replies say nothing.
func (m message) refusal() error {
	for _, field := range [][2]string{{"rc", "0"}, {"info", "ok"}} {
		if got, ok := m[field[0]]; ok && got != field[1] {
			detail := fmt.Sprintf("%s=%.16s %.64s", field[0], got, m["msg"])
			return fmt.Errorf("%w: %s", ErrRefused, strings.TrimSpace(detail))
		}
	}
	return nil
}

func (m message) number(key string) (int, error) {
	n, err := strconv.ParseUint(m[key], 10, 31)
	if err != nil {
		return 0, fmt.Errorf("the launcher gave %s as %.32q, which is no count", key, m[key])
	}
	return int(n), nil
}
