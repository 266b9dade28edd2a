#include "libraries.h"

#include <dlfcn.h>

namespace gs::cuda {
namespace {

// A second cuBLAS would take hundreds of megabytes, so only one that is loaded already will do.
void* loaded_blas() {
  for (const char* name : {"libcublas.so.12", "libcublas.so.13"}) {
    if (void* library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD)) return library;
  }
  return nullptr;
}

}  // namespace

void* find_function(Library library, const char* name) {
  void* handle = library == Library::kBlas ? loaded_blas() : dlopen("libcuda.so.1", RTLD_LAZY);
  return handle ? dlsym(handle, name) : nullptr;
}

}  // namespace gs::cuda
