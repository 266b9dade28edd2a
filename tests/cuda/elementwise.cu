// Kernels in which each thread minds its own elements.

__global__ void square_in_place(float* a) { *a *= *a; }

__global__ void scale(const double* in, double* out, double k, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = k * in[i] * in[i];
}

__global__ void add_scalar(float* total, float x) { atomicAdd(total, x * x + threadIdx.x * x); }

// Overwrites each value several times, and reads it in between.
__global__ void logistic_map(float* x, float rate, int n, int steps) {
  CUDA_1D_KERNEL_LOOP(i, n) {
    for (int step = 0; step < steps; ++step) x[i] = rate * x[i] * (1 - x[i]);
  }
}

// Newton's square root, for as long as each value needs.
__global__ void newton(const float* a, float* root, int* turns, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  float x = a[i];
  while (fabsf(x * x - a[i]) > 0.01f) {
    x = (x + a[i] / x) / 2;
    ++turns[i];
  }
  root[i] = x;
}

enum class Mode { kIdentity, kSoft, kShifted, kWave };

__device__ float activate(float x, Mode mode) {
  switch (mode) {
    case Mode::kIdentity:
      return x;
    case Mode::kShifted:
      x += 1;  // Falls through.
    case Mode::kSoft:
      x = log1pf(expf(x));
      break;
    default:
      x = x > 0 ? sinf(x) : x * x;
  }
  return 2 * x;
}

__global__ void bias_act(const float* x, const float* bias, float* y, unsigned n, int width) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  float value = __ldg(x + i);
  if (bias != nullptr) value += bias[i % width];
  y[i] = activate(value, static_cast<Mode>((i ^ (i >> 2)) & 3));
}

// Front to back along a ray, until it is opaque.
__global__ void composite(const float* density, const float* colour, float* pixel, int samples) {
  density += blockIdx.x * samples;
  float light = 1, seen = 0;
  for (int k = 0; k < samples; ++k) {
    if (density[k] <= 0) continue;
    const float alpha = 1 - __expf(-density[k]);
    seen += light * alpha * colour[k];
    light *= 1 - alpha;
    if (light < 0.2f) break;
  }
  pixel[blockIdx.x] = seen;
}

__device__ void order(float& a, float& b) {
  if (a > b) {
    const float larger = a;
    a = b;
    b = larger;
  }
}

// The product of the middle two of six values.
__global__ void middle(const float* rows, float* out) {
  float sorted[6];
  const float* next = rows + 6 * threadIdx.x;
  for (float* place = sorted; place < sorted + 6;) *place++ = *next++;
  for (int pass = 5; pass > 0; --pass) {
    for (int j = 0; j < pass; ++j) order(sorted[j], sorted[j + 1]);
  }
  out[threadIdx.x] = sorted[2] * sorted[3];
}
