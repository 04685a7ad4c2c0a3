// Package host tests what depends on how a host, its network or a node is set up. It has only tests.
//
// They cover settings, credentials, admission, limits, mapped regions, slow links and black holes.
// Each names its own path, so WEFT_TEST_PATH does not concern them. Many need Linux and root.
package host
