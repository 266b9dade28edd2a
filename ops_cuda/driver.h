// What we use of NVIDIA's driver. It needs no CUDA toolkit, and does not depend on the version of
// one.
#pragma once

#include "core/placement.h"
#include "libraries.h"

namespace gs::cuda {

// Contexts, streams, libraries, kernels and addresses on a GPU are all the size of a pointer.
using Handle = void*;

template <class... Parameters>
struct DriverFunction : Function<Parameters...> {
  explicit DriverFunction(const char* name) : Function<Parameters...>(Library::kDriver, name) {}

  // Throws an `Error` unless it succeeds.
  template <class Error = std::runtime_error>
  void checked(Parameters... arguments) const;
};

struct Driver {
  DriverFunction<int*> version{"cuDriverGetVersion"};
  DriverFunction<int, const char**> describe_error{"cuGetErrorString"};
  DriverFunction<int*> current_device{"cuCtxGetDevice"};
  DriverFunction<int*, int, int> device_attribute{"cuDeviceGetAttribute"};
  DriverFunction<char*, int, int> device_name{"cuDeviceGetName"};
  DriverFunction<size_t*, int> device_memory{"cuDeviceTotalMem_v2"};
  DriverFunction<void*, const void*, size_t, Handle> download{"cuMemcpyDtoHAsync_v2"};
  DriverFunction<void*, const void*, size_t, Handle> upload{"cuMemcpyHtoDAsync_v2"};
  DriverFunction<void*, const void*, size_t, Handle> copy{"cuMemcpyDtoDAsync_v2"};
  DriverFunction<void*, unsigned char, size_t, Handle> set{"cuMemsetD8Async"};
  DriverFunction<Handle> wait{"cuStreamSynchronize"};
  DriverFunction<Handle*, const char*, void*, void*, unsigned, void*, void*, unsigned> load_library{
      "cuLibraryLoadFromFile"};
  DriverFunction<Handle*, Handle, const char*> find_kernel{"cuLibraryGetKernel"};
  DriverFunction<Handle*, Handle> load_kernel{"cuKernelGetFunction"};
  DriverFunction<int, int, const void*, int> set_kernel_attribute{"cuKernelSetAttribute"};
  DriverFunction<const void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                 Handle, void**, void**>
      launch{"cuLaunchKernel"};
};

const Driver& driver();

// The newest CUDA that it runs, such as "12.4". It is empty if there is no driver.
std::string driver_version();

template <class... Parameters>
template <class Error>
void DriverFunction<Parameters...>::checked(Parameters... arguments) const {
  if (const int status = (*this)(arguments...)) {
    const char* cause = nullptr;
    driver().describe_error(status, &cause);
    throw Error(std::string(this->name()) + " failed: " + (cause ? cause : std::to_string(status)));
  }
}

struct Card {
  int ordinal;
  std::string name;
  // 86 for compute capability 8.6.
  int capability;
  int64_t multiprocessors, memory_bytes, max_shared_bytes;

  // That of the context which the framework has made current.
  static const Card& current();

  // As many as keep it busy.
  int64_t enough_threads() const { return 1024 * multiprocessors; }
};

class Stream final : public Transfers {
 public:
  explicit Stream(Handle handle) : handle(handle) {}

  const Handle handle;

  void download(const void* from, int64_t bytes, void* to) override;
  void upload(const void* from, int64_t bytes, void* to) override;
  void wait() override;
  void copy(const void* from, int64_t bytes, void* to);
  void set(void* to, unsigned char value, int64_t bytes);
};

}  // namespace gs::cuda
