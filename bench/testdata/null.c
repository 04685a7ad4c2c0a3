// A libibverbs whose device does as little as it can: a send is copied into a receive
// of a queue pair in the same process, and a write goes nowhere. It counts the calls of
// the data path, which take a spin lock, as a real provider's do.
#include <errno.h>
#include <infiniband/verbs.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

enum { RING = 4096, QPS = 64 };

struct cq { struct ibv_cq v; unsigned head, tail, armed; struct ibv_wc ring[RING]; };
struct srq { struct ibv_srq v; unsigned head, tail; struct { uint64_t id, address; } ring[RING]; };
struct qp { struct ibv_qp v; struct qp *peer; };

static struct qp *qps[QPS];
static unsigned numbers;
static long calls;
static char locked;

static void enter(void) {
	while (__atomic_test_and_set(&locked, __ATOMIC_ACQUIRE)) sched_yield();
	calls++;
}

static int leave(int result) { return __atomic_clear(&locked, __ATOMIC_RELEASE), result; }

long null_calls(void) { return calls; }

static void complete(struct ibv_qp *qp, uint64_t id, uint32_t length) {
	struct ibv_cq *v = qp->send_cq;
	struct cq *cq = (struct cq *)v;
	struct ibv_wc *wc = &cq->ring[cq->tail++ % RING];
	wc->wr_id = id, wc->byte_len = length, wc->qp_num = qp->qp_num;
	if (cq->armed) cq->armed = 0, eventfd_write(v->channel->fd, 1);
}

static int post_send(struct ibv_qp *v, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
	struct qp *peer = ((struct qp *)v)->peer;
	for (enter(); wr; wr = wr->next) {
		if (wr->opcode == IBV_WR_SEND) {
			struct srq *srq = (struct srq *)peer->v.srq;
			if (srq->head == srq->tail) return leave(ENOBUFS);
			unsigned i = srq->head++ % RING;
			memcpy((void *)srq->ring[i].address, (void *)wr->sg_list->addr, wr->sg_list->length);
			complete(&peer->v, srq->ring[i].id, wr->sg_list->length);
		}
		if (wr->send_flags & IBV_SEND_SIGNALED) complete(v, wr->wr_id, 0);
	}
	return leave(0);
}

static int post_srq_recv(struct ibv_srq *v, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
	struct srq *srq = (struct srq *)v;
	for (enter(); wr; wr = wr->next, srq->tail++)
		srq->ring[srq->tail % RING].id = wr->wr_id, srq->ring[srq->tail % RING].address = wr->sg_list->addr;
	return leave(0);
}

static int poll_cq(struct ibv_cq *v, int most, struct ibv_wc *wc) {
	struct cq *cq = (struct cq *)v;
	int n = 0;
	for (enter(); n < most && cq->head != cq->tail; n++) wc[n] = cq->ring[cq->head++ % RING];
	return leave(n);
}

static int notify(struct ibv_cq *cq, int solicited) { return enter(), ((struct cq *)cq)->armed = 1, leave(0); }

static struct ibv_device device = {.transport_type = IBV_TRANSPORT_IB, .name = "null0"}, *devices[] = {&device, 0};

struct ibv_device **ibv_get_device_list(int *n) { return *n = 1, devices; }
void ibv_free_device_list(struct ibv_device **list) {}

struct ibv_context *ibv_open_device(struct ibv_device *d) {
	struct ibv_context *c = calloc(1, sizeof *c);
	c->ops = (struct ibv_context_ops){.poll_cq = poll_cq, .req_notify_cq = notify, .post_srq_recv = post_srq_recv, .post_send = post_send};
	c->device = d, c->async_fd = eventfd(0, 0);
	return c;
}

int ibv_query_device(struct ibv_context *c, struct ibv_device_attr *attr) {
	return *attr = (struct ibv_device_attr){.max_qp = QPS, .max_qp_wr = RING, .max_cqe = RING, .max_srq_wr = RING}, 0;
}

int ibv_query_port(struct ibv_context *c, uint8_t number, struct _compat_ibv_port_attr *attr) {
	struct ibv_port_attr *port = (void *)attr;
	port->state = IBV_PORT_ACTIVE, port->active_mtu = IBV_MTU_4096, port->lid = 1;
	port->link_layer = IBV_LINK_LAYER_INFINIBAND, port->max_msg_sz = 1 << 30;
	return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *c, struct ibv_gid_entry *entries, size_t most, uint32_t flags, size_t size) {
	return entries[0] = (struct ibv_gid_entry){.port_num = 1}, 1;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *c) {
	struct ibv_comp_channel *channel = calloc(1, sizeof *channel);
	return channel->fd = eventfd(0, 0), channel;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init) {
	struct qp *qp = calloc(1, sizeof *qp);
	qp->v = (struct ibv_qp){.context = pd->context, .send_cq = init->send_cq, .recv_cq = init->recv_cq, .srq = init->srq, .qp_num = numbers++ % QPS};
	return &(qps[qp->v.qp_num] = qp)->v;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
	if (mask & IBV_QP_DEST_QPN) ((struct qp *)qp)->peer = qps[attr->dest_qp_num];
	return 0;
}

// Objects are never freed, so that a peer may still send to them.
struct ibv_pd *ibv_alloc_pd(struct ibv_context *c) {
	struct ibv_pd *pd = calloc(1, sizeof *pd);
	return pd->context = c, pd;
}
struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *p, size_t n, uint64_t iova, unsigned access) { return calloc(1, sizeof(struct ibv_mr)); }
struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *p, size_t n, int access) { return ibv_reg_mr_iova2(pd, p, n, 0, access); }
struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init) { return calloc(1, sizeof(struct srq)); }
struct ibv_cq *ibv_create_cq(struct ibv_context *c, int n, void *p, struct ibv_comp_channel *channel, int vector) {
	struct ibv_cq *cq = calloc(1, sizeof(struct cq));
	return cq->context = c, cq->channel = channel, cq;
}
int ibv_get_async_event(struct ibv_context *c, struct ibv_async_event *e) { return errno = EAGAIN, -1; }
int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **p) { return enter(), leave(eventfd_read(channel->fd, &(eventfd_t){0})); }
void ibv_ack_cq_events(struct ibv_cq *cq, unsigned n) {}
int ibv_destroy_qp(struct ibv_qp *qp) { return 0; }
int ibv_destroy_cq(struct ibv_cq *cq) { return 0; }
int ibv_destroy_srq(struct ibv_srq *srq) { return 0; }
int ibv_dereg_mr(struct ibv_mr *mr) { return 0; }
int ibv_dealloc_pd(struct ibv_pd *pd) { return 0; }
int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) { return close(channel->fd); }
int ibv_close_device(struct ibv_context *c) { return close(c->async_fd); }
