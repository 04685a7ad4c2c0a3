// relax is one step of heat diffusion. Each grid has rows+2 rows of width cells,
// of which the first and the last are only read.
extern "C" __global__ void relax(float *next, const float *last, unsigned rows, unsigned width) {
	unsigned i = width + blockIdx.x * blockDim.x + threadIdx.x;
	if (i >= (rows + 1) * width)
		return;
	unsigned x = i % width;
	float across = last[x > 0 ? i - 1 : i] + last[x + 1 < width ? i + 1 : i];
	next[i] = 0.25f * (across + (last[i - width] + last[i + width]));
}
