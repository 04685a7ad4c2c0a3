// A libibverbs with eight devices, which records how it is called. A send is copied into the shared receive queue
// of a queue pair in the same process, and a read completes with no effect. Objects are never freed, so that a
// peer may still send to them.
#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

enum { CARDS = 8, RING = 8192, QPS = 4096, KEYS = 4 };

// The test reads and writes these with cards_get and cards_set. A mask has a bit for each device.
enum {
	ROCE,     // The ports are RoCE, each in a subnet of its own. Otherwise they are InfiniBand.
	SILENT,   // This mask of devices drops every packet.
	NARROW,   // This mask of devices drops large packets.
	DOWN,     // This mask of devices has its port down. Setting it raises an event on the first device.
	TABLE,    // These are the four partition keys, the first in the low bits.
	OPENS,    // This counts the calls of ibv_open_device,
	LISTINGS, // this those of ibv_query_gid_table,
	CONNECTS, // and this the queue pairs that have been connected.
	RECORDS,  // Each of those has a record: its device, traffic class, service level and key's index, a byte each.
};
static long state[RECORDS + QPS];

struct cq { struct ibv_cq v; unsigned head, tail, armed; struct ibv_wc ring[RING]; };
struct srq { struct ibv_srq v; unsigned head, tail; struct { uint64_t id, address; } ring[RING]; };
struct qp { struct ibv_qp v; struct qp *peer; int key, stuck; };

static struct ibv_device cards[CARDS], *list[CARDS + 1];
static struct qp *qps[QPS];
static unsigned numbers;
static int events = -1;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void enter(void) { pthread_mutex_lock(&lock); }
static long leave(long result) { return pthread_mutex_unlock(&lock), result; }
static int card(struct ibv_context *c) { return c->device - cards; }

long cards_get(long what) { return enter(), leave(state[what]); }

long cards_set(long what, long value) {
	enter();
	if (what == DOWN && state[what] != value && events >= 0) eventfd_write(events, 1);
	return leave(state[what] = value);
}

__attribute__((constructor)) static void name_cards(void) {
	for (int i = 0; i < CARDS; i++) {
		list[i] = &cards[i];
		cards[i].transport_type = IBV_TRANSPORT_IB;
		sprintf(cards[i].name, "mlx5_%d", i);
	}
}

static void complete(struct ibv_qp *qp, uint64_t id, uint32_t length) {
	struct cq *cq = (struct cq *)qp->send_cq;
	cq->ring[cq->tail++ % RING] = (struct ibv_wc){.wr_id = id, .byte_len = length, .qp_num = qp->qp_num};
	if (cq->armed) cq->armed = 0, eventfd_write(cq->v.channel->fd, 1);
}

static int post_send(struct ibv_qp *v, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
	struct qp *qp = (struct qp *)v;
	for (enter(); wr; wr = wr->next) {
		uint32_t length = wr->sg_list->length;
		long drops = state[SILENT] | (length > 1024 ? state[NARROW] : 0);
		qp->stuck |= drops >> card(v->context) & 1 || card(v->context) != card(qp->peer->v.context);
		if (qp->stuck) continue;
		if (wr->opcode == IBV_WR_SEND) {
			struct srq *srq = (struct srq *)qp->peer->v.srq;
			if (!srq || srq->head == srq->tail) return leave(ENOBUFS);
			unsigned i = srq->head++ % RING;
			memcpy((void *)srq->ring[i].address, (void *)wr->sg_list->addr, length);
			complete(&qp->peer->v, srq->ring[i].id, length);
		}
		if (wr->send_flags & IBV_SEND_SIGNALED) complete(v, wr->wr_id, 0);
	}
	return leave(0);
}

static int post_srq_recv(struct ibv_srq *v, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
	struct srq *srq = (struct srq *)v;
	for (enter(); wr; wr = wr->next, srq->tail++) {
		srq->ring[srq->tail % RING].id = wr->wr_id;
		srq->ring[srq->tail % RING].address = wr->sg_list->addr;
	}
	return leave(0);
}

static int poll_cq(struct ibv_cq *v, int most, struct ibv_wc *wc) {
	struct cq *cq = (struct cq *)v;
	int n = 0;
	for (enter(); n < most && cq->head != cq->tail; n++) wc[n] = cq->ring[cq->head++ % RING];
	return leave(n);
}

static int notify(struct ibv_cq *cq, int solicited) { return enter(), ((struct cq *)cq)->armed = 1, leave(0); }

struct ibv_device **ibv_get_device_list(int *n) { return *n = CARDS, list; }
void ibv_free_device_list(struct ibv_device **devices) {}

struct ibv_context *ibv_open_device(struct ibv_device *d) {
	struct ibv_context *c = calloc(1, sizeof *c);
	c->ops = (struct ibv_context_ops){
		.poll_cq = poll_cq, .req_notify_cq = notify, .post_srq_recv = post_srq_recv, .post_send = post_send};
	c->device = d;
	c->async_fd = eventfd(0, 0);
	enter();
	state[OPENS]++;
	if (card(c) == 0) events = c->async_fd;
	return leave(0), c;
}

int ibv_close_device(struct ibv_context *c) {
	enter();
	if (events == c->async_fd) events = -1;
	return leave(close(c->async_fd));
}

int ibv_get_async_event(struct ibv_context *c, struct ibv_async_event *e) {
	*e = (struct ibv_async_event){.event_type = IBV_EVENT_LID_CHANGE, .element.port_num = 1};
	return eventfd_read(c->async_fd, &(eventfd_t){0});
}

int ibv_query_device(struct ibv_context *c, struct ibv_device_attr *attr) {
	*attr = (struct ibv_device_attr){.max_qp = QPS, .max_qp_wr = RING, .max_cqe = RING, .max_srq_wr = RING,
		.max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16};
	return 0;
}

int ibv_query_port(struct ibv_context *c, uint8_t number, struct _compat_ibv_port_attr *attr) {
	struct ibv_port_attr *port = (void *)attr;
	port->state = cards_get(DOWN) >> card(c) & 1 ? IBV_PORT_DOWN : IBV_PORT_ACTIVE;
	port->link_layer = cards_get(ROCE) ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
	port->active_mtu = IBV_MTU_4096, port->max_msg_sz = 1 << 30;
	port->lid = 1 + card(c), port->pkey_tbl_len = KEYS;
	port->active_width = 2, port->active_speed = 128;
	return 0;
}

int ibv_query_pkey(struct ibv_context *c, uint8_t port, int index, __be16 *key) {
	return *key = htons(cards_get(TABLE) >> 16 * index), 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *c, struct ibv_gid_entry *entries, size_t most, uint32_t flags, size_t size) {
	union ibv_gid ib = {.raw = {0xfe, 0x80, [15] = 1 + card(c)}}, ip = {.raw = {[10] = 0xff, 0xff, 192, 0, 2, 2 * card(c)}};
	enter();
	state[LISTINGS]++;
	entries[0] = (struct ibv_gid_entry){
		.gid = state[ROCE] ? ip : ib, .port_num = 1, .gid_type = state[ROCE] ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_IB};
	return leave(1);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init) {
	struct qp *qp = calloc(1, sizeof *qp);
	enter();
	qp->v = (struct ibv_qp){.context = pd->context, .send_cq = init->send_cq, .srq = init->srq, .qp_num = numbers++ % QPS};
	qps[qp->v.qp_num] = qp;
	return leave(0), &qp->v;
}

int ibv_modify_qp(struct ibv_qp *v, struct ibv_qp_attr *attr, int mask) {
	struct qp *qp = (struct qp *)v;
	struct ibv_ah_attr *path = &attr->ah_attr;
	enter();
	if (mask & IBV_QP_PKEY_INDEX) qp->key = attr->pkey_index;
	if (mask & IBV_QP_DEST_QPN) {
		qp->peer = qps[attr->dest_qp_num];
		state[RECORDS + state[CONNECTS]++ % QPS] = card(v->context) | path->grh.traffic_class << 8 | path->sl << 16 | qp->key << 24;
	}
	return leave(0);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *c) {
	struct ibv_comp_channel *channel = calloc(1, sizeof *channel);
	return channel->fd = eventfd(0, 0), channel;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *c, int n, void *p, struct ibv_comp_channel *channel, int vector) {
	struct ibv_cq *cq = calloc(1, sizeof(struct cq));
	return cq->context = c, cq->channel = channel, cq;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *c) {
	struct ibv_pd *pd = calloc(1, sizeof *pd);
	return pd->context = c, pd;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *p, size_t n, uint64_t iova, unsigned access) { return calloc(1, sizeof(struct ibv_mr)); }
struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init) { return calloc(1, sizeof(struct srq)); }
int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **p) { return eventfd_read(channel->fd, &(eventfd_t){0}); }
void ibv_ack_cq_events(struct ibv_cq *cq, unsigned n) {}
void ibv_ack_async_event(struct ibv_async_event *e) {}
int ibv_destroy_qp(struct ibv_qp *qp) { return enter(), ((struct qp *)qp)->stuck = 1, leave(0); }
int ibv_destroy_cq(struct ibv_cq *cq) { return enter(), ((struct cq *)cq)->armed = 0, leave(0); }
int ibv_destroy_srq(struct ibv_srq *srq) { return enter(), ((struct srq *)srq)->head = ((struct srq *)srq)->tail, leave(0); }
int ibv_dereg_mr(struct ibv_mr *mr) { return 0; }
int ibv_dealloc_pd(struct ibv_pd *pd) { return 0; }
int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) { return close(channel->fd); }
