// Package hosts tests the verbs transport between two hosts. It has only tests.
//
// They run on the first host, and start this same binary, at the same path, on the second. scripts/test-rdma.sh
// runs them between two emulated hosts, and bench/rdma.sh between two that have cards. A test that cannot run on the
// hosts that it is given skips, and says why.
//
//	WEFT_TEST_PEER        the second host's name or address, without which every test skips
//	WEFT_TEST_SSH         the program that runs a command there, with its flags; default ssh
//	WEFT_TEST_DISRUPTIVE  permits the tests that reconfigure ports, and then restore them
//	WEFT_TEST_VM          says that the hosts are the guests of scripts/rdma-vm --two
//
// Both hosts get the first's settings for verbs, such as WEFT_DEVICES.
package hosts
