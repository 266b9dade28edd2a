// Kernels whose threads work together through shared memory.

#define TILE 4
constexpr int kMaxThreads = 64;

// The product of a block's values.
__global__ void tree_reduction(const float* in, float* out, int n) {
  extern __shared__ float partial[];
  const unsigned t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  partial[t] = i < n ? in[i] : 1;
  __syncthreads();
  for (unsigned half = blockDim.x / 2; half > 0; half >>= 1) {
    if (t < half) partial[t] *= partial[t + half];
    __syncthreads();
  }
  if (t == 0) out[blockIdx.x] = partial[0];
}

template <int kTile = TILE>
__global__ void tiled_product(const float* a, const float* b, float* c, int m, int k, int n) {
  __shared__ float a_tile[kTile][kTile], b_tile[kTile][kTile];
  const int tx = threadIdx.x, ty = threadIdx.y;
  const int row = blockIdx.y * kTile + ty, column = blockIdx.x * kTile + tx;
  float sum = 0;
  for (int start = 0; start < k; start += kTile) {
    a_tile[ty][tx] = row < m && start + tx < k ? a[row * k + start + tx] : 0;
    b_tile[ty][tx] = start + ty < k && column < n ? b[(start + ty) * n + column] : 0;
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kTile; ++j) sum += a_tile[ty][j] * b_tile[j][tx];
    __syncthreads();
  }
  if (row < m && column < n) c[row * n + column] = sum;
}

// Running products, between two buffers that swap. Threads past the end leave early.
__global__ void scan(float* x, int n) {
  __shared__ float first[kMaxThreads], second[kMaxThreads];
  float *from = first, *to = second;
  const int t = threadIdx.x;
  from[t] = t < n ? x[t] : 1;
  __syncthreads();
  if (t >= n) return;
  for (int step = 1; step < n; step *= 2) {
    to[t] = t >= step ? from[t] * from[t - step] : from[t];
    __syncthreads();
    float* const done = to;
    to = from;
    from = done;
  }
  x[t] = from[t];
}

// A block takes one row after another, and sums each by atomics.
__global__ void softmax_rows(const float* logits, float* out, int rows, int width) {
  __shared__ float total;
  for (int row = blockIdx.x; row < rows; row += gridDim.x) {
    if (threadIdx.x == 0) total = 0;
    __syncthreads();
    for (int j = threadIdx.x; j < width; j += blockDim.x) {
      atomicAdd(&total, expf(logits[row * width + j]));
    }
    __syncthreads();
    for (int j = threadIdx.x; j < width; j += blockDim.x) {
      out[row * width + j] = expf(logits[row * width + j]) / total;
    }
    __syncthreads();
  }
}

// One piece of dynamic shared memory, cut into reals and integers.
__global__ void permute(const float* in, const int* order, float* out) {
  extern __shared__ unsigned char memory[];
  float* values = reinterpret_cast<float*>(memory);
  int* places = (int*)&values[blockDim.x];
  values[threadIdx.x] = in[threadIdx.x];
  places[blockDim.x - 1 - threadIdx.x] = order[threadIdx.x];
  __syncthreads();
  out[threadIdx.x] = values[places[threadIdx.x]] * values[threadIdx.x];
}
