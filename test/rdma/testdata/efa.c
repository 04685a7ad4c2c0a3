// This library stands in front of libfabric, and gives the provider that FI_PROVIDER selects the documented limits
// of EFA's. It has 32 devices of 256 endpoints each, and the registration modes LOCAL, VIRT_ADDR, ALLOCATED, PROV_KEY
// and HMEM. It begins sends, reads and writes in a random order. It aborts where EFA's provider would, on an error
// with no event queue, and also on any breach of those modes, on fi_av_remove, and on an emulated read or write.
// After a send has failed, no message of that endpoint's reaches that peer. GPU memory is the simulated CUDA driver's.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DEVICES 32
#define MAX_ENDPOINTS 256
#define MAX_AVS 16
#define MAX_HELD 256
#define MODES (FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY)

// These are from later versions of libfabric than the headers may be.
#define BY_DMABUF (1ULL << 40)
#define EMULATED_READ (-(0xefa << 16) + 1)
struct dmabuf {
	int fd;
	uint64_t offset;
	size_t len;
	char *base;
};

#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))
#define LOAD(word) __atomic_load_n(&(word), __ATOMIC_SEQ_CST)
#define ADD(word, n) __atomic_add_fetch(&(word), n, __ATOMIC_SEQ_CST)

static void require(bool good, const char *otherwise) {
	if (good) return;
	fprintf(stderr, "efa.c: %s\n", otherwise);
	abort();
}

// A test reads and sets these through efa_get and efa_set. The masks have a bit for each device.
enum {
	DOWN,          // This is a mask of the devices that send nothing.
	BULK_DOWN,     // So is this, but only for their endpoints that have FI_RMA.
	FAILING,       // This is a mask of the devices whose sends fail.
	FULL,          // This is a mask of the devices that have no endpoint left.
	DEVICE_RDMA,   // New endpoints claim that their device does reads (1) and writes (2). WEFT_TEST_EFA_RDMA sets it.
	BAD_PACKETS,   // This many errors that belong to no operation are yet to happen.
	EVENTS_READ,   // This many such errors have been read.
	CLOSED,        // This many endpoints have been closed.
	DMABUFS,       // This many registrations have been by dma-buf.
	DEEPEST_QUEUE, // No endpoint has asked for a deeper queue.
	ENDPOINTS,     // This is the first of the counts of each device's open endpoints.
	STATES = ENDPOINTS + DEVICES
};
static long state[STATES];
long efa_get(long which) { return LOAD(state[which]); }
long efa_set(long which, long value) { return __atomic_exchange_n(&state[which], value, __ATOMIC_SEQ_CST); }

__attribute__((constructor)) static void start(void) { state[DEVICE_RDMA] = atoi(getenv("WEFT_TEST_EFA_RDMA") ?: "0"); }

// Each of these begins with a copy of an object's table of methods, which takes the place of the provider's.
// A test process opens few objects, so they are never freed.
struct fabric {
	struct fi_ops_fabric ops, *real;
};

struct eq {
	struct fi_ops_eq ops, *real;
	int errors;
};

struct cq {
	struct fi_ops_cq ops, *real;
	struct endpoint *endpoint;
};

// This is an operation that has been taken, and not yet given to the provider.
struct held {
	enum { SEND, READ = 1, WRITE = 2 } kind;
	struct iovec local;
	void *desc, *context;
	fi_addr_t peer;
	uint64_t tag, flags;
	struct fi_rma_iov remote;
};

struct endpoint {
	struct fi_ops ops, *real;
	struct fi_ops_ep ep, *real_ep;
	struct fi_ops_tagged tagged, *real_tagged;
	struct fi_ops_rma rma, *real_rma;
	struct fid_ep *fid;
	struct domain *domain;
	struct cq *cq;
	struct eq *eq;
	struct held *held;
	size_t count;
	unsigned seed;
	void *failed;          // This is the context of a failed send that has yet to be reported.
	long device_rdma;      // This is what DEVICE_RDMA was when the endpoint was opened.
	fi_addr_t out_of_step; // This is the peer of the last such send.
};

// A domain stands in front of one of the provider's for each endpoint, since tcp cannot safely open another endpoint
// in a domain in which one has been closed. That begins with the address vector, and ends with it.
struct domain {
	struct fid_domain fid;
	struct fid_fabric *fabric;
	int device;
	uint64_t caps;
	long keys;
	struct av *avs[MAX_AVS], *newest;
	struct region *exposed;
};

struct av {
	struct fi_ops ops, *real;
	struct domain *domain;
	struct fid_domain *real_domain;
	int index;
	struct fi_ops_av methods;
};

struct region {
	struct fid_mr fid, *real[MAX_AVS];
	struct domain *domain;
	struct region *next;
	char *base, *bytes; // These differ for a GPU's memory.
	size_t len;
	uint64_t access;
	bool closed;
};

// This lock guards each domain's avs and exposed.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// These are the provider's own offers, without FI_RMA and with it. A lock of the caller's guards them.
static struct fi_info *offers[2];

static struct fi_info *real_offer(uint64_t caps) { return offers[!!(caps & FI_RMA)]; }

static struct endpoint *endpoint_of(struct fid *fid) { return (struct endpoint *)fid->ops; }

static void expose(struct region *r, struct av *av) {
	int result = fi_mr_reg(av->real_domain, r->bytes, r->len, r->access, 0, r->fid.key, 0, &r->real[av->index], NULL);
	require(result == 0, "the provider refuses a registration");
}

static void hide(struct region *r, int index) {
	if (r->real[index]) fi_close(&r->real[index]->fid);
	r->real[index] = NULL;
}

static int close_region(struct fid *fid) {
	struct region *r = (struct region *)fid, **at = &r->domain->exposed;
	__atomic_store_n(&r->closed, true, __ATOMIC_SEQ_CST);
	pthread_mutex_lock(&lock);
	for (int i = 0; i < MAX_AVS; i++) hide(r, i);
	while (*at && *at != r) at = &(*at)->next;
	if (*at) *at = r->next;
	pthread_mutex_unlock(&lock);
	return 0;
}

// A key holds its region's address, from which the side that uses it finds the offset that the provider wants.
#define KEY_SHIFT 15

static int register_region(struct fid *fid, const struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **made) {
	static struct fi_ops ops = {.size = sizeof ops, .close = close_region};
	struct domain *d = (struct domain *)fid;
	struct region r = {.domain = d, .access = attr->access};
	if (flags & BY_DMABUF) {
		const struct dmabuf *file = (const void *)attr->mr_iov;
		r.base = file->base + file->offset, r.len = file->len;
		ADD(state[DMABUFS], 1);
	} else {
		r.base = attr->mr_iov->iov_base, r.len = attr->mr_iov->iov_len;
	}
	r.bytes = r.base;
	if (attr->iface == FI_HMEM_CUDA) {
		require(d->caps & FI_HMEM, "GPU memory in a domain without FI_HMEM");
		char *(*bytes_at)(void *, size_t) = dlsym(dlopen(getenv("WEFT_TEST_LIBCUDA"), RTLD_NOW), "simulated_bytes");
		if (!(r.bytes = bytes_at(r.base, r.len))) return -FI_EFAULT;
	}
	struct region *kept = memcpy(malloc(sizeof r), &r, sizeof r);
	kept->fid = (struct fid_mr){.fid = {.fclass = FI_CLASS_MR, .ops = &ops}, .mem_desc = kept};
	*made = &kept->fid;
	if (!(r.access & (FI_REMOTE_READ | FI_REMOTE_WRITE))) return 0;
	pthread_mutex_lock(&lock);
	kept->fid.key = (uint64_t)r.base << KEY_SHIFT | ++d->keys % (1 << KEY_SHIFT);
	kept->next = d->exposed, d->exposed = kept;
	for (int i = 0; i < MAX_AVS; i++) {
		if (d->avs[i]) expose(kept, d->avs[i]);
	}
	pthread_mutex_unlock(&lock);
	return 0;
}

// translate checks a buffer against its descriptor, and returns the buffer as the provider must be given it.
static struct iovec translate(struct endpoint *e, const struct iovec *iov, struct region *r, uint64_t access) {
	require(r && r->domain == e->domain && !LOAD(r->closed), "a buffer with no registration in its domain");
	size_t offset = (char *)iov->iov_base - r->base;
	require(offset <= r->len && iov->iov_len <= r->len - offset, "a buffer outside its registration");
	require(r->access & access, "a registration without the access that its operation needs");
	return (struct iovec){r->bytes + offset, iov->iov_len};
}

static ssize_t hold(struct fid_ep *fid, struct held op, uint64_t access) {
	struct endpoint *e = endpoint_of(&fid->fid);
	translate(e, &op.local, op.desc, access);
	require(op.kind == SEND || e->device_rdma & op.kind, "an emulated access, on whose key the peer's provider may crash");
	if (e->count == MAX_HELD) return -FI_EAGAIN;
	e->held[e->count++] = op;
	return 0;
}

static ssize_t send_tagged(struct fid_ep *fid, const struct fi_msg_tagged *m, uint64_t flags) {
	return hold(fid, (struct held){SEND, *m->msg_iov, *m->desc, m->context, m->addr, m->tag, flags}, FI_SEND);
}

static ssize_t read_remote(struct fid_ep *fid, const struct fi_msg_rma *m, uint64_t flags) {
	return hold(fid, (struct held){READ, *m->msg_iov, *m->desc, m->context, m->addr, 0, flags, *m->rma_iov}, FI_READ);
}

static ssize_t write_remote(struct fid_ep *fid, const struct fi_msg_rma *m, uint64_t flags) {
	return hold(fid, (struct held){WRITE, *m->msg_iov, *m->desc, m->context, m->addr, 0, flags, *m->rma_iov}, FI_WRITE);
}

static ssize_t receive_tagged(struct fid_ep *fid, const struct fi_msg_tagged *m, uint64_t flags) {
	struct endpoint *e = endpoint_of(&fid->fid);
	struct iovec local = translate(e, m->msg_iov, *m->desc, FI_RECV);
	struct fi_msg_tagged plain = *m;
	plain.msg_iov = &local, plain.desc = NULL;
	return e->real_tagged->recvmsg(fid, &plain, flags);
}

static ssize_t begin(struct endpoint *e, struct held op) {
	struct iovec local = translate(e, &op.local, op.desc, ~0ULL);
	if (op.kind == SEND && LOAD(state[FAILING]) >> e->domain->device & 1) {
		if (e->failed) return -FI_EAGAIN;
		e->failed = op.context, e->out_of_step = op.peer;
		return 0;
	}
	if (op.kind == SEND) {
		if (op.peer == e->out_of_step) op.tag ^= 1ULL << 40; // The peer drops a message with an unknown tag.
		struct fi_msg_tagged m = {&local, NULL, 1, op.peer, op.tag, 0, op.context};
		return e->real_tagged->sendmsg(e->fid, &m, op.flags);
	}
	op.remote.addr -= op.remote.key >> KEY_SHIFT;
	struct fi_msg_rma m = {&local, NULL, 1, op.peer, &op.remote, 1, op.context};
	return (op.kind == READ ? e->real_rma->readmsg : e->real_rma->writemsg)(e->fid, &m, op.flags);
}

// begin_some gives the provider a random choice of the operations that are held. One that it refuses stays so.
static void begin_some(struct endpoint *e) {
	long down = LOAD(state[DOWN]) | (e->domain->caps & FI_RMA ? LOAD(state[BULK_DOWN]) : 0);
	if (down >> e->domain->device & 1) return;
	for (size_t n = e->count ? 1 + rand_r(&e->seed) % e->count : 0; n > 0; n--) {
		size_t chosen = rand_r(&e->seed) % e->count;
		if (begin(e, e->held[chosen]) == 0) e->held[chosen] = e->held[--e->count];
	}
}

static ssize_t read_cq(struct fid_cq *fid, void *into, size_t room) {
	struct cq *cq = (struct cq *)fid->ops;
	struct endpoint *e = cq->endpoint;
	long bad = LOAD(state[BAD_PACKETS]);
	if (e && bad > 0 && __sync_bool_compare_and_swap(&state[BAD_PACKETS], bad, bad - 1)) {
		require(e->eq, "an error that belongs to no operation, and no event queue");
		e->eq->errors++;
	}
	if (e) begin_some(e);
	return e && e->failed ? -FI_EAVAIL : cq->real->read(fid, into, room);
}

static ssize_t read_cq_error(struct fid_cq *fid, struct fi_cq_err_entry *into, uint64_t flags) {
	struct cq *cq = (struct cq *)fid->ops;
	struct endpoint *e = cq->endpoint;
	if (!e || !e->failed) return cq->real->readerr(fid, into, flags);
	into->op_context = e->failed, into->err = into->prov_errno = FI_EIO;
	e->failed = NULL;
	return 1;
}

static ssize_t read_eq(struct fid_eq *fid, uint32_t *event, void *into, size_t room, uint64_t flags) {
	struct eq *eq = (struct eq *)fid->ops;
	return eq->errors > 0 ? -FI_EAVAIL : eq->real->read(fid, event, into, room, flags);
}

static ssize_t read_eq_error(struct fid_eq *fid, struct fi_eq_err_entry *into, uint64_t flags) {
	struct eq *eq = (struct eq *)fid->ops;
	if (eq->errors == 0) return eq->real->readerr(fid, into, flags);
	eq->errors--;
	ADD(state[EVENTS_READ], 1);
	*into = (struct fi_eq_err_entry){.err = FI_EIO, .prov_errno = FI_EIO};
	return sizeof *into;
}

static int bind_endpoint(struct fid *fid, struct fid *to, uint64_t flags) {
	struct endpoint *e = endpoint_of(fid);
	if (to->fclass == FI_CLASS_EQ) e->eq = (struct eq *)((struct fid_eq *)to)->ops;
	if (to->fclass == FI_CLASS_CQ) (e->cq = (struct cq *)((struct fid_cq *)to)->ops)->endpoint = e;
	return e->real->bind(fid, to, flags);
}

static int close_endpoint(struct fid *fid) {
	struct endpoint *e = endpoint_of(fid);
	if (e->cq) e->cq->endpoint = NULL;
	free(e->held);
	int result = e->real->close(fid);
	ADD(state[ENDPOINTS + e->domain->device], -1);
	ADD(state[CLOSED], 1);
	return result;
}

static int get_option(struct fid *fid, int level, int name, void *value, size_t *size) {
	if (name != EMULATED_READ && name != EMULATED_READ + 1) return -FI_ENOPROTOOPT;
	*(bool *)value = !(endpoint_of(fid)->device_rdma >> (name - EMULATED_READ) & 1);
	return 0;
}

// After efa_need_cuda(1), new endpoints cannot do without CUDA's calls, as on a host with no GPUDirect.
#define CUDA_API_PERMITTED 10
static bool needs_cuda;
void efa_need_cuda(long needs) { __atomic_store_n(&needs_cuda, needs, __ATOMIC_SEQ_CST); }

static int set_option(struct fid *fid, int level, int name, const void *value, size_t size) {
	if (name != CUDA_API_PERMITTED || size != sizeof(bool)) return -FI_ENOPROTOOPT;
	return LOAD(needs_cuda) && !*(const bool *)value ? -FI_EOPNOTSUPP : 0;
}

static int open_endpoint(struct fid_domain *fid, struct fi_info *info, struct fid_ep **opened, void *context) {
	struct domain *d = (struct domain *)fid;
	long deepest = info->tx_attr->size > info->rx_attr->size ? info->tx_attr->size : info->rx_attr->size;
	if (deepest > LOAD(state[DEEPEST_QUEUE])) efa_set(DEEPEST_QUEUE, deepest);
	bool full = ADD(state[ENDPOINTS + d->device], 1) > MAX_ENDPOINTS || LOAD(state[FULL]) >> d->device & 1;
	int result = full ? -FI_ENOMEM : fi_endpoint(d->newest->real_domain, real_offer(info->caps), opened, context);
	if (result != 0) return ADD(state[ENDPOINTS + d->device], -1), result;
	struct fid_ep *ep = *opened;
	struct endpoint *e = malloc(sizeof *e);
	*e = (struct endpoint){
		*ep->fid.ops, ep->fid.ops, *ep->ops, ep->ops, *ep->tagged, ep->tagged, *ep->rma, ep->rma, ep, d,
		.held = malloc(MAX_HELD * sizeof *e->held), .seed = rand(), .out_of_step = FI_ADDR_NOTAVAIL,
		.device_rdma = LOAD(state[DEVICE_RDMA]),
	};
	e->ops.bind = bind_endpoint, e->ops.close = close_endpoint, e->ep.getopt = get_option;
	e->tagged.sendmsg = send_tagged, e->tagged.recvmsg = receive_tagged;
	e->rma.readmsg = read_remote, e->rma.writemsg = write_remote;
	e->ep.setopt = set_option;
	ep->fid.ops = &e->ops, ep->ops = &e->ep, ep->tagged = &e->tagged, ep->rma = &e->rma;
	return 0;
}

static int open_cq(struct fid_domain *fid, struct fi_cq_attr *attr, struct fid_cq **opened, void *context) {
	int result = fi_cq_open(((struct domain *)fid)->newest->real_domain, attr, opened, context);
	if (result != 0) return result;
	struct cq *cq = malloc(sizeof *cq);
	*cq = (struct cq){*(*opened)->ops, (*opened)->ops};
	cq->ops.read = read_cq, cq->ops.readerr = read_cq_error;
	(*opened)->ops = &cq->ops;
	return 0;
}

static int open_eq(struct fid_fabric *fid, struct fi_eq_attr *attr, struct fid_eq **opened, void *context) {
	int result = ((struct fabric *)fid->ops)->real->eq_open(fid, attr, opened, context);
	if (result != 0) return result;
	struct eq *eq = malloc(sizeof *eq);
	*eq = (struct eq){*(*opened)->ops, (*opened)->ops};
	eq->ops.read = read_eq, eq->ops.readerr = read_eq_error;
	(*opened)->ops = &eq->ops;
	return 0;
}

static int close_av(struct fid *fid) {
	struct av *av = (struct av *)fid->ops;
	int result = av->real->close(fid);
	pthread_mutex_lock(&lock);
	for (struct region *r = av->domain->exposed; r; r = r->next) hide(r, av->index);
	av->domain->avs[av->index] = NULL;
	pthread_mutex_unlock(&lock);
	return result ?: fi_close(&av->real_domain->fid);
}

static int remove_address(struct fid_av *fid, fi_addr_t *peers, size_t count, uint64_t flags) {
	require(false, "fi_av_remove, which discards the numbers of messages on one side only");
	return 0;
}

static int open_av(struct fid_domain *fid, struct fi_av_attr *attr, struct fid_av **opened, void *context) {
	struct domain *d = (struct domain *)fid;
	struct fid_domain *real;
	int result = ((struct fabric *)d->fabric->ops)->real->domain(d->fabric, real_offer(d->caps), &real, NULL);
	if (result != 0) return result;
	if ((result = fi_av_open(real, attr, opened, context)) != 0) return fi_close(&real->fid), result;
	struct av *av = d->newest = malloc(sizeof *av);
	*av = (struct av){*(*opened)->fid.ops, (*opened)->fid.ops, d, real};
	av->ops.close = close_av;
	av->methods = *(*opened)->ops, av->methods.remove = remove_address;
	(*opened)->fid.ops = &av->ops, (*opened)->ops = &av->methods;
	pthread_mutex_lock(&lock);
	while (d->avs[av->index]) require(++av->index < MAX_AVS, "too many address vectors in a domain");
	d->avs[av->index] = av;
	for (struct region *r = d->exposed; r; r = r->next) expose(r, av);
	pthread_mutex_unlock(&lock);
	return 0;
}

static int close_domain(struct fid *fid) {
	require(!((struct domain *)fid)->exposed, "a domain is closed before its regions");
	return 0;
}

static int open_domain(struct fid_fabric *fid, struct fi_info *info, struct fid_domain **opened, void *context) {
	static struct fi_ops base = {.size = sizeof base, .close = close_domain};
	static struct fi_ops_domain ops = {sizeof ops, .av_open = open_av, .cq_open = open_cq, .endpoint = open_endpoint};
	static struct fi_ops_mr mr = {.size = sizeof mr, .regattr = register_region};
	struct domain d = {{{FI_CLASS_DOMAIN, context, &base}, &ops, &mr}, fid, .caps = info->caps};
	require(sscanf(info->domain_attr->name, "efa_%d", &d.device) == 1, "a domain that was not offered");
	require(!(info->caps & FI_LOCAL_COMM), "the provider's own shared memory is on, which handles signals");
	require(info->domain_attr->mr_mode & FI_MR_LOCAL, "the provider's MR cache is on, which hooks the allocator");
	*opened = memcpy(malloc(sizeof d), &d, sizeof d);
	return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **opened, void *context) {
	// A provider such as ofi_rxm opens the fabric beneath it through this call too.
	if (strcmp(attr->prov_name, "efa") != 0) return REAL(fi_fabric)(attr, opened, context);
	int result = REAL(fi_fabric)(offers[0]->fabric_attr, opened, context);
	if (result != 0) return result;
	struct fabric *fabric = malloc(sizeof *fabric);
	*fabric = (struct fabric){*(*opened)->ops, (*opened)->ops};
	fabric->ops.domain = open_domain, fabric->ops.eq_open = open_eq;
	(*opened)->ops = &fabric->ops;
	return 0;
}

uint32_t fi_version(void) { return FI_VERSION(1, 22); }

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
	struct fi_info **list) {
	if (!hints || hints->ep_attr->type != FI_EP_RDM) return REAL(fi_getinfo)(version, node, service, flags, hints, list);
	int modes = MODES | (hints->caps & FI_HMEM ? FI_MR_HMEM : 0);
	if ((hints->domain_attr->mr_mode & modes) != modes) return -FI_ENODATA;

	struct fi_info *plain = fi_dupinfo(hints), **real = &offers[!!(hints->caps & FI_RMA)];
	plain->caps &= ~FI_HMEM, plain->domain_attr->mr_mode = 0;
	int result = *real ? 0 : REAL(fi_getinfo)(FI_VERSION(1, 9), "127.0.0.1", NULL, FI_SOURCE, plain, real);
	fi_freeinfo(plain);
	if (result != 0) return result;
	(*real)->tx_attr->op_flags = 0;

	for (int device = 0; device < DEVICES; device++) {
		struct fi_info *offer = *list = fi_dupinfo(*real);
		offer->caps = hints->caps | FI_LOCAL_COMM | FI_REMOTE_COMM;
		offer->tx_attr->size = 4096, offer->rx_attr->size = 8192;
		offer->ep_attr->protocol = FI_PROTO_EFA;
		offer->ep_attr->protocol_version = atoi(getenv("WEFT_TEST_EFA_PROTOCOL") ?: "4");
		offer->domain_attr->mr_mode = modes;
		offer->fabric_attr->prov_version = strtol(getenv("WEFT_TEST_EFA_VERSION") ?: "0xce0000", NULL, 0); // This is 2.6.
		offer->fabric_attr->prov_name = strdup("efa"), offer->fabric_attr->name = strdup("efa");
		require(asprintf(&offer->domain_attr->name, "efa_%d-rdm", device) > 0, "out of memory");
		list = &offer->next;
	}
	return 0;
}
