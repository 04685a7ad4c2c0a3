// Package service tests what calls, handlers and clients do as time passes. It runs on the nodes of package
// wefttest, in virtual time, so each duration is exact. test/conformance has the rest, on every path.
package service
