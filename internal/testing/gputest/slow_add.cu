// slow_add lets some nanoseconds pass, and then adds a number to each byte. An
// operation that does not wait for it, or that it does not wait for, gets wrong bytes.
extern "C" __global__ void slow_add(unsigned char *dst, const unsigned char *src, unsigned long long n,
                                    unsigned long long add, unsigned long long nanoseconds) {
	unsigned long long began, now;
	asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(began));
	do {
		asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
	} while (now - began < nanoseconds);
	for (unsigned long long i = threadIdx.x; i < n; i += blockDim.x)
		dst[i] = src[i] + add;
}
