// Package auth authenticates the two ends of a connection to each other, by a shared secret, by certificates,
// or by both.
//
// Each side names its kinds of credentials in the clear, and they must be the same. All else passes inside
// TLS 1.3. The dialler proves the secret first, so a caller that lacks it learns nothing to test guesses
// against.
//
// environment.go and credentials.go load the credentials. pending.go bounds the handshakes that a listener
// has pending. exchange.go runs the authentication, whose result is a Session, and cipher.go encrypts the
// data that follows.
package auth
