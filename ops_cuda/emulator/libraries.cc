// Stands in for NVIDIA's driver and for cuBLAS, and holds callers to their documented rules.
#include "libraries.h"

#include <dlfcn.h>

#include <map>
#include <mutex>
#include <vector>

#include "emulator/emulator.h"
#include "math/half.h"

namespace gs::emulator {
namespace {

constexpr int kInvalidValue = 1, kOutOfMemory = 2, kNotFound = 500, kOutOfResources = 701;
constexpr int kPlainSharedBytes = 48 * 1024, kMaxSharedBytes = 227 * 1024;

// Compiled code is a shared library here, whose kernels each take one argument by address.
struct Kernel {
  void (*entry)(const void*);
  int max_threads, max_shared_bytes = kPlainSharedBytes;
};

// A copy to the host arrives only once the stream has been waited for.
thread_local std::vector<std::pair<void*, std::string>> downloads;

int device_attribute(int* value, int which, int) {
  const std::map<int, int> values{
      {16, mock.multiprocessors}, {75, 9}, {76, 0}, {97, kMaxSharedBytes}};
  return values.count(which) ? (*value = values.at(which), 0) : kInvalidValue;
}

int download(void* to, const char* from, size_t bytes, void*) {
  downloads.emplace_back(to, std::string(from, bytes));
  return 0;
}

int copy(void* to, const void* from, size_t bytes, void*) {
  std::memcpy(to, from, bytes);
  return 0;
}

int wait(void*) {
  log("wait");
  for (const auto& [to, bytes] : downloads) std::memcpy(to, bytes.data(), bytes.size());
  downloads.clear();
  return 0;
}

int load_library(void** library, const char* path, void*, void*, unsigned, void*, void*, unsigned) {
  if (mock.load_status) return mock.load_status;
  if (mock.runs_kernels && !(*library = dlopen(path, RTLD_NOW | RTLD_LOCAL))) {
    throw std::runtime_error(dlerror());
  }
  return 0;
}

int find_kernel(Kernel** kernel, void* library, const char* name) {
  static auto* const mutex = new std::mutex;
  static auto* const kernels = new std::map<void*, Kernel>;
  void* entry = mock.runs_kernels ? dlsym(library, name) : nullptr;
  if (mock.runs_kernels && !entry) return kNotFound;
  const void* bound = entry ? dlsym(library, (std::string(name) + "_bound").c_str()) : nullptr;
  const Kernel found{reinterpret_cast<void (*)(const void*)>(entry),
                     bound ? *static_cast<const int*>(bound) : 1024};
  const std::lock_guard lock(*mutex);
  *kernel = &kernels->try_emplace(entry, found).first->second;
  return 0;
}

int launch_kernel(const Kernel* kernel, unsigned blocks, unsigned, unsigned, unsigned x, unsigned y,
                  unsigned z, unsigned shared_bytes, void*, void** arguments, void**) {
  if (int(x * y * z) > kernel->max_threads) return kOutOfResources;
  if (int(shared_bytes) > kernel->max_shared_bytes) return kInvalidValue;
  if (mock.skips_compiled) return 0;
  launch({blocks}, {x, y, z}, [&] { kernel->entry(arguments[0]); }, shared_bytes);
  return 0;
}

// Calls visit(S{}) with the C++ type of a cudaDataType.
template <class Visit>
void with_data_type(int type, const Visit& visit) {
  type == 0   ? visit(float{})
  : type == 1 ? visit(double{})
  : type == 2 ? visit(math::Half<math::Float16>{})
              : visit(math::Half<math::BFloat16>{});
}

// By columns: c = alpha op(a) op(b), where beta must be 0.
int multiply(void*, int transpose_a, int transpose_b, int m, int n, int k, const void* alpha,
             const void* a, int a_type, int lda, long long a_stride, const void* b, int b_type,
             int ldb, long long b_stride, const void* beta, void* c, int c_type, int ldc,
             long long c_stride, int batches, int compute, int) {
  const bool is_wide = a_type == 1;
  const auto number = [&](const void* at) {
    return is_wide ? *static_cast<const double*>(at) : *static_cast<const float*>(at);
  };
  if (mock.blas_status) return mock.blas_status;
  if (lda < (transpose_a ? k : m) || ldb < (transpose_b ? n : k) || ldc < m || a_type != b_type ||
      a_type != c_type || is_wide != (compute == 70) || (compute == 77 && a_type != 0) ||
      number(beta) != 0) {
    throw std::logic_error("cuBLAS would refuse these arguments");
  }
  log("blas", compute);
  with_data_type(a_type, [&](auto element) {
    using S = decltype(element);
    std::vector<double> rows(size_t(m) * k), column(k);
    for (int64_t batch = 0; mock.runs_kernels && batch < batches; ++batch) {
      const S* left = static_cast<const S*>(a) + batch * a_stride;
      const S* right = static_cast<const S*>(b) + batch * b_stride;
      for (int64_t i = 0; i < m; ++i) {
        for (int64_t p = 0; p < k; ++p)
          rows[i * k + p] = left[transpose_a ? i * lda + p : p * lda + i];
      }
      for (int64_t j = 0; j < n; ++j) {
        for (int64_t p = 0; p < k; ++p) column[p] = right[transpose_b ? p * ldb + j : j * ldb + p];
        for (int64_t i = 0; i < m; ++i) {
          double sum = 0;
          for (int64_t p = 0; p < k; ++p) sum += rows[i * k + p] * column[p];
          static_cast<S*>(c)[batch * c_stride + j * ldc + i] =
              S(number(alpha) * sum + mock.blas_error);
        }
      }
    }
  });
  return 0;
}

int allocate_memory(void** memory, size_t bytes) {
  if (int64_t(bytes) > mock.max_allocation || !(*memory = std::malloc(bytes))) return kOutOfMemory;
  log("allocate", bytes);
  if (mock.runs_kernels) std::memset(*memory, 0xff, bytes);
  return 0;
}

template <class... Parameters>
int succeed(Parameters...) {
  return 0;
}

template <class Pointer>
void* erased(Pointer pointer) {
  return reinterpret_cast<void*>(+pointer);
}

const std::map<std::string, void*>& functions() {
  static const auto* const table = new std::map<std::string, void*>{
      {"cuInit", erased(succeed<unsigned>)},
      {"cuDevicePrimaryCtxRetain", erased(succeed<void**, int>)},
      {"cuCtxSetCurrent", erased(succeed<void*>)},
      {"cuStreamCreate", erased(succeed<void**, unsigned>)},
      {"cuKernelGetFunction", erased(succeed<void**, void*>)},
      {"cuDriverGetVersion",
       erased([](int* version) { return *version = mock.driver_version, 0; })},
      {"cuGetErrorString",
       erased([](int, const char** text) { return *text = nullptr, kInvalidValue; })},
      {"cuCtxGetDevice", erased([](int* ordinal) { return *ordinal = mock.ordinal, 0; })},
      {"cuDeviceGetAttribute", erased(device_attribute)},
      {"cuDeviceGetName",
       erased([](char* name, int, int) { return std::strcpy(name, "emulator"), 0; })},
      {"cuDeviceTotalMem_v2",
       erased([](size_t* bytes, int) { return *bytes = mock.memory_bytes, 0; })},
      {"cuMemAlloc_v2", erased(allocate_memory)},
      {"cuMemFree_v2", erased([](void* memory) { return std::free(memory), 0; })},
      {"cuMemcpyDtoHAsync_v2", erased(download)},
      {"cuMemcpyHtoDAsync_v2", erased(copy)},
      {"cuMemcpyDtoDAsync_v2", erased(copy)},
      {"cuMemsetD8Async", erased([](void* to, unsigned char value, size_t bytes, void*) {
         return std::memset(to, value, bytes), 0;
       })},
      {"cuStreamSynchronize", erased(wait)},
      {"cuLibraryLoadFromFile", erased(load_library)},
      {"cuLibraryGetKernel", erased(find_kernel)},
      {"cuKernelSetAttribute", erased([](int, int bytes, Kernel* kernel, int) {
         return bytes > kMaxSharedBytes ? kInvalidValue : (kernel->max_shared_bytes = bytes, 0);
       })},
      {"cuLaunchKernel", erased(launch_kernel)},
      {"cublasCreate_v2", erased([](void** handle) { return *handle = &mock, 0; })},
      {"cublasSetStream_v2", erased(succeed<void*, void*>)},
      {"cublasSetMathMode", erased(succeed<void*, int>)},
      {"cublasGemmStridedBatchedEx", erased(multiply)}};
  return *table;
}

}  // namespace

std::shared_ptr<void> allocate(int64_t bytes) {
  void* memory;
  if (allocate_memory(&memory, std::max<int64_t>(bytes, 1))) throw std::bad_alloc();
  return {memory, std::free};
}

}  // namespace gs::emulator

void* gs::cuda::find_function(Library library, const char* name) {
  if (library == Library::kBlas && !emulator::mock.has_blas) return nullptr;
  return emulator::functions().at(name);
}
