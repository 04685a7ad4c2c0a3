// A library that opens one descriptor of each kind, none with close-on-exec.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

// open_all returns how many descriptors it has put in fd.
int open_all(int *fd) {
	int n = 0;
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	socklen_t size = sizeof address;
	int door = fd[n++] = socket(AF_UNIX, SOCK_STREAM, 0);
	bind(door, (void *)&address, sizeof address.sun_family); // The kernel picks a name.
	listen(door, 2);
	getsockname(door, (void *)&address, &size);
	for (int i = 0; i < 2; i++) {
		fd[n] = socket(AF_UNIX, SOCK_STREAM, 0);
		if (connect(fd[n++], (void *)&address, size)) return 0;
	}
	fd[n++] = accept(door, 0, 0);
	fd[n++] = accept4(door, 0, 0, SOCK_NONBLOCK);
	fd[n++] = epoll_create(1);
	fd[n++] = epoll_create1(0);
	fd[n++] = eventfd(0, 0);
	fd[n++] = open("/dev/null", O_RDONLY);
	fd[n++] = open64("/dev/null", O_RDONLY);
	fd[n++] = fileno(fopen("/dev/null", "r"));
	fd[n++] = fileno(fopen64("/dev/null", "r"));
	if (socketpair(AF_UNIX, SOCK_STREAM, 0, fd + n) || pipe(fd + n + 2) || pipe2(fd + n + 4, 0)) return 0;
	return n + 6;
}

// The copy keeps the compiler from making this a jump.
char *look_up(const char *name) {
	char *volatile value = getenv(name);
	return value;
}
