// atomic performs one atomic operation, with one thread. The operations are numbered as in internal/mem.
typedef unsigned long long u64;

template <typename T> __device__ T apply(T *word, u64 op, T value, T compare) {
	switch (op) {
	case 1: return atomicAdd(word, value);
	case 2: return atomicExch(word, value);
	case 3: return atomicCAS(word, compare, value);
	case 4: return atomicAnd(word, value);
	case 5: return atomicOr(word, value);
	default: return atomicXor(word, value);
	}
}

// If old is not null, it gets the word's old value.
extern "C" __global__ void atomic(void *word, u64 size, u64 op, u64 value, u64 compare, u64 *old) {
	u64 was = size == 4 ? apply<unsigned>((unsigned *)word, op, value, compare) : apply<u64>((u64 *)word, op, value, compare);
	if (old)
		*old = was;
}
