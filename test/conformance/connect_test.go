package conformance

import (
	"crypto/tls"
	"net"
	"strings"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/authtest"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

func TestNodeDialsItself(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		node := r.Open(weft.Config{})
		r.Talks(r.Join(node, node))
	})
}

func TestNodesDialEachOtherAtOnce(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		x, y := r.Open(weft.Config{}), r.Open(weft.Config{})
		lx, ly := r.Listen(x), r.Listen(y)
		for range 10 {
			var fromY *weft.Endpoint
			dialled := rig.Async(func() (err error) {
				fromY, err = y.Dial(r.Ctx, lx.Addr().String())
				return err
			})
			fromX := r.Dial(x, ly.Addr().String())
			r.OK(<-dialled)
			r.Talks(fromX, r.Accept(ly))
			r.Talks(fromY, r.Accept(lx))
		}
	})
}

func TestAddressForms(t *testing.T) {
	for _, c := range [][2]string{{"127.0.0.1", "127.0.0.1"}, {"::1", "::1"}, {"localhost", "localhost"}} {
		t.Run(c[0], func(t *testing.T) {
			rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
				l, err := r.Open(weft.Config{}).Listen(net.JoinHostPort(c[0], "0"))
				if err != nil && c[0] == "::1" {
					testproc.Skip(r, "this machine has no IPv6 loopback")
				}
				r.OK(err)
				_, port, _ := net.SplitHostPort(l.Addr().String())
				a, b := r.Dial(r.Open(weft.Config{}), net.JoinHostPort(c[1], port)), r.Accept(l)
				r.Talks(a, b)
				if a.LocalAddr().String() != b.RemoteAddr().String() {
					r.Fatalf("one side is at %v and the other sees it at %v", a.LocalAddr(), b.RemoteAddr())
				}
			})
		})
	}
}

func TestListenerCloseAbortsOnlyTheUnaccepted(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		client, l := r.Open(weft.Config{}), r.Listen(r.Open(weft.Config{}))
		a, b := r.Dial(client, l.Addr().String()), r.Accept(l)
		waiting := r.Dial(client, l.Addr().String())
		r.OK(l.Close())
		r.Fails(&r.StartRecv(waiting, rig.AnyTag, 0).Request, weft.ErrPeerLost)
		r.Talks(a, b)
	})
}

func TestEndpointMetThroughAReceiveIsClosedInGoodOrder(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		server := r.Open(weft.Config{})
		client := r.Dial(r.Open(weft.Config{}), r.Listen(server).Addr().String())
		r.Send(client, 1, 1, 8)
		reply := r.StartRecv(client, rig.AnyTag, rig.Huge)
		r.StartSend(r.Got(r.StartRecv(server, rig.AnyTag, 8), 1, 8).Peer, 2, 2, rig.Huge)
		r.OK(server.Close())
		r.Got(reply, 2, rig.Huge)
	})
}

func TestPathKeepsTheAgreedVersion(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		node := r.Open(weft.Config{})
		a, b := r.Join(node, r.Open(weft.Config{}))
		for _, p := range []weft.Path{a.Path(), b.Path()} {
			if p.Version != 2 || p.Features != 0 {
				r.Errorf("the path is %#v", p)
			}
		}
		s, err := node.Snapshot(r.Ctx)
		r.OK(err)
		if !strings.Contains(s.Endpoints[0].Path, "protocol 2") {
			r.Errorf("the snapshot's path is %s", s.Endpoints[0].Path)
		}
	})
}

func TestListenerThatIsShortOfDescriptorsSaysSoAndRecovers(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		child := testproc.Start(r, testproc.Spec{Role: rig.FewFilesRole, Env: r.Env()})
		address := child.Line()
		client := r.Open(weft.Config{HandshakeTimeout: testproc.Patience})
		dials, fewest := 200, 10
		if r.Path == "ofi" || r.Path == "verbs" {
			dials, fewest = 40, 2 // Their endpoints take more descriptors.
		}
		endpoints := make([]*weft.Endpoint, dials)
		var outcomes []<-chan error
		for i := range endpoints {
			outcomes = append(outcomes, rig.Async(func() (err error) {
				endpoints[i], err = client.Dial(r.Ctx, address)
				return err
			}))
		}
		admitted := 0
		for _, outcome := range outcomes {
			err := <-outcome
			if err == nil {
				admitted++
			} else {
				r.Is(err, weft.ErrLimit, "RLIMIT_NOFILE")
			}
		}
		child.Cue()
		if line := child.Line(); line != "true true" || admitted < fewest {
			r.Fatalf("%d got in, and whether its own dial met the limit and it has its reserve is %s", admitted, line)
		}
		for _, ep := range endpoints {
			if ep != nil {
				ep.Abort()
			}
		}
		r.Eventually("the listener serves again", func() bool {
			_, err := client.Dial(r.Ctx, address)
			return err == nil
		})
	})
}

func TestPeersWithTheSameCredentialsMeet(t *testing.T) {
	ca := authtest.NewAuthority(t)
	for name, of := range map[string]func(name string) weft.Config{
		"secret": func(string) weft.Config { return weft.Config{Secret: rig.Secret} },
		"TLS":    func(name string) weft.Config { return weft.Config{TLS: ca.Config(name)} },
		"both":   func(name string) weft.Config { return weft.Config{Secret: rig.Secret, TLS: ca.Config(name)} },
		"own verifier": func(name string) weft.Config {
			return weft.Config{TLS: rig.AdjustTLS(ca.Config(name), func(c *tls.Config) {
				c.RootCAs, c.InsecureSkipVerify, c.VerifyConnection = nil, true, func(tls.ConnectionState) error { return nil }
			})}
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
				a, b := r.Join(r.Open(of("dialler")), r.Open(of("listener")))
				r.Talks(a, b)
				for ep, peer := range map[*weft.Endpoint]string{a: "listener", b: "dialler"} {
					if c := ep.PeerCertificate(); (c == nil) != (name == "secret") || c != nil && c.Subject.CommonName != peer {
						r.Errorf("the %s's certificate is %v", peer, c)
					}
				}
			})
		})
	}
}
