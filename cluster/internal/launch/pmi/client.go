// Package pmi is a client of version 1 of the PMI wire protocol, which MPICH's mpiexec and
// Slurm's pmi2 plugin both serve.
package pmi

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
)

// ErrRefused is the cause when the launcher answers no, as for a key that it does not have.
var ErrRefused = errors.New("the launcher refused")

const (
	// Slurm and MPICH take requests of 1,024 bytes in all, whatever limits they announce.
	maxValue   = 512
	maxJobName = 256

	// minValue is the lowest limit on values that a launcher may have. It bounds the pieces that a caller
	// needs.
	minValue = 16
)

// Client is a session with a launcher. It takes one call at a time. Keys, names and values
// are printable ASCII with no space or "=".
type Client struct {
	conn             *conn
	job              string
	maxKey, maxValue int
}

// NewClient takes over a socket. The caller goes on with Init, and ends with Close.
func NewClient(socket net.Conn) *Client { return &Client{conn: newConn(socket)} }

// Introduce identifies the process to the launcher, and returns its rank and the job's size. It comes before
// Init, on a connection that the process has dialled.
func (c *Client) Introduce(ctx context.Context, id int) (rank, size int, err error) {
	if _, err := c.conn.call(ctx, "initack", "pmiid="+strconv.Itoa(id), "initack"); err != nil {
		return 0, 0, err
	}
	var debug int
	for _, setting := range []struct {
		key string
		at  *int
	}{{"size", &size}, {"rank", &rank}, {"debug", &debug}} {
		m, err := c.conn.await(ctx, "set")
		if err == nil {
			*setting.at, err = m.number(setting.key)
		}
		if err != nil {
			return 0, 0, fmt.Errorf("initack: %w", err)
		}
	}
	return rank, size, nil
}

// Init agrees on the version, and learns the launcher's limits and the job's name.
func (c *Client) Init(ctx context.Context) error {
	m, err := c.conn.call(ctx, "init", "pmi_version=1 pmi_subversion=1", "response_to_init")
	if err != nil {
		return err
	}
	if m["pmi_version"] != "1" {
		return fmt.Errorf("the launcher speaks version %.16q, not 1", m["pmi_version"])
	}
	m, err = c.conn.call(ctx, "get_maxes", "", "maxes")
	if err != nil {
		return err
	}
	c.maxKey, err = m.number("keylen_max")
	if err != nil {
		return err
	}
	c.maxValue, err = m.number("vallen_max")
	if err != nil {
		return err
	}
	// Both limits count a C string's final zero.
	c.maxKey, c.maxValue = c.maxKey-1, min(c.maxValue-1, maxValue)
	if c.maxValue < minValue {
		return fmt.Errorf("the launcher's vallen_max is %s, and must be above %d", m["vallen_max"], minValue)
	}
	m, err = c.conn.call(ctx, "get_my_kvsname", "", "my_kvsname")
	if err != nil {
		return err
	}
	c.job = m["kvsname"]
	if c.job == "" || len(c.job) > maxJobName {
		return fmt.Errorf("the launcher's kvsname has %d bytes, and must have 1 to %d", len(c.job), maxJobName)
	}
	return nil
}

// MaxValue is the length of the longest value that Put takes.
func (c *Client) MaxValue() int { return c.maxValue }

// Put stores a value that the job's ranks can get after the next barrier.
func (c *Client) Put(ctx context.Context, key, value string) error {
	if len(key) > c.maxKey || len(value) > c.maxValue {
		const format = "put: a key of %d bytes and a value of %d are past the launcher's limits of %d and %d"
		return fmt.Errorf(format, len(key), len(value), c.maxKey, c.maxValue)
	}
	_, err := c.conn.call(ctx, "put", "kvsname="+c.job+" key="+key+" value="+value, "put_result")
	return err
}

// Get returns a value that a rank or the launcher has stored.
func (c *Client) Get(ctx context.Context, key string) (string, error) {
	if len(key) > c.maxKey {
		return "", fmt.Errorf("get: %w keys of more than %d bytes", ErrRefused, c.maxKey)
	}
	m, err := c.conn.call(ctx, "get", "kvsname="+c.job+" key="+key, "get_result")
	return m["value"], err
}

// EnterBarrier does not wait for the other ranks. Other calls may come before AwaitBarrier.
func (c *Client) EnterBarrier(ctx context.Context) error {
	if err := c.conn.send(ctx, "barrier_in"); err != nil {
		return fmt.Errorf("barrier_in: %w", err)
	}
	c.conn.inBarrier = true
	return nil
}

// AwaitBarrier returns when every rank has entered. It may be called again if the context ends.
func (c *Client) AwaitBarrier(ctx context.Context) error {
	if !c.conn.inBarrier {
		return nil
	}
	if _, err := c.conn.await(ctx, "barrier_out"); err != nil {
		return fmt.Errorf("barrier_in: %w", err)
	}
	return nil
}

// Publish stores a value of up to 255 bytes that Lookup sees with no barrier. It is not for
// secrets: mpiexec may hand it to a name server that other jobs share.
func (c *Client) Publish(ctx context.Context, name, value string) error {
	_, err := c.conn.call(ctx, "publish_name", "service="+name+"."+c.job+" port="+value, "publish_result")
	return err
}

// Lookup returns what a rank of this job has published.
func (c *Client) Lookup(ctx context.Context, name string) (string, error) {
	m, err := c.conn.call(ctx, "lookup_name", "service="+name+"."+c.job, "lookup_result")
	return m["port"], err
}

// Finalize ends the session in order, so that the launcher does not take this rank's exit for a failure of
// PMI.
func (c *Client) Finalize(ctx context.Context) error {
	_, err := c.conn.call(ctx, "finalize", "", "finalize_ack")
	return err
}

// Close closes the socket. It is called once.
func (c *Client) Close() { c.conn.close() }
