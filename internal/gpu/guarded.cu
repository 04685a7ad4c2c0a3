// guarded is gather for a source that its owner may take back at any moment. Each
// block reads its piece, then reads the guard, and writes the piece only if the
// guard still holds the expected value. The owner changes the guard before it
// changes the source, so no later contents are ever written.
struct move {
	char *dst;
	const char *src;
	unsigned long long len;
};

const unsigned piece = 32 << 10;

template <typename T> __device__ void copy(char *dst, const char *src, unsigned len) {
	unsigned count = len / sizeof(T);
#pragma unroll 8
	for (unsigned i = threadIdx.x; i < count; i += blockDim.x)
		((T *)dst)[i] = ((const T *)src)[i];
#pragma unroll 1
	for (unsigned i = count * sizeof(T) + threadIdx.x; i < len; i += blockDim.x)
		dst[i] = src[i];
}

// copy_aligned uses the widest loads and stores that the address in global memory allows.
__device__ void copy_aligned(char *dst, const char *src, unsigned len, const char *global) {
	if ((unsigned long long)global % 16 == 0)
		copy<uint4>(dst, src, len);
	else if ((unsigned long long)global % 4 == 0)
		copy<unsigned>(dst, src, len);
	else
		copy<char>(dst, src, len);
}

// Reads of one word of host memory take a microsecond each, one after another. So the
// blocks share them, through a word in the GPU's memory. Its lowest bit is the result of
// the last read. The other bits are a turn, which rises when a read begins and when it ends.
__device__ unsigned long long turn_of(unsigned long long state) { return state >> 1; }

// guard_holds returns the result of a read of the guard that began after the call.
__device__ bool guard_holds(const volatile unsigned long long *guard, unsigned long long expected,
                            volatile unsigned long long *shared) {
	__threadfence();
	unsigned long long state = *shared;
	unsigned long long enough = (turn_of(state) + 3) & ~1ull;
	for (; turn_of(state) < enough; state = *shared) {
		if (turn_of(state) % 2 == 1)
			continue;
		if (atomicCAS((unsigned long long *)shared, state, state + 2) != state)
			continue;
		__threadfence();
		bool holds = *guard == expected;
		*shared = (turn_of(state) + 2) << 1 | holds;
		return holds;
	}
	return state & 1;
}

// Each block copies one entry of the list. With no list, it copies its piece of the one
// move that follows, and so need not cross the bus to learn what to do.
extern "C" __global__ void guarded(const move *list, char *dst, const char *src, unsigned long long len,
                                   const unsigned long long *guard, unsigned long long expected,
                                   unsigned long long *shared) {
	__shared__ uint4 held[piece / sizeof(uint4)];
	__shared__ move m;
	__shared__ bool valid;
	if (threadIdx.x == 0) {
		unsigned long long at = (unsigned long long)blockIdx.x * piece;
		m = list ? list[blockIdx.x] : move{dst + at, src + at, min(len - at, (unsigned long long)piece)};
	}
	__syncthreads();
	copy_aligned((char *)held, m.src, m.len, m.src);
	__syncthreads();
	if (threadIdx.x == 0)
		valid = guard_holds(guard, expected, shared);
	__syncthreads();
	if (valid)
		copy_aligned(m.dst, (const char *)held, m.len, m.dst);
}
