#include "runtime/cuda/cublas_library.h"

#include <dlfcn.h>

#include "runtime/base/error.h"

#define MOIETY_QUOTED(text) #text
#define MOIETY_CUBLAS_FILE(major) "libcublasLt.so." MOIETY_QUOTED(major)

namespace moiety::cuda {

void* find_cublas_function(const char* name) {
  // A global search finds what linking would have, such as a preloaded library's function.
  void* function = dlopen(MOIETY_CUBLAS_FILE(CUBLAS_VER_MAJOR), RTLD_LAZY | RTLD_GLOBAL) == nullptr
                       ? nullptr
                       : dlsym(RTLD_DEFAULT, name);
  if (function == nullptr) fail("cannot load cuBLASLt: ", dlerror());
  return function;
}

}  // namespace moiety::cuda
