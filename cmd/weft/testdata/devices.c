// The real libibverbs, with what the ib_ programs can ask of a card and soft-RoCE lacks: a second port, a null region,
// thread domains, on-demand paging, XRC and a limit of 100 bytes inline. It also stands in for libmlx5's Data Direct,
// and for libefa. It says on standard error what it has been asked for.
//
// With WEFT_TEST_EFA the device is an EFA. That variable names a folder in which the two ends find each other's queue
// pairs, since an SRD queue pair here is an RC one. WEFT_TEST_EFA_OLD takes its reads and writes away.
//
// The read or write whose number is WEFT_TEST_STRAY misses its remote address by a byte.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <infiniband/efadv.h>
#include <infiniband/verbs.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#undef ibv_query_port

#define FROM(library, name) ((__typeof__(name) *)dlsym(dlopen(library, RTLD_NOW), #name))
#define REAL(name) FROM("libibverbs.so.1", name)
#define SAY(format, ...) fprintf(stderr, "device: " format "\n", ##__VA_ARGS__)
#define REQUIRE(condition) ((condition) ? (void)0 : (SAY("broken: %s", #condition), _exit(99)))
#define EFA getenv("WEFT_TEST_EFA")

enum { NULL_KEY = 0x700, SCRATCH = 1 << 16, QUEUE_KEY = 0x11111111, SRD_QPS = 8, EFA_WRITES = 1 << 3 };

static struct verbs_context real;
static struct ibv_mr null_mr, *zeros, *sink;
static struct ibv_td td;
static struct ibv_pd parent, *parents_pd;
static struct srd { struct ibv_qp *qp; struct ibv_qp_ex real; struct ibv_mr *inlined; uint32_t peer; int addressed; } srds[SRD_QPS];

// An XRC queue pair is an RC one, with one of these as its context. A domain has one shared receive queue.
static char initiator, target;
struct xrcd { struct ibv_xrcd public; struct ibv_srq *srq; struct ibv_cq *cq; };
#define SRQ_NUMBER (0x500000 | getpid())

static struct srd *srd_of(void *qp) {
	for (int i = 0; i < SRD_QPS; i++)
		if (srds[i].qp == qp) return &srds[i];
	return NULL;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
	for (struct srd *srd = srd_of(qp); wr; wr = wr->next) {
		struct ibv_send_wr one = *wr;
		struct ibv_sge piece = *wr->sg_list;
		uint32_t srq = wr->qp_type.xrc.remote_srqn;
		REQUIRE(qp->qp_context != &target && (qp->qp_context != &initiator || (srq >> 20 == 5 && srq != SRQ_NUMBER)));
		if (srd) {
			REQUIRE((wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_SEND_WITH_IMM) && wr->send_flags & IBV_SEND_SIGNALED);
			REQUIRE(wr->wr.ud.ah && wr->wr.ud.remote_qpn == srd->peer && wr->wr.ud.remote_qkey == QUEUE_KEY);
		}
		if (zeros && piece.lkey == NULL_KEY) {
			struct ibv_mr *mr = wr->opcode == IBV_WR_RDMA_READ ? sink : zeros;
			piece.addr = (uintptr_t)mr->addr, piece.lkey = mr->lkey;
		}
		one.next = NULL, one.sg_list = &piece;
		if (zeros && wr->wr.rdma.rkey == NULL_KEY) one.num_sge = 0; // The peer then checks no key.
		static int posts;
		if (getenv("WEFT_TEST_STRAY") && ++posts == atoi(getenv("WEFT_TEST_STRAY"))) one.wr.rdma.remote_addr++;
		int err = real.context.ops.post_send(qp, &one, bad);
		if (err) return *bad = wr, err;
	}
	return 0;
}

// These say the size of a poll, and the lengths of the lists of receives, with WEFT_TEST_BATCHES.

static int poll_cq(struct ibv_cq *cq, int n, struct ibv_wc *wc) {
	static int last;
	if (n != last) SAY("polls of %d", last = n);
	return real.context.ops.poll_cq(cq, n, wc);
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
	int n = 0;
	for (struct ibv_recv_wr *each = wr; each; each = each->next) n++;
	if (n > 1) SAY("a list of %d receives", n);
	return real.context.ops.post_recv(qp, wr, bad);
}

static struct ibv_xrcd *open_xrcd(struct ibv_context *c, struct ibv_xrcd_init_attr *attr) {
	REQUIRE(attr->comp_mask == (IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS) && attr->oflags == O_CREAT);
	struct xrcd *x = calloc(1, sizeof *x);
	return x->public.context = c, &x->public;
}

static int close_xrcd(struct ibv_xrcd *x) { return free(x), 0; }
static int get_srq_num(struct ibv_srq *srq, uint32_t *number) { return *number = SRQ_NUMBER, 0; }

static struct ibv_srq *create_srq_ex(struct ibv_context *c, struct ibv_srq_init_attr_ex *attr) {
	struct xrcd *x = (void *)attr->xrcd;
	REQUIRE(attr->comp_mask == 15 && attr->srq_type == IBV_SRQT_XRC && attr->cq && !x->srq);
	return x->cq = attr->cq, x->srq = ibv_create_srq(attr->pd, &(struct ibv_srq_init_attr){.attr = attr->attr});
}

static struct ibv_qp *create_qp_ex(struct ibv_context *c, struct ibv_qp_init_attr_ex *attr) {
	if (attr->qp_type != IBV_QPT_XRC_RECV) return real.create_qp_ex(c, attr);
	struct xrcd *x = (void *)attr->xrcd;
	REQUIRE(attr->comp_mask == IBV_QP_INIT_ATTR_XRCD);
	return ibv_create_qp(x->srq->pd, &(struct ibv_qp_init_attr){&target, x->cq, x->cq, x->srq, {1, 0, 1}, IBV_QPT_RC});
}

// perftest names its XRC domain by a file in /tmp, which the guest cannot write to.
int open(const char *name, int flags, ...) {
	va_list rest;
	va_start(rest, flags);
	int mode = va_arg(rest, int);
	va_end(rest);
	return openat(AT_FDCWD, strncmp(name, "/tmp/xrc_", 9) ? name : "/dev/null", flags, mode);
}

static struct ibv_mr *alloc_null_mr(struct ibv_pd *pd) {
	zeros = ibv_reg_mr(pd, calloc(1, SCRATCH), SCRATCH, 0);
	sink = ibv_reg_mr(pd, malloc(SCRATCH), SCRATCH, IBV_ACCESS_LOCAL_WRITE);
	return null_mr.lkey = NULL_KEY, &null_mr;
}

int ibv_dereg_mr(struct ibv_mr *mr) {
	if (mr == &null_mr) REAL(ibv_dereg_mr)(zeros), mr = sink;
	return REAL(ibv_dereg_mr)(mr);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *p, size_t n, uint64_t iova, unsigned access) {
	SAY("a region of %zu bytes%s", n, access & IBV_ACCESS_ON_DEMAND ? " on demand" : "");
	if (getenv("WEFT_TEST_CARD")) return FROM(getenv("WEFT_TEST_CARD_LIBRARY"), ibv_reg_mr_iova2)(pd, p, n, iova, access & 15);
	return REAL(ibv_reg_mr_iova2)(pd, p, n, iova, access & ~IBV_ACCESS_ON_DEMAND);
}

struct ibv_mr *mlx5dv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t n, uint64_t iova, int fd, int access, int mlx5) {
	uint64_t *export = dlsym(dlopen(getenv("WEFT_TEST_LIBCUDA"), RTLD_NOW), "simulated_dmabuf_flags");
	SAY("mlx5 access %d, CUDA's export flags %d", mlx5, (int)*export);
	return FROM(getenv("WEFT_TEST_CARD_LIBRARY"), ibv_reg_dmabuf_mr)(pd, offset, n, iova, fd, access);
}

static struct ibv_td *alloc_td(struct ibv_context *c, struct ibv_td_init_attr *attr) { return &td; }
static int dealloc_td(struct ibv_td *given) { return REQUIRE(given == &td && !parents_pd), 0; }

static struct ibv_pd *alloc_parent_domain(struct ibv_context *c, struct ibv_parent_domain_init_attr *attr) {
	return REQUIRE(attr->td == &td && !attr->comp_mask), parents_pd = attr->pd, &parent;
}

int ibv_dealloc_pd(struct ibv_pd *pd) { return pd == &parent ? parents_pd = NULL, 0 : REAL(ibv_dealloc_pd)(pd); }

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *c, struct ibv_cq_init_attr_ex *attr) {
	if (attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS && attr->flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED) SAY("a CQ without locks");
	return real.create_cq_ex(c, attr);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *c, int n, void *context, struct ibv_comp_channel *channel, int vector) {
	if (channel) SAY("a CQ on vector %d", vector);
	return REAL(ibv_create_cq)(c, n, context, channel, vector);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr) {
	if (attr->cap.max_inline_data > 100) return errno = EINVAL, NULL;
	if (attr->qp_type == IBV_QPT_XRC_SEND) {
		REQUIRE(!attr->srq && !attr->recv_cq && !attr->cap.max_recv_wr);
		attr->qp_type = IBV_QPT_RC, attr->recv_cq = attr->send_cq, attr->qp_context = &initiator;
	}
	if (pd == &parent) SAY("a QP without locks"), pd = parents_pd;
	struct ibv_qp *qp = REAL(ibv_create_qp)(pd, attr);
	if (attr->cap.max_inline_data > 100) attr->cap.max_inline_data = 100;
	return qp;
}

// Port 2 is port 1 again.

static int query_port(struct ibv_context *c, uint8_t port, struct ibv_port_attr *attr, size_t n) {
	return real.query_port(c, 1, attr, n);
}

int ibv_query_port(struct ibv_context *c, uint8_t port, struct _compat_ibv_port_attr *compat) {
	int err = REAL(ibv_query_port)(c, 1, compat);
	struct ibv_port_attr *attr = (void *)compat;
	attr->pkey_tbl_len = 4;
	if (EFA) attr->link_layer = IBV_LINK_LAYER_UNSPECIFIED, attr->max_msg_sz = 8928;
	return err;
}

int ibv_query_gid(struct ibv_context *c, uint8_t port, int i, union ibv_gid *gid) { return REAL(ibv_query_gid)(c, 1, i, gid); }

ssize_t _ibv_query_gid_table(struct ibv_context *c, struct ibv_gid_entry *all, size_t most, uint32_t flags, size_t size) {
	ssize_t n = REAL(_ibv_query_gid_table)(c, all, most, flags, size);
	for (int i = 0; i < n; i++) all[n + i] = all[i], all[n + i].port_num = 2;
	return 2 * n;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
	struct ibv_context *c = REAL(ibv_open_device)(device);
	struct verbs_context *v = verbs_get_ctx(c);
	real = *v;
	c->ops.post_send = post_send;
	v->query_port = query_port, v->alloc_null_mr = alloc_null_mr, v->create_cq_ex = create_cq_ex;
	v->alloc_td = alloc_td, v->dealloc_td = dealloc_td, v->alloc_parent_domain = alloc_parent_domain;
	v->open_xrcd = open_xrcd, v->close_xrcd = close_xrcd, v->create_srq_ex = create_srq_ex;
	v->get_srq_num = get_srq_num, v->create_qp_ex = create_qp_ex;
	if (getenv("WEFT_TEST_BATCHES")) c->ops.poll_cq = poll_cq, c->ops.post_recv = post_recv;
	if (EFA) c->device->transport_type = IBV_TRANSPORT_UNSPECIFIED;
	return c;
}

int ibv_query_device(struct ibv_context *c, struct ibv_device_attr *attr) {
	int err = REAL(ibv_query_device)(c, attr);
	if (EFA) attr->max_qp_rd_atom = attr->max_qp_init_rd_atom = 0;
	return err;
}

// An SRD queue pair.

int efadv_query_device(struct ibv_context *c, struct efadv_device_attr *attr, uint32_t n) {
	if (!EFA) return EOPNOTSUPP;
	REQUIRE(n == sizeof *attr);
	attr->max_rdma_size = 1 << 16;
	attr->device_caps = getenv("WEFT_TEST_EFA_OLD") ? 0 : EFADV_DEVICE_ATTR_CAPS_RDMA_READ | EFA_WRITES;
	return 0;
}

static void set_ud_addr(struct ibv_qp_ex *qp, struct ibv_ah *ah, uint32_t number, uint32_t key) {
	REQUIRE(ah && number == srd_of(qp)->peer && key == QUEUE_KEY && qp->wr_flags == IBV_SEND_SIGNALED);
	srd_of(qp)->addressed = 1;
}

static void set_sge(struct ibv_qp_ex *qp, uint32_t key, uint64_t address, uint32_t n) {
	REQUIRE(srd_of(qp)->addressed--);
	srd_of(qp)->real.wr_set_sge(qp, key, address, n);
}

// Soft-RoCE's own function does not work. This one holds one message at a time.
static void set_inline_data(struct ibv_qp_ex *qp, void *p, size_t n) {
	struct ibv_mr *copy = srd_of(qp)->inlined;
	REQUIRE(n <= copy->length);
	set_sge(qp, copy->lkey, (uintptr_t)memcpy(copy->addr, p, n), n);
}

static char *name_of(struct srd *srd, const char *process) {
	static char name[4096];
	return snprintf(name, sizeof name, "%s/%s.%d", EFA, process, (int)(srd - srds)), name;
}

static char *own_name(struct srd *srd) {
	char process[16];
	return sprintf(process, "%d", getpid()), name_of(srd, process);
}

struct ibv_qp *efadv_create_qp_ex(struct ibv_context *c, struct ibv_qp_init_attr_ex *attr, struct efadv_qp_init_attr *efa, uint32_t n) {
	uint16_t flags;
	memcpy(&flags, &efa->driver_qp_type + 1, sizeof flags);
	REQUIRE(attr->qp_type == IBV_QPT_DRIVER && efa->driver_qp_type == EFADV_QP_DRIVER_TYPE_SRD && !efa->comp_mask && n >= 16);
	REQUIRE(!attr->cap.max_inline_data || flags == (attr->send_ops_flags & IBV_QP_EX_WITH_RDMA_WRITE ? 2 : 0));
	if (attr->cap.max_inline_data > 32) return errno = EINVAL, NULL;
	attr->qp_type = IBV_QPT_RC;
	struct srd *srd = srd_of(NULL);
	REQUIRE((srd->qp = ibv_create_qp_ex(c, attr)));
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(srd->qp);
	srd->real = *qp, qp->wr_set_ud_addr = set_ud_addr, qp->wr_set_sge = set_sge, qp->wr_set_inline_data = set_inline_data;
	srd->inlined = ibv_reg_mr(attr->pd, malloc(32), 32, 0);
	char number[16];
	sprintf(number, "%u", srd->qp->qp_num);
	REQUIRE(!symlink(number, own_name(srd)));
	return srd->qp;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
	struct srd *srd = srd_of(qp);
	if (srd) unlink(own_name(srd)), ibv_dereg_mr(srd->inlined), srd->qp = NULL;
	return REAL(ibv_destroy_qp)(qp);
}

// connect_srd turns a change of state that suits SRD into one that suits RC, and returns its mask.
static int connect_srd(struct srd *srd, struct ibv_qp_attr *attr, int mask) {
	if (attr->qp_state == IBV_QPS_INIT) {
		REQUIRE(mask == (IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY) && attr->qkey == QUEUE_KEY);
		attr->qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
		return mask ^ IBV_QP_QKEY ^ IBV_QP_ACCESS_FLAGS;
	}
	attr->sq_psn = attr->rq_psn = 0, attr->max_rd_atomic = attr->max_dest_rd_atomic = 16;
	if (attr->qp_state == IBV_QPS_RTS) {
		REQUIRE(mask == (IBV_QP_STATE | IBV_QP_SQ_PSN));
		return mask | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
	}
	glob_t ends;
	char number[16] = "";
	REQUIRE(mask == IBV_QP_STATE && attr->ah_attr.is_global);
	REQUIRE(!glob(name_of(srd, "*"), 0, NULL, &ends) && ends.gl_pathc == 2);
	REQUIRE(readlink(ends.gl_pathv[!strcmp(ends.gl_pathv[0], own_name(srd))], number, sizeof number - 1) > 0);
	attr->dest_qp_num = srd->peer = atoi(number);
	return mask | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_RQ_PSN | IBV_QP_DEST_QPN | IBV_QP_MIN_RNR_TIMER | IBV_QP_MAX_DEST_RD_ATOMIC;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *given, int mask) {
	struct ibv_qp_attr attr = *given;
	struct ibv_ah_attr *path = &attr.ah_attr;
	if (mask & IBV_QP_PKEY_INDEX && attr.pkey_index) SAY("partition %d", attr.pkey_index);
	if (mask & IBV_QP_RETRY_CNT) SAY("%d retries", attr.retry_cnt);
	if (mask & IBV_QP_AV)
		SAY("port %d, LID %d, flow %d, %d hops, %d Mb/s", path->port_num, path->dlid, path->grh.flow_label,
		    path->grh.hop_limit, ibv_rate_to_mbps(path->static_rate));
	if (srd_of(qp)) mask = connect_srd(srd_of(qp), &attr, mask);
	if (qp->qp_context == &initiator) attr.qp_access_flags = 0;
	attr.port_num = path->port_num = 1, attr.pkey_index = 0;
	attr.retry_cnt = 7; // A busy emulator may need them all.
	return REAL(ibv_modify_qp)(qp, &attr, mask);
}
