// The real libibverbs, with what soft-RoCE lacks laid over it. It needs the simulated
// CUDA driver. WEFT_TEST_CARD lists, at each call, what the device is to have: "dma-buf",
// "peer-memory", "relaxed", "global-atomics" and "no-srq". It has the first and third by default.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(name) *)dlsym(dlopen("libibverbs.so.1", RTLD_NOW), #name))

static int has(const char *feature) { return !!strstr(getenv("WEFT_TEST_CARD") ?: "dma-buf relaxed", feature); }

static long relaxed;

// card_relaxed counts the registrations of more than a page that have asked for relaxed ordering.
long card_relaxed(void) { return relaxed; }

static long holding, held;

// While card_hold's argument is not 0, a registration of at least that many bytes does not return.
// card_held counts those that wait.
long card_hold(long size) { return __atomic_exchange_n(&holding, size, __ATOMIC_SEQ_CST); }
long card_held(void) { return __atomic_load_n(&held, __ATOMIC_SEQ_CST); }

static void hold(size_t n) {
	size_t size;
	while ((size = __atomic_load_n(&holding, __ATOMIC_SEQ_CST)) && n >= size) {
		__atomic_add_fetch(&held, 1, __ATOMIC_SEQ_CST);
		usleep(1000);
		__atomic_sub_fetch(&held, 1, __ATOMIC_SEQ_CST);
	}
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *p, size_t n, uint64_t iova, unsigned access) {
	void *cuda = dlopen(getenv("WEFT_TEST_LIBCUDA"), RTLD_NOW);
	void *(*bytes_at)(void *, size_t) = dlsym(cuda, "simulated_bytes");
	hold(n);
	if (access & IBV_ACCESS_RELAXED_ORDERING) {
		if (!has("relaxed")) return errno = EOPNOTSUPP, NULL;
		__atomic_add_fetch(&relaxed, n > 4096, __ATOMIC_RELAXED);
	}
	return REAL(ibv_reg_mr_iova2)(pd, has("peer-memory") ? bytes_at(p, n) ?: p : p, n, iova, access);
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t n, uint64_t iova, int fd, int access) {
	if (!has("dma-buf")) return REAL(ibv_reg_dmabuf_mr)(pd, offset, n, iova, fd, access);
	if ((offset ^ iova) % getpagesize()) return errno = EINVAL, NULL;
	char *pages = mmap(0, offset + n, PROT_READ | PROT_WRITE, MAP_SHARED, fd, lseek(fd, 0, SEEK_CUR));
	struct ibv_mr *mr = ibv_reg_mr_iova2(pd, pages + offset, n, iova, access);
	munmap(pages, offset + n); // the registration keeps them
	return mr;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init) {
	if (has("no-srq")) return errno = EOPNOTSUPP, NULL;
	return REAL(ibv_create_srq)(pd, init);
}

int ibv_query_device(struct ibv_context *c, struct ibv_device_attr *attr) {
	int err = REAL(ibv_query_device)(c, attr);
	if (has("global-atomics")) attr->atomic_cap = IBV_ATOMIC_GLOB;
	return err;
}
