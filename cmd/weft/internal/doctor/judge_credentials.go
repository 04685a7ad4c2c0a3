package doctor

import (
	"crypto/x509"
	"slices"
	"strings"
	"time"

	"github.com/weftcomm/weft/internal/connect/auth"
)

func (h *host) judgeCredentials() []Finding {
	c, have := check{id: "credentials"}, h.credentials
	var kinds []string
	if have.secret {
		kinds = append(kinds, "a secret")
	}
	if len(have.chain) > 0 {
		kinds = append(kinds, "a certificate")
	}
	var all []Finding
	switch given := strings.Join(kinds, " and "); {
	case have.bad:
		return []Finding{c.saw(Unknown, "they cannot be read")}
	case given == "" && h.isOn("WEFT_INSECURE"):
		all = append(all, c.saw(Warning, "none are set, and WEFT_INSECURE lets in anyone who can reach a listener").
			cure("Give every node the same WEFT_SECRET, from %s, and unset WEFT_INSECURE.", auth.MakeSecret))
	case given == "":
		all = append(all, c.saw(Note, "none are set, so a program listens on loopback only "+
			"and admits only its own user, unless it has its own").
			cure("To reach other hosts, give every node the same WEFT_SECRET, from %s.", auth.MakeSecret))
	case have.secret && have.short:
		all = append(all, c.saw(Warning, "the secret has under %d characters, and may be guessed", advisedSecret).
			cure("Make one with %s.", auth.MakeSecret))
	case h.isOn("WEFT_ENCRYPT"):
		all = append(all, c.saw(OK, "%s; data that crosses a network is encrypted", given))
	case h.isOn("WEFT_CLEARTEXT"):
		all = append(all, c.saw(Note, "%s; data is not encrypted if the peer has WEFT_CLEARTEXT too", given))
	default:
		all = append(all, c.saw(OK, "%s; data is encrypted over TCP, and not over RDMA", given))
	}
	for _, variable := range privateFiles {
		c := check{"private-files", variable}
		switch mode, named := have.modes[variable]; {
		case !named:
		case mode&0o026 != 0:
			all = append(all, c.saw(Warning, "other users can read or change the file (mode %04o)", uint32(mode)).
				cure(`Run chmod 600 "$%s"; in Kubernetes, give the volume defaultMode 0400. Replace what others may have read.`,
					variable))
		case mode&0o040 != 0:
			all = append(all, c.saw(Note, "the file's group can read it (mode %04o)", uint32(mode)))
		default:
			all = append(all, c.saw(OK, "only its owner can read the file"))
		}
	}
	if len(have.chain) > 0 {
		all = append(all, have.judgeCertificate())
	}
	return all
}

const (
	// A certificate is about to expire when it has less than expiryWarning left, and less than its lifetime
	// divided by lifetimeDivisor.
	expiryWarning   = 30 * 24 * time.Hour
	lifetimeDivisor = 5
)

func (have credentials) judgeCertificate() Finding {
	c, own := check{id: "certificate"}, have.chain[0]
	first := slices.MinFunc(have.chain, func(a, b *x509.Certificate) int { return a.NotAfter.Compare(b.NotAfter) })
	date := func(t time.Time) string { return t.UTC().Format("2006-01-02 15:04 UTC") }
	const renew = "Renew it, and restart the programs that use it."
	switch left := first.NotAfter.Sub(have.now); {
	case left < 0 && (first == own || have.untrusted != nil):
		return c.saw(Failure, "%q expired on %s", first.Subject, date(first.NotAfter)).cure(renew)
	case have.now.Before(own.NotBefore):
		return c.saw(Failure, "%q is not valid until %s", own.Subject, date(own.NotBefore)).
			cure("Check this host's clock, which says %s.", date(have.now))
	case have.untrusted != nil:
		return c.saw(Warning, "a peer with the same WEFT_TLS_CA would refuse %q: %v", own.Subject, have.untrusted).
			cure("Have that authority issue it, for both server and client authentication, " +
				"and put any intermediates after it in WEFT_TLS_CERT.")
	case len(own.DNSNames)+len(own.IPAddresses) == 0:
		return c.saw(Warning, "%q names no host, so this side can dial but not be dialled", own.Subject).
			cure("Issue it with a subjectAltName.")
	case left < min(expiryWarning, first.NotAfter.Sub(first.NotBefore)/lifetimeDivisor):
		return c.saw(Warning, "%q expires on %s", first.Subject, date(first.NotAfter)).cure(renew)
	}
	return c.saw(OK, "%q is valid until %s", own.Subject, date(first.NotAfter))
}
