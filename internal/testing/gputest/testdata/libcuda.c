// A stand-in for the CUDA driver, for machines with no GPU. It has the traps that
// were measured on the real one:
//
// - The processor faults on device memory, and a call needs a current context.
// - Work runs later, on another thread, through 8 in-order queues for kernels and
//   4 for copies. A stream gets an idle queue if there is one, and else the next.
// - A parked wait blocks its queue. Short uploads and copies within the GPU count as kernels.
// - Freeing, closing a mapping, loading code and some new streams wait for all work,
//   and block other calls.
// - A process cannot open its own handles, and a mapping keeps its memory.
// - While a stream is captured, an allocation or a query that is not relaxed ruins that.
// - Addresses are used again, and a bad access ends the context.
// - A "blocking" copy or memset of device memory returns before it is made, unless SYNC_MEMOPS
//   is set on the context, or on an allocation that is not of a pool.
//
// WEFT_TEST_PEERS gives it several GPUs. It has a row for each, and commas between those. The
// letter in column j of row i says how GPU j reads a mapping of GPU i's memory: 'w' if that
// works, 'a' if peer access is absent, and 'e' or 'k' if the copy engine or a kernel silently
// gets zeros. The GPUs share their queues and their capacity. Within a process, a GPU reaches another's
// memory only if that is from cuMemAlloc, and peer access is enabled.
//
// WEFT_TEST_NO_MEMOPS takes stream memory operations away, and CUDA_DISABLE_PTX_JIT the compiler.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

typedef uint64_t word;

enum { INVALID = 1, NO_MEMORY = 2, NO_CONTEXT = 201, NO_PEER_ACCESS = 217, BAD_PTX = 218, NO_JIT = 223, BAD_HANDLE = 400, NOT_FOUND = 500, NOT_READY = 600, BAD_ACCESS = 700, ALREADY_ENABLED = 704, NOT_SUPPORTED = 801, NOT_IN_CAPTURE = 900 };
enum { CONTEXT = 0xc0de, SECOND_CONTEXT = 0xd0de, COMPUTE_QUEUES = 8, QUEUES = 12, INLINE_BELOW = 32 << 10, ALLOCATIONS = 4096 };
enum { MAX_GPUS = 8, MAX_DEPTH = 16, SYNC_MEMOPS = 0x80 };
static const word CAPACITY = 4ull << 30;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER, submitted = PTHREAD_COND_INITIALIZER;
static __thread int depth, contexts[MAX_DEPTH], capture_mode, in_second_context;
static int gpus = 1;
static char peers[MAX_GPUS][MAX_GPUS] = {"w"};
static unsigned context_flags[MAX_GPUS];
static int draining, pending, fault, ruined, no_memops;
static void *captured;

static int current(void) { return contexts[depth - 1]; }

static void unlock(int *unused) { pthread_mutex_unlock(&lock); }

#define LOCKED \
	__attribute__((cleanup(unlock))) int guard = pthread_mutex_lock(&lock);
#define CALL \
	LOCKED \
	while (draining) pthread_cond_wait(&changed, &lock); \
	if (!depth) return NO_CONTEXT; \
	if (fault) return fault;

#define UNSAFE_CALL \
	CALL \
	if (captured && capture_mode != 2) return ruined = NOT_IN_CAPTURE;

static void drain(void) {
	draining = 1;
	while (pending) pthread_cond_wait(&changed, &lock);
	draining = 0;
	pthread_cond_broadcast(&changed);
}

static word now(void) {
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1000000000ull + t.tv_nsec;
}

// Memory.

enum kind { DEVICE, IMPORTED, POOLED, MANAGED, PINNED, VIRTUAL };

static struct allocation {
	word base, size, id;
	char *bytes;
	int file;
	enum kind kind;
	int gpu, sync_memops;
	char access; // This is the letter of the peer matrix, for a mapping.
	char of_second_context;
} allocations[ALLOCATIONS];
static int count;
static word ids, used;

// An allocation of the kind VIRTUAL is a reserved range, in which segments map physical memory.
static struct physical { int file, refs, gpu, handle_types; } physicals[ALLOCATIONS];
static struct segment { word base, size; struct physical *physical; } segments[ALLOCATIONS];
static int segment_count;

static struct segment *find_segment(word address) {
	for (struct segment *s = segments; s < segments + segment_count; s++)
		if (address - s->base < s->size) return s;
	return 0;
}

static struct allocation *find_range(word address) {
	for (struct allocation *a = allocations; a < allocations + count; a++)
		if (address - a->base < a->size) return a;
	return 0;
}

static struct allocation *find(word address) {
	struct allocation *a = find_range(address);
	return a && a->kind == VIRTUAL && !find_segment(address) ? 0 : a;
}

static char *reach(word address, word n) {
	struct allocation *a = find(address);
	if (!a || n > a->size - (address - a->base)) return 0;
	for (word at = address; a->kind == VIRTUAL && at < address + n;) {
		struct segment *s = find_segment(at);
		if (!s) return 0;
		at = s->base + s->size;
	}
	return a->bytes + (address - a->base);
}

static int on_host(word address) { return find(address)->kind == PINNED; }

static int add(word *base, word size, enum kind kind, int file) {
	if (size == 0) return INVALID;
	if (size > CAPACITY - used || count == ALLOCATIONS) return NO_MEMORY;
	if (file < 0 && ((file = memfd_create("fakegpu", MFD_CLOEXEC)) < 0 || ftruncate(file, size))) return NO_MEMORY;
	*base = (word)mmap(0, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	char *bytes = mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	allocations[count++] = (struct allocation){*base, size, ++ids, bytes, file, kind, current(), .of_second_context = in_second_context};
	used += size;
	return 0;
}

static int drop(word base, int kinds) {
	drain();
	struct allocation *a = find_range(base);
	if (!a || a->base != base || !(kinds >> a->kind & 1)) return INVALID;
	if (a->kind != PINNED) {
		munmap((void *)base, a->size);
		munmap(a->bytes, a->size);
		close(a->file);
		used -= a->size;
	}
	*a = allocations[--count];
	return 0;
}

static int pin(char *p, word size) {
	if (find((word)p) || count == ALLOCATIONS) return INVALID;
	allocations[count++] = (struct allocation){(word)p, size, ++ids, p, -1, PINNED, current()};
	return 0;
}

int cuMemGetInfo_v2(word *free, word *total) { CALL; *free = CAPACITY - used, *total = CAPACITY; return 0; }
int cuMemAlloc_v2(word *base, word size) { UNSAFE_CALL; return add(base, size, DEVICE, -1); }
int cuMemAllocManaged(word *base, word size) { CALL; return add(base, size, MANAGED, -1); }
int cuMemAllocAsync(word *base, word size) { CALL; return add(base, size, POOLED, -1); }
int cuMemFree_v2(word base) { CALL; return drop(base, 1 << DEVICE | 1 << MANAGED | 1 << POOLED); }
int cuMemHostRegister_v2(char *p, word size) { CALL; return pin(p, size); }
int cuMemHostUnregister(word p) { CALL; return drop(p, 1 << PINNED); }
int cuMemHostGetDevicePointer_v2(word *address, word p) { CALL; *address = p; return find(p) ? 0 : INVALID; }

int cuMemHostAlloc(char **p, word size) {
	UNSAFE_CALL;
	return pin(*p = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), size);
}

int cuPointerGetAttributes(int n, int *names, void **values, word address) {
	LOCKED;
	struct allocation *a = find(address);
	for (int i = 0; a && i < n; i++) {
		word *wide = values[i];
		int *narrow = values[i];
		switch (names[i]) {
		case 1: *wide = a->kind == POOLED || a->kind == VIRTUAL ? 0 : a->of_second_context ? SECOND_CONTEXT : CONTEXT + a->gpu; break;
		case 2: *narrow = a->kind == PINNED ? 1 : 2; break;
		case 4: *wide = a->kind == PINNED || a->kind == MANAGED ? address : 0; break;
		case 7: *wide = a->id; break;
		case 8: *narrow = a->kind == MANAGED; break;
		case 9: *narrow = a->kind == VIRTUAL ? find_segment(address)->physical->gpu : a->gpu; break;
		case 10: *narrow = a->kind == DEVICE; break;
		case 11: *wide = a->base; break;
		case 12: *wide = a->size; break;
		default: return INVALID;
		}
	}
	return 0;
}

int cuPointerSetAttribute(int *value, int name, word address) {
	LOCKED;
	struct allocation *a = find(address);
	if (!a || name != 6) return INVALID;
	a->sync_memops = *value;
	return 0;
}

// simulated_bytes is what a peer-memory module would find at an address.
char *simulated_bytes(word address, word n) { LOCKED; return reach(address, n); }

// The simulated dma-buf is the allocation's file, opened anew at the range's offset.
// simulated_dmabuf_flags has the flags of the latest export.
word simulated_dmabuf_flags;

int cuMemGetHandleForAddressRange(int *fd, word address, word size, int kind, word flags) {
	CALL;
	simulated_dmabuf_flags = flags;
	struct allocation *a = find(address);
	char path[64];
	if (!a || a->kind == MANAGED || a->kind == PINNED || kind != 1 || (address | size) % getpagesize()) return INVALID;
	snprintf(path, sizeof path, "/proc/self/fd/%d", a->file);
	return (*fd = open(path, O_RDWR)) < 0 || lseek(*fd, address - a->base, SEEK_SET) < 0 ? NO_MEMORY : 0;
}

int cuFlushGPUDirectRDMAWrites(int target, int scope) { CALL; return target == 0 && scope == 100 ? 0 : INVALID; }

struct handle { word process, file, inode; char readers[MAX_GPUS]; word padding[3], check; };

int cuIpcGetMemHandle(struct handle *h, word address) {
	CALL;
	struct allocation *a = find(address);
	struct stat s;
	if (!a || a->kind != DEVICE || fstat(a->file, &s)) return INVALID;
	*h = (struct handle){getpid(), a->file, s.st_ino, .check = ~s.st_ino};
	memcpy(h->readers, peers[a->gpu], MAX_GPUS);
	return 0;
}

int cuIpcOpenMemHandle_v2(word *base, struct handle h, int flags) {
	CALL;
	if (h.process == getpid()) return NO_CONTEXT;
	char path[64];
	struct stat s;
	snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)h.process, (int)h.file);
	if (flags != 1 || h.check != ~h.inode || stat(path, &s) || s.st_ino != h.inode) return BAD_HANDLE;
	if (h.readers[current()] == 'a') return NO_PEER_ACCESS;
	int file = open(path, O_RDWR | O_CLOEXEC);
	int err = file < 0 ? BAD_HANDLE : add(base, s.st_size, IMPORTED, file);
	if (!err) find(*base)->access = h.readers[current()];
	return err;
}

int cuIpcCloseMemHandle(word base) { CALL; return drop(base, 1 << IMPORTED); }

// The virtual-memory allocator.

int cuMemAddressReserve(word *base, word size) { CALL; return add(base, size, VIRTUAL, -1); }
int cuMemAddressFree(word base) { CALL; return drop(base, 1 << VIRTUAL); }

static int add_physical(struct physical **p, int file, int gpu, int handle_types) {
	for (*p = physicals; *p < physicals + ALLOCATIONS && file >= 0; ++*p)
		if (!(*p)->refs) return **p = (struct physical){file, 1, gpu, handle_types}, 0;
	return NO_MEMORY;
}

static int unref(struct physical *p) { return --p->refs ? 0 : close(p->file); }

int cuMemCreate(struct physical **p, word size, int *properties) {
	CALL;
	int file = memfd_create("fakesegment", MFD_CLOEXEC);
	return ftruncate(file, size) ? NO_MEMORY : add_physical(p, file, properties[3], properties[1]);
}

int cuMemRelease(struct physical *p) { CALL; return unref(p); }

int cuMemMap(word base, word size, word offset, struct physical *p) {
	CALL;
	struct allocation *a = find_range(base);
	struct stat s;
	if (!a || a->kind != VIRTUAL || find_segment(base) || offset || fstat(p->file, &s) || s.st_size != size) return INVALID;
	mmap(a->bytes + (base - a->base), size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, p->file, 0);
	segments[segment_count++] = (struct segment){base, size, p};
	p->refs++;
	return 0;
}

// With one GPU it does not wait, as was measured. With several it does, as the reference allows.
int cuMemSetAccess(word base, word size, int *access) {
	CALL;
	if (gpus > 1) drain();
	find(base)->gpu = access[1];
	return 0;
}

int cuMemUnmap(word base, word size) {
	CALL;
	drain();
	struct segment *s = find_segment(base);
	if (!s || s->base != base || s->size != size) return INVALID;
	mmap(reach(base, size), size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
	unref(s->physical);
	*s = segments[--segment_count];
	return 0;
}

int cuMemRetainAllocationHandle(struct physical **p, word address) {
	CALL;
	struct segment *s = find_segment(address);
	return s ? (*p = s->physical, s->physical->refs++, 0) : INVALID;
}

// simulated_references counts the mappings of a segment's physical memory, and the handles for it.
word simulated_references(word address) { LOCKED; return find_segment(address)->physical->refs; }

int cuMemGetAddressRange_v2(word *base, word *size, word address) {
	CALL;
	struct segment *s = find_segment(address);
	return s ? (*base = s->base, *size = s->size, 0) : NOT_FOUND;
}

int cuMemGetAllocationPropertiesFromHandle(int *properties, struct physical *p) {
	CALL;
	memcpy(properties, (int[8]){1, p->handle_types, 1, p->gpu}, 32);
	return 0;
}

int cuMemExportToShareableHandle(int *fd, struct physical *p, int type) {
	CALL;
	return type != 1 || !(p->handle_types & 1) ? INVALID : (*fd = dup(p->file)) < 0 ? NO_MEMORY : 0;
}

int cuMemImportFromShareableHandle(struct physical **p, word fd, int type) {
	CALL;
	return type == 1 ? add_physical(p, fcntl(fd, F_DUPFD_CLOEXEC, 0), current(), 0) : INVALID;
}

// Peer access within the process.

static char peer_enabled[MAX_GPUS][MAX_GPUS];

static int peer_access_lacks_memory;

// simulated_lack_memory_for_peer_access has enabling fail for as long as lack is set.
void simulated_lack_memory_for_peer_access(int lack) { LOCKED; peer_access_lacks_memory = lack; }

int cuCtxEnablePeerAccess(word context) {
	CALL;
	drain();
	if (peer_access_lacks_memory) return NO_MEMORY;
	int peer = context - CONTEXT;
	if (peers[peer][current()] == 'a') return NO_PEER_ACCESS;
	if (peer_enabled[peer][current()]) return ALREADY_ENABLED;
	peer_enabled[peer][current()] = 1;
	return 0;
}

int cuCtxDisablePeerAccess(word context) { CALL; drain(); peer_enabled[context - CONTEXT][current()] = 0; return 0; }

// These count for tests: the launches of gather, and the bytes that GPUs have read from other GPUs of the process.
static word gathers, peer_bytes;
static int running_gpu; // This GPU has the work that is being run.

word simulated_gathers(void) { LOCKED; return gathers; }
word simulated_peer_bytes(void) { LOCKED; return peer_bytes; }
word simulated_peer_access(int gpu, int peer) { LOCKED; return peer_enabled[peer][gpu]; }

// access_to returns the letter of the peer matrix for the running GPU's use of n bytes at an address.
static char access_to(word address, word n) {
	struct allocation *a = find(address);
	if (a->gpu == running_gpu || a->kind == PINNED || a->kind == MANAGED) return a->access;
	if (a->kind != DEVICE || !peer_enabled[a->gpu][running_gpu]) return 'a';
	peer_bytes += n;
	return peers[a->gpu][running_gpu];
}

// Kernels. Each does what the CUDA source of its name does, and returns whether
// its accesses were good.

// move is a copy by the copy engine if by is 'e', and by a kernel if it is 'k'.
static int move(word dst, word src, word n, char by) {
	char *to = reach(dst, n), *from = reach(src, n);
	if (!to || !from) return 0;
	char access = access_to(src, n);
	if (access == 'a' || access_to(dst, 0) == 'a') return 0;
	if (access == by) memset(to, 0, n);
	else memmove(to, from, n);
	return 1;
}

static int gather(word *arg, word blocks) {
	word *m = (word *)reach(arg[0], 24 * blocks);
	gathers++;
	for (; m && blocks > 0 && move(m[0], m[1], m[2], 'k'); blocks--) m += 3;
	return blocks == 0;
}

static int guarded(word *arg, word blocks) {
	static char held[32 << 10];
	word *list = (word *)reach(arg[0], 24 * blocks), *guard = (word *)reach(arg[4], 8);
	if (arg[0] && !list || !guard || !reach(arg[6], 8)) return 0;
	for (word i = 0; i < blocks; i++) {
		word at = i * sizeof held, left = arg[3] - at;
		word own[] = {arg[1] + at, arg[2] + at, left < sizeof held ? left : sizeof held};
		word *m = list ? list + 3 * i : own;
		char *to = reach(m[0], m[2]), *from = reach(m[1], m[2]);
		if (!to || !from || m[2] > sizeof held) return 0;
		memcpy(held, from, m[2]);
		char access = access_to(m[1], m[2]);
		if (access == 'a' || access_to(m[0], 0) == 'a') return 0;
		if (access == 'k') memset(held, 0, m[2]);
		__atomic_thread_fence(__ATOMIC_SEQ_CST);
		if (__atomic_load_n(guard, __ATOMIC_SEQ_CST) == arg[5]) memcpy(to, held, m[2]);
	}
	return 1;
}

static int atomic(word *arg, word blocks) {
	word size = arg[1], mask = -1ull >> (64 - 8 * size), was = 0, value = arg[3];
	char *at = reach(arg[0], size), *old = reach(arg[5], 8);
	if (!at || arg[0] % size || arg[5] && !old) return 0;
	memcpy(&was, at, size);
	word results[] = {was + value, value, was == (arg[4] & mask) ? value : was, was & value, was | value, was ^ value};
	memcpy(at, &results[arg[2] - 1], size);
	if (old) memcpy(old, &was, 8);
	return blocks <= 1 || atomic(arg, blocks - 1);
}

static int slow_add(word *arg, word blocks) {
	char *dst = reach(arg[0], arg[2]), *src = reach(arg[1], arg[2]);
	for (word i = 0; dst && src && i < arg[2]; i++) dst[i] = src[i] + arg[3];
	return dst && src;
}

static int relax(word *arg, word blocks) {
	word rows = (uint32_t)arg[2], width = (uint32_t)arg[3], size = 4 * (rows + 2) * width;
	float *next = (float *)reach(arg[0], size), *last = (float *)reach(arg[1], size);
	for (word i = width; next && last && i < (rows + 1) * width; i++) {
		word x = i % width, left = x ? i - 1 : i, right = x + 1 < width ? i + 1 : i;
		next[i] = 0.25f * ((last[left] + last[right]) + (last[i - width] + last[i + width]));
	}
	return next && last;
}

static struct kernel {
	const char *name;
	int (*run)(word *, word);
	int params, duration; // the parameter that gives it, in nanoseconds
} kernels[] = {{"gather", gather, 1}, {"guarded", guarded, 7}, {"slow_add", slow_add, 5, 4}, {"relax", relax, 4}, {"atomic", atomic, 6}, {0}};

int cuModuleLoadData(word *module, const char *text) {
	CALL;
	drain();
	if (getenv("CUDA_DISABLE_PTX_JIT")) return NO_JIT;
	*module = (word)strdup(text);
	return strstr(text, ".version") ? 0 : BAD_PTX;
}

int cuModuleGetFunction(struct kernel **k, const char *module, const char *name) {
	CALL;
	for (*k = kernels; (*k)->name; ++*k)
		if (!strcmp((*k)->name, name) && strstr(module, name)) return 0;
	return NOT_FOUND;
}

int cuFuncGetParamInfo(struct kernel *k, word i, word *offset, word *size) {
	*offset = 8 * i, *size = 8;
	return i < k->params ? 0 : INVALID;
}

// Streams and queues.

static struct stream {
	word given, done;
	int queue;
} default_stream;

struct work {
	enum { COPY, SET, WRITE, WAIT, LAUNCH } kind;
	word arg[8], blocks, duration;
	struct kernel *kernel;

	struct stream *stream;
	word turn, ends;
	int gpu;
	struct work *next;
};

static struct { struct work *head, *tail; } queues[QUEUES];

static struct stream *stream_of(struct stream *handle) { return (word)handle > 2 ? handle : &default_stream; }

static int submit(struct stream *s, int copy_engine, struct work w) {
	static unsigned turns[2];
	s = stream_of(s);
	if (copy_engine < 0) copy_engine = s->queue >= COMPUTE_QUEUES;
	int first = copy_engine ? COMPUTE_QUEUES : 0, n = copy_engine ? QUEUES - first : COMPUTE_QUEUES;
	if (s->given == s->done || (unsigned)(s->queue - first) >= n) {
		s->queue = first + turns[copy_engine]++ % n;
		for (int i = first; i < first + n; i++)
			if (!queues[i].head) s->queue = i;
	}
	w.stream = s, w.turn = s->given++, w.gpu = current();
	struct work *p = memcpy(malloc(sizeof w), &w, sizeof w);
	*(queues[s->queue].head ? &queues[s->queue].tail->next : &queues[s->queue].head) = p;
	queues[s->queue].tail = p;
	pending++;
	pthread_cond_signal(&submitted);
	return 0;
}

// step runs w if its time has come.
static int step(struct work *w) {
	if (fault) return 1;
	if (w->stream->done != w->turn) return 0;
	if (!w->ends) w->ends = now() + w->duration;
	if (now() < w->ends) return 0;
	word *flag = (word *)reach(w->arg[0], 8);
	int good = !!flag;
	running_gpu = w->gpu;
	switch (w->kind) {
	case COPY: good = move(w->arg[0], w->arg[1], w->arg[2], 'e'); break;
	case SET: good = !!memset(reach(w->arg[0], w->arg[2]), w->arg[1], w->arg[2]); break;
	case LAUNCH: good = w->kernel->run(w->arg, w->blocks); break;
	case WRITE: if (good) __atomic_store_n(flag, w->arg[1], __ATOMIC_SEQ_CST); break;
	case WAIT: if (good && (int64_t)(__atomic_load_n(flag, __ATOMIC_SEQ_CST) - w->arg[1]) < 0) return 0;
	}
	fault = good ? 0 : BAD_ACCESS;
	return 1;
}

static void *engine(void *unused) {
	for (int moved = 1;;) {
		if (!moved) usleep(10);
		LOCKED;
		while (!pending) pthread_cond_wait(&submitted, &lock);
		moved = 0;
		for (int i = 0; i < QUEUES; i++) {
			struct work *w = queues[i].head;
			if (!w || !step(w)) continue;
			queues[i].head = w->next;
			w->stream->done++;
			free(w);
			pending--, moved = 1;
			pthread_cond_broadcast(&changed);
		}
	}
}

static int copy(struct stream *s, word dst, word src, word n, int pitched) {
	if (!find(dst) || !find(src)) abort(); // the real one takes it for plain memory, and crashes
	if (!reach(dst, n) || !reach(src, n)) return INVALID;
	int copy_engine = on_host(dst) || on_host(src) && (pitched || n >= INLINE_BELOW);
	return submit(s, copy_engine, (struct work){COPY, {dst, src, n}, .duration = random() % 4 ? 0 : 20000});
}

int cuMemcpyAsync(word dst, word src, word n, struct stream *s) { CALL; return copy(s, dst, src, n, 0); }

static int set(struct stream *s, word dst, unsigned char value, word n) {
	return reach(dst, n) ? submit(s, 0, (struct work){SET, {dst, value, n}}) : INVALID;
}

int cuMemsetD8Async(word dst, unsigned char value, word n, struct stream *s) { CALL; return set(s, dst, value, n); }

static int synchronize(struct stream *s) {
	s = stream_of(s);
	while (s->given != s->done) pthread_cond_wait(&changed, &lock);
	return fault;
}

// waits reports whether a blocking call on an address returns only when it is over.
static int waits(word address) {
	struct allocation *a = find(address);
	return context_flags[current()] & SYNC_MEMOPS || a->kind == MANAGED || a->kind == PINNED || a->kind == DEVICE && a->sync_memops;
}

int cuMemcpyDtoD_v2(word dst, word src, word n) {
	CALL;
	int err = copy(0, dst, src, n, 0);
	return err || !waits(dst) && !waits(src) ? err : synchronize(0);
}

int cuMemsetD8_v2(word dst, unsigned char value, word n) {
	CALL;
	int err = set(0, dst, value, n);
	return err || !waits(dst) ? err : synchronize(0);
}

// A pageable source is first copied to pinned memory of the driver's, which the next upload uses again.
int cuMemcpyHtoD_v2(word dst, char *src, word n) {
	static char staging[1 << 20];
	static int in_use;
	CALL;
	if (n > sizeof staging || !find((word)staging) && pin(staging, sizeof staging)) return INVALID;
	if (in_use) synchronize(0);
	memcpy(staging, src, n);
	int err = copy(0, dst, (word)staging, n, 0);
	in_use = !err && !waits(dst);
	return err || in_use ? err : synchronize(0);
}

struct plane { word x, y; int kind; word host, device, array, pitch; };
struct copy2D { struct plane src, dst; word width, height; };

int cuMemcpy2DAsync_v2(struct copy2D *c, struct stream *s) {
	CALL;
	int err = c->src.kind != 1 || c->dst.kind != 2 || c->src.pitch < c->width || c->dst.pitch < c->width;
	for (word row = 0; !err && row < c->height; row++)
		err = copy(s, c->dst.device + row * c->dst.pitch, c->src.host + row * c->src.pitch, c->width, c->src.pitch > c->width);
	return err;
}

int cuLaunchKernel(struct kernel *k, unsigned blocks, int y, int z, unsigned threads, int ty, int tz, int shared, struct stream *s, word **args) {
	CALL;
	struct work w = {LAUNCH, .blocks = blocks, .kernel = k};
	for (int i = 0; i < k->params; i++) w.arg[i] = *args[i];
	w.duration = k->duration ? w.arg[k->duration] : 0;
	return threads > 1024 ? INVALID : submit(s, 0, w);
}

int cuStreamWriteValue64_v2(struct stream *s, word at, word value) {
	CALL;
	return no_memops ? NOT_SUPPORTED : submit(s, -1, (struct work){WRITE, {at, value}});
}

int cuStreamWriteValue32_v2(struct stream *s, word at, unsigned value) {
	static struct kernel store = {.run = atomic};
	CALL;
	return submit(s, -1, (struct work){LAUNCH, {at, 4, 2, value}, .kernel = &store});
}

int cuStreamWaitValue64_v2(struct stream *s, word at, word value) { CALL; return submit(s, -1, (struct work){WAIT, {at, value}}); }

static int streams, stream_room = 34;

int cuStreamCreate(struct stream **s) {
	CALL;
	if (++streams > stream_room) drain(), stream_room += 43;
	*s = calloc(1, sizeof **s);
	return 0;
}

word simulated_streams(void) { LOCKED; return streams; }

int cuStreamDestroy_v2(struct stream *s) { CALL; streams--; return 0; } // its work may still point to it
int cuStreamGetCtx(struct stream *s, word *context) { CALL; *context = CONTEXT + current(); return 0; }
int cuStreamIsCapturing(struct stream *s, int *status) { CALL; *status = s && s == captured; return 0; }
int cuStreamBeginCapture_v2(struct stream *s) { CALL; captured = s, ruined = 0; return 0; }
int cuStreamEndCapture(struct stream *s) { CALL; captured = 0; return ruined; }
int cuThreadExchangeStreamCaptureMode(int *mode) { int old = capture_mode; capture_mode = *mode, *mode = old; return 0; }
int cuStreamQuery(struct stream *s) { UNSAFE_CALL; return s->given == s->done ? 0 : NOT_READY; }
int cuStreamSynchronize(struct stream *s) { CALL; return synchronize(s); }

// The device.

int cuInit(void) {
	const char *matrix = getenv("WEFT_TEST_PEERS");
	if (matrix) {
		gpus = strcspn(matrix, ",");
		if (gpus > MAX_GPUS || strlen(matrix) != gpus * (gpus + 1) - 1) return INVALID;
		for (int i = 0; i < gpus; i++) memcpy(peers[i], matrix + i * (gpus + 1), gpus);
	}
	no_memops = !!getenv("WEFT_TEST_NO_MEMOPS");
	pthread_t thread;
	sigset_t all, old;
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &old);
	int err = pthread_create(&thread, 0, engine, 0);
	pthread_sigmask(SIG_SETMASK, &old, 0);
	return err;
}

int cuGetErrorString(int code, const char **text) {
	*text = code == NO_MEMORY ? "out of memory" : code == BAD_ACCESS ? "an illegal memory access was encountered" : "refused";
	return 0;
}

int cuDeviceGetCount(int *n) { *n = gpus; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetAttribute(int *value, int name) { *value = name == 118 ? 100 : name != 20; return 0; }
int cuDeviceGetName(char *name, int size) { snprintf(name, size, "Simulated GPU"); return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, 1 + device, 16); return 0; }
int cuDevicePrimaryCtxRetain(word *context, int device) { *context = CONTEXT + device; return 0; }
int cuCtxPopCurrent_v2(void) { return depth ? (depth--, 0) : NO_CONTEXT; }
int cuCtxGetCurrent(word *context) { *context = depth ? CONTEXT + current() : 0; return 0; }
int cuCtxGetFlags(unsigned *flags) { CALL; *flags = context_flags[current()]; return 0; }
int cuCtxSetFlags(unsigned flags) { CALL; drain(); context_flags[current()] = flags; return 0; }

int cuCtxPushCurrent_v2(word context) {
	if (context - CONTEXT >= gpus || depth == MAX_DEPTH) return NO_CONTEXT;
	contexts[depth++] = context - CONTEXT;
	return 0;
}

// A second context differs from the primary one only in what its allocations say of themselves.
int cuCtxCreate_v2(word *context, int flags, int device) {
	*context = SECOND_CONTEXT, in_second_context = 1;
	return cuCtxPushCurrent_v2(CONTEXT + device);
}

int cuCtxDestroy_v2(word context) { in_second_context = 0; return cuCtxPopCurrent_v2(); }
