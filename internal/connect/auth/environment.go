package auth

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Limits on the files that the variables name.
const (
	maxSecretFile = 4 << 10
	maxPEMFile    = 4 << 20
)

// InEnv reports whether the environment gives credentials. It does not check that they are valid.
func InEnv() bool {
	return os.Getenv("WEFT_SECRET") != "" || os.Getenv("WEFT_SECRET_FILE") != "" || os.Getenv("WEFT_TLS_CERT") != ""
}

// SecretFromEnv returns WEFT_SECRET or the contents of WEFT_SECRET_FILE, without
// the white space around it. It is empty only if both variables are.
func SecretFromEnv() (string, error) {
	text, source := os.Getenv("WEFT_SECRET"), "WEFT_SECRET"
	switch inFile := os.Getenv("WEFT_SECRET_FILE") != ""; {
	case inFile && text != "":
		return "", errors.New("WEFT_SECRET and WEFT_SECRET_FILE are both set; use one")
	case inFile:
		contents, err := readFile("WEFT_SECRET_FILE", maxSecretFile)
		if err != nil {
			return "", err
		}
		text, source = string(contents), "the file of WEFT_SECRET_FILE"
	case text == "":
		return "", nil
	}
	text = strings.TrimSpace(text)
	if text == "" {
		return "", fmt.Errorf("%s is blank", source)
	}
	return text, nil
}

// TLSFromEnv returns what the WEFT_TLS_ variables describe, or nil if none is set.
func TLSFromEnv() (*tls.Config, error) {
	variables := []string{"WEFT_TLS_CERT", "WEFT_TLS_KEY", "WEFT_TLS_CA"}
	serverName := strings.TrimSpace(os.Getenv("WEFT_TLS_SERVER_NAME"))
	var missing []string
	for _, v := range variables {
		if os.Getenv(v) == "" {
			missing = append(missing, v)
		}
	}
	if len(missing) == len(variables) && serverName == "" {
		return nil, nil //nolint:nilnil // having none is no error
	} else if len(missing) > 0 {
		return nil, fmt.Errorf("some WEFT_TLS_ variables are set, and TLS also needs %s", strings.Join(missing, " and "))
	}
	chain, errChain := readFile("WEFT_TLS_CERT", maxPEMFile)
	key, errKey := readFile("WEFT_TLS_KEY", maxPEMFile)
	authorities, errAuthorities := readFile("WEFT_TLS_CA", maxPEMFile)
	if err := cmp.Or(errChain, errKey, errAuthorities); err != nil {
		return nil, err
	}
	certificate, err := tls.X509KeyPair(chain, key)
	if err != nil {
		return nil, fmt.Errorf("WEFT_TLS_CERT and WEFT_TLS_KEY: %w", err)
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(authorities) {
		return nil, errors.New("the file of WEFT_TLS_CA holds no certificate in PEM")
	}
	return &tls.Config{Certificates: []tls.Certificate{certificate}, RootCAs: pool, ServerName: serverName}, nil
}

// readFile decodes a file that has a byte-order mark, and returns any other as it is.
// It does not quote the variable, which by mistake may hold the secret or the key itself.
func readFile(variable string, most int64) ([]byte, error) {
	var contents []byte
	file, err := os.Open(os.Getenv(variable))
	if err == nil {
		defer file.Close()
		decoded := transform.NewReader(file, unicode.BOMOverride(transform.Nop))
		contents, err = io.ReadAll(io.LimitReader(decoded, most+1))
	}
	if failure, ok := errors.AsType[*os.PathError](err); ok {
		err = failure.Err
	}
	switch {
	case err != nil:
		return nil, fmt.Errorf("%s must name a file that can be read: %w", variable, err)
	case int64(len(contents)) > most:
		return nil, fmt.Errorf("the file of %s is over the limit of %d bytes", variable, most)
	}
	return contents, nil
}
