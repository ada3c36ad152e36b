add_library(moiety_runtime STATIC)
moiety_add_sources(moiety_runtime EXCEPT "cpu/vector_kernels|cuda/")
target_include_directories(moiety_runtime PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
target_compile_features(moiety_runtime INTERFACE cxx_std_20)
target_link_libraries(moiety_runtime
  PUBLIC Threads::Threads absl::strings absl::str_format nlohmann_json::nlohmann_json xxHash
  PRIVATE absl::symbolize OpenMP::OpenMP_CXX oneDNN hwy::hwy)

# The kernels, once for each instruction set. Nothing else is compiled for more than the plain one.
set(kernel_optimization -O3)
if(MOIETY_SANITIZE)
  set(kernel_optimization -O1)
endif()
function(moiety_vector_kernels name highway_target)
  add_library(moiety_${name} OBJECT cpu/vector_kernels.cc)
  target_include_directories(moiety_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(moiety_${name} PRIVATE hwy::hwy)
  target_compile_definitions(moiety_${name} PRIVATE
    MOIETY_KERNEL_TABLE=k${name}Kernels MOIETY_HIGHWAY_TARGET=${highway_target})
  target_compile_options(moiety_${name} PRIVATE
    ${kernel_optimization} -ffp-contract=fast -fno-math-errno ${ARGN})
  target_sources(moiety_runtime PRIVATE $<TARGET_OBJECTS:moiety_${name}>)
endfunction()
if(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
  moiety_vector_kernels(Neon HWY_NEON -march=armv8-a+crypto)
else()
  moiety_vector_kernels(Avx2 HWY_AVX2 -march=haswell -mtune=generic -maes -mpclmul)
  moiety_vector_kernels(Avx512 HWY_AVX3 -march=skylake-avx512 -maes -mpclmul)
endif()

if(MOIETY_WITH_CUDA)
  moiety_add_sources(moiety_runtime ONLY cuda/ EXCEPT cuda/cudnn_attention UNITS cuda)
  target_sources(moiety_runtime PRIVATE cuda/launch.cu cuda/sort.cu)
  # The tests' stand-in for a GPU runs the PTX from which the machine code is made.
  set(MOIETY_PTX_FOLDER ${PROJECT_BINARY_DIR}/ptx CACHE INTERNAL "")
  file(MAKE_DIRECTORY ${MOIETY_PTX_FOLDER})
  target_compile_options(moiety_runtime PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:${MOIETY_GENCODE};--keep;--keep-dir=${MOIETY_PTX_FOLDER}>")
  target_compile_definitions(moiety_runtime PUBLIC MOIETY_WITH_CUDA)
  target_link_libraries(moiety_runtime PUBLIC CUDA::cudart_static CUDA::cublasLt)
endif()

# One file that compiles slowly, kept apart so that few changes rebuild it.
function(moiety_fast_path name source headers)
  add_library(moiety_${name} OBJECT ${source})
  target_include_directories(moiety_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(moiety_${name} SYSTEM PRIVATE ${headers})
  target_sources(moiety_runtime PRIVATE $<TARGET_OBJECTS:moiety_${name}>)
  target_compile_definitions(moiety_runtime PUBLIC MOIETY_WITH_${name})
endfunction()

function(moiety_cutlass_kernel name source)
  moiety_fast_path(${name} ${source} ${CUTLASS_INCLUDE_DIR})
  # With its assertions in, the compiler runs the matrix instructions one at a time.
  target_compile_definitions(moiety_${name} PRIVATE NDEBUG)
  target_compile_options(moiety_${name} PRIVATE --expt-relaxed-constexpr -Xptxas=--warn-on-spills)
endfunction()

if(MOIETY_WITH_CUTLASS)
  moiety_cutlass_kernel(CUTLASS cuda/ampere_gemm.cu)
  target_compile_options(moiety_CUTLASS PRIVATE "${MOIETY_AMPERE_GEMM_GENCODE}")
  target_include_directories(moiety_runtime SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})  # its version
endif()

if(MOIETY_WITH_HOPPER_GEMM)
  moiety_cutlass_kernel(HOPPER_GEMM cuda/hopper/gemm.cu)
  set_target_properties(moiety_HOPPER_GEMM PROPERTIES CUDA_ARCHITECTURES 90a-real)
  # Two warps apply SwiGLU to a whole tile, and round the results to bf16.
  target_compile_options(moiety_HOPPER_GEMM PRIVATE --use_fast_math)
endif()

if(MOIETY_WITH_CUDNN)
  moiety_fast_path(CUDNN cuda/cudnn_attention.cc ${CUDNN_FRONTEND_INCLUDE_DIR})
  target_compile_definitions(moiety_CUDNN PRIVATE CUDNN_FRONTEND_SKIP_JSON_LIB)
  # It only describes work, and optimising it would only slow the build.
  target_compile_options(moiety_CUDNN PRIVATE -O0)
  target_link_libraries(moiety_CUDNN PRIVATE cuDNN CUDA::cudart_static)
  target_link_libraries(moiety_runtime PUBLIC cuDNN CUDA::nvrtc)
  target_compile_definitions(moiety_runtime INTERFACE  # for a test without a GPU
    $<BUILD_INTERFACE:MOIETY_DRIVER_STUB="${CUDA_cuda_driver_LIBRARY}">)
endif()
