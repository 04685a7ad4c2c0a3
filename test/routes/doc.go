// Package routes tests which verbs devices an endpoint takes, and how it sets their queue pairs up. A stand-in for
// libibverbs has eight devices, and made-up files of sysfs say where they are.
package routes
