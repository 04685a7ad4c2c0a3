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
#pragma unroll 4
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

// Reads of one word of host memory take a microsecond each, one after another. So
// the blocks share them, through this record in the GPU's memory.
struct reading {
	unsigned long long turn; // It rises by one when a read begins, and again when it ends.
	unsigned long long value;
};

// read_guard returns the result of a read of the guard that began after the call.
__device__ unsigned long long read_guard(const volatile unsigned long long *guard, volatile reading *shared) {
	__threadfence();
	unsigned long long turn = shared->turn;
	unsigned long long enough = (turn + 3) & ~1ull;
	for (; turn < enough; turn = shared->turn) {
		if (turn % 2 == 1)
			continue;
		if (atomicCAS((unsigned long long *)&shared->turn, turn, turn + 1) != turn)
			continue;
		__threadfence();
		shared->value = *guard;
		__threadfence();
		shared->turn = turn + 2;
	}
	__threadfence();
	return shared->value;
}

extern "C" __global__ void guarded(const move *moves, const unsigned long long *guard, unsigned long long expected,
                                   reading *shared) {
	__shared__ uint4 held[piece / sizeof(uint4)];
	__shared__ move m;
	__shared__ bool valid;
	if (threadIdx.x == 0)
		m = moves[blockIdx.x];
	__syncthreads();
	copy_aligned((char *)held, m.src, m.len, m.src);
	__syncthreads();
	if (threadIdx.x == 0)
		valid = read_guard(guard, shared) == expected;
	__syncthreads();
	if (valid)
		copy_aligned(m.dst, (const char *)held, m.len, m.dst);
}
