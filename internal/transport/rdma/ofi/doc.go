// Package ofi carries packets over a reliable-datagram provider of libfabric, such as
// AWS's EFA. It needs no order, tags or one-sided access of the provider.
package ofi
