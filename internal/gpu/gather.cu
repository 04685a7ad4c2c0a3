// gather makes many copies in one launch, one for each block. As driver calls,
// each would cost microseconds.
struct move {
	char *dst;
	const char *src;
	unsigned long long len;
};

template <typename T> __device__ void copy(const move &m) {
	unsigned count = m.len / sizeof(T);
	for (unsigned i = threadIdx.x; i < count; i += blockDim.x)
		((T *)m.dst)[i] = ((const T *)m.src)[i];
	for (unsigned i = count * sizeof(T) + threadIdx.x; i < m.len; i += blockDim.x)
		m.dst[i] = m.src[i];
}

extern "C" __global__ void gather(const move *moves) {
	// The list is in host memory, so only one thread crosses the bus for it.
	__shared__ move m;
	if (threadIdx.x == 0)
		m = moves[blockIdx.x];
	__syncthreads();
	unsigned low = (unsigned long long)m.dst | (unsigned long long)m.src;
	if (low % 16 == 0)
		copy<uint4>(m);
	else if (low % 4 == 0)
		copy<unsigned>(m);
	else
		copy<char>(m);
}
