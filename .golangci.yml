version: "2"
linters:
  default: standard
  enable:
    - copyloopvar
    - errname
    - errorlint
    - exhaustive
    - gocritic
    - intrange
    - lll
    - misspell
    - nilerr
    - nilnil
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usetesting
    - wastedassign
  settings:
    errcheck:
      exclude-functions:
        # Closing these has nothing to report that the caller does not know.
        - (net.Conn).Close
        - (*net.conn).Close
        - (*github.com/weftcomm/weft.Listener).Close
    exhaustive:
      default-signifies-exhaustive: true
    gocritic:
      enabled-checks:
        - initClause # No call or increment hides in the header of an if or a switch.
    lll:
      line-length: 120
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    rules:
      - linters: [errcheck]
        source: defer \w+\.Close\(\)
formatters:
  enable:
    - gofmt
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
