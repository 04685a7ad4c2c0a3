// This library stands in front of libfabric and holds completions back at random, so that packets arrive out
// of order, as they do over EFA's many paths. The software providers keep the order.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>
#include <stdlib.h>

// This is more than an endpoint of Weft's has under way.
#define MAX_HELD 256

// Each of these begins with a copy of an object's table of methods, which takes the place of the provider's.
// A test process opens few objects, so they are never freed.
struct fabric {
	struct fi_ops_fabric ops, *real;
};

struct domain {
	struct fi_ops_domain ops, *real;
};

struct cq {
	struct fi_ops_cq ops, *real;
	struct fi_cq_msg_entry held[MAX_HELD];
	size_t count;
	unsigned seed;
};

static ssize_t read_cq(struct fid_cq *fid, void *into, size_t room) {
	struct cq *cq = (struct cq *)fid->ops;
	ssize_t result = cq->real->read(fid, cq->held + cq->count, MAX_HELD - cq->count);
	if (result < 0 && result != -FI_EAGAIN) return result;
	if (result > 0) cq->count += result;

	size_t given = rand_r(&cq->seed) % (cq->count + 1);
	if (given > room) given = room;
	for (size_t i = 0; i < given; i++) {
		size_t chosen = rand_r(&cq->seed) % cq->count;
		((struct fi_cq_msg_entry *)into)[i] = cq->held[chosen];
		cq->held[chosen] = cq->held[--cq->count];
	}
	return given > 0 ? (ssize_t)given : -FI_EAGAIN;
}

static int open_cq(struct fid_domain *fid, struct fi_cq_attr *attr, struct fid_cq **opened, void *context) {
	if (attr->format != FI_CQ_FORMAT_MSG) return -FI_ENOSYS;
	int result = ((struct domain *)fid->ops)->real->cq_open(fid, attr, opened, context);
	if (result != 0) return result;
	struct cq *cq = malloc(sizeof *cq);
	*cq = (struct cq){.ops = *(*opened)->ops, .real = (*opened)->ops, .seed = rand()};
	cq->ops.read = read_cq;
	(*opened)->ops = &cq->ops;
	return 0;
}

static int open_domain(struct fid_fabric *fid, struct fi_info *info, struct fid_domain **opened, void *context) {
	int result = ((struct fabric *)fid->ops)->real->domain(fid, info, opened, context);
	if (result != 0) return result;
	struct domain *domain = malloc(sizeof *domain);
	*domain = (struct domain){*(*opened)->ops, (*opened)->ops};
	domain->ops.cq_open = open_cq;
	(*opened)->ops = &domain->ops;
	return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **opened, void *context) {
	__typeof__(fi_fabric) *real = dlsym(RTLD_NEXT, "fi_fabric");
	// A provider such as ofi_rxm opens the fabric beneath it through this call too, and that one keeps its order.
	static __thread int depth;
	depth++;
	int result = real(attr, opened, context);
	depth--;
	if (result != 0 || depth > 0) return result;
	struct fabric *fabric = malloc(sizeof *fabric);
	*fabric = (struct fabric){*(*opened)->ops, (*opened)->ops};
	fabric->ops.domain = open_domain;
	(*opened)->ops = &fabric->ops;
	return 0;
}
