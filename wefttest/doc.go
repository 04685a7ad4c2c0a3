// Package wefttest has nodes in memory, for testing programs that use Weft.
//
// They are real [weft.Node] values with the real protocol, but they use no socket, descriptor or shared memory.
// [Pair] gives two connected endpoints, [Call] runs one handler, and a [Network] has any number of nodes,
// which listen and dial by address, with delays and faults. All that they hold is freed when the test ends.
//
// They work inside and outside a bubble of [testing/synctest]. Inside one, every wait is durably blocked, and
// delays and deadlines take exactly their time on the bubble's clock. An idle node sets no timer, unless it has a
// Config.Watchdog, so a deadlock is reported at once. Nodes that are made in a bubble must stay in it.
package wefttest
