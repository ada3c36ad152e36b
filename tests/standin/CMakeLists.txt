# The stand-in for a GPU. A program that links it is otherwise unchanged: these objects define the
# functions of CUDA, cuBLASLt and NCCL that it calls, and so the real ones are left out.
moiety_find_library(OpenBLAS cblas.h openblas)
add_library(moiety_standin OBJECT)
moiety_add_sources(moiety_standin ONLY [a-z]+/ EXCEPT tests/ UNITS core cuda dry libraries ptx)
target_link_libraries(moiety_standin PUBLIC moiety_parallel moiety_plain_attention OpenBLAS)
target_compile_definitions(moiety_standin PRIVATE MOIETY_PTX_FOLDER="${MOIETY_PTX_FOLDER}")
# Each PTX instruction rounds by itself, so the compiler must fuse none.
target_compile_options(moiety_standin PRIVATE -O2 -ftree-vectorize -march=haswell -ffp-contract=off)
# The program looks these up by name.
target_link_options(moiety_standin PUBLIC LINKER:--export-dynamic-symbol=cublasLt*)

# Sends the program's calls of one of its own functions, by its symbol, to the stand-in.
function(moiety_standin_wraps target name symbol)
  target_compile_definitions(${target} PRIVATE MOIETY_${name}_SYMBOL="${symbol}")
  target_link_options(${target} PUBLIC LINKER:--wrap=${symbol})
endfunction()
moiety_standin_wraps(moiety_standin AMPERE_GEMM
  _ZN6moiety4cuda18launch_ampere_gemmERKNS_4GemmERKNS_10GroupTableEP11CUstream_st)
moiety_standin_wraps(moiety_standin HOPPER_GEMM
  _ZN6moiety4cuda18launch_hopper_gemmERKNS_11GroupedGemmERKNS_14SwiGluEpilogueEiP11CUstream_st)
moiety_standin_wraps(moiety_standin CUDNN_ATTENTION
  _ZN6moiety4cuda20make_cudnn_attentionEP11CUstream_stRKNS_15AttentionLimitsE)

add_executable(moiety-standin $<TARGET_OBJECTS:moiety> mpi_switch.cc self_test_switch.cc)
target_link_libraries(moiety-standin PRIVATE moiety_standin moiety_launcher)
moiety_standin_wraps(moiety-standin NEEDS_MPI _ZN6moiety9needs_mpiEv)
moiety_standin_wraps(moiety-standin SELF_TEST
  _ZN6moiety21require_right_answersERKNS_5WorldERNS_6DeviceENS_5DTypeE)

add_executable(planted_faults planted_faults.cc)
target_link_libraries(planted_faults PRIVATE moiety_standin moiety_parallel)

# Every test again, now with a GPU, and those of the stand-in itself.
add_executable(moiety_tests-standin)
moiety_add_sources(moiety_tests-standin ONLY tests/)
target_link_libraries(moiety_tests-standin PRIVATE moiety_standin moiety_test_objects)
target_compile_options(moiety_tests-standin PRIVATE ${test_optimization})
add_dependencies(moiety_tests-standin moiety moiety-standin planted_faults)

# `tools/test` runs those without the label, and with --standin all.
function(moiety_standin_test name label capability)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 1200 LABELS "${label}"
    ENVIRONMENT "${environment};STANDIN_CAPABILITY=${capability}")
endfunction()
set(too_large LargeAttention.*:LargeHead.*)  # for the time that CI has
set(tests $<TARGET_FILE:moiety_tests-standin> --gtest_brief=1)
# The KnownAnswers tests and the commands cover the self-test, which 75 more ranks would only repeat.
set(gpu_check env STANDIN_SELF_TEST=0 python3 -B ${PROJECT_SOURCE_DIR}/tools/gpu-check/gpu_check.py
  --minutes 30 --standin $<TARGET_FILE:moiety-standin>)

moiety_standin_test(standin_ops "" 80 ${tests} --gtest_filter=Ops.*_cuda)
moiety_standin_test(standin_faults "" 80 ${tests} --gtest_filter=PlantedFaults.*)
moiety_standin_test(standin_each_gpu standin 80 ${tests} --gtest_filter=FastPathsOfEachGpu.*)
moiety_standin_test(standin_ampere standin 80 ${tests} --gtest_filter=*_cuda*-Ops.*:${too_large})
# Only bf16 takes other paths on Hopper than on Ampere, so these run fp32 on one of the two.
moiety_standin_test(standin_hopper standin 90 ${tests} --gtest_filter=*_cuda*-Ops.*_fp32_on_cuda:${too_large})
moiety_standin_test(standin_gpu_check_ampere standin 80 ${gpu_check} --out gpu-check-ampere --bf16 --quick)
moiety_standin_test(standin_gpu_check_hopper standin 90 ${gpu_check} --out gpu-check-hopper)
moiety_standin_test(standin_commands standin 90 ${tests} --gtest_filter=StandInCommands.*:Declarations.*)
moiety_standin_test(standin_memory standin 90 ${tests} --gtest_filter=LargeExamples.*:MemoryPlanOf*:RandomJobs.*/?:RandomJobs.*/??)
set_tests_properties(standin_gpu_check_ampere standin_gpu_check_hopper standin_ampere PROPERTIES COST 4)
