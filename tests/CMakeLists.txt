find_package(GTest REQUIRED)

# The sanitizers' builds compile little more than Sanitized.cmake runs.
set(sanitized_commands system/media system/urgent_stop system/watchdog)
if(MOIETY_SANITIZE STREQUAL thread)
  set(folders runtime/core parallel model/decoder launcher/checkpoint launcher/losses/contrastive
    ${sanitized_commands})
elseif(MOIETY_SANITIZE)
  set(folders runtime parallel model launcher ${sanitized_commands})
elseif(MOIETY_TEST_FOLDERS)
  set(folders ${MOIETY_TEST_FOLDERS})
else()
  set(folders runtime parallel model launcher system)
endif()
list(JOIN folders | folders)

add_library(moiety_plain_attention STATIC support/plain_attention.cc)
target_link_libraries(moiety_plain_attention PUBLIC moiety_runtime oneDNN)

add_library(moiety_test_objects OBJECT)
moiety_add_sources(moiety_test_objects ONLY "support|${folders}"
  EXCEPT "support/plain_attention|system/preload" UNITS runtime "parallel|model" launcher system)
target_link_libraries(moiety_test_objects PUBLIC moiety_launcher moiety_plain_attention GTest::gmock)
target_compile_definitions(moiety_test_objects PUBLIC MOIETY_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
# -Og compiles as quickly as -O0, whose slow copies of templates the linker would also give the
# libraries. GCC guesses badly at that level which values are uninitialized.
set(test_optimization -Og $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
target_compile_options(moiety_test_objects PRIVATE ${test_optimization})
add_executable(moiety_tests)
target_link_libraries(moiety_tests PRIVATE moiety_test_objects)

set(environment
  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OPENBLAS_NUM_THREADS=1
  OMP_WAIT_POLICY=passive
  # Open MPI leaks, and uses its locks in ways that ThreadSanitizer objects to. A failed job joins
  # no threads. A finding must not pass for the status 1 that a test expects.
  # Recording where each block was allocated is slow, so that is left to a run by hand.
  ASAN_OPTIONS=detect_leaks=0:exitcode=66:malloc_context_size=0
  UBSAN_OPTIONS=print_stacktrace=1:exitcode=66
  "TSAN_OPTIONS=halt_on_error=1:report_mutex_bugs=0:report_thread_leaks=0:detect_deadlocks=0:suppressions=${CMAKE_CURRENT_SOURCE_DIR}/tsan.supp")

# Runs the tests that `filter` picks. Further arguments go before the program.
function(moiety_add_tests name filter)
  add_test(NAME ${name}
           COMMAND ${ARGN} $<TARGET_FILE:moiety_tests> --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment}" TIMEOUT 1200)
endfunction()

if(MOIETY_SANITIZE)
  include(Sanitized.cmake)
  return()
endif()

moiety_add_tests(ranks "Ranks*" ${MPIEXEC_EXECUTABLE} --oversubscribe -np 5)
set_tests_properties(ranks PROPERTIES COST 2)

foreach(preload file_faults file_systems)
  add_library(${preload} MODULE system/preload/${preload}.cc)
  set_target_properties(${preload} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  add_dependencies(moiety_tests moiety ${preload})
endforeach()

moiety_add_tests(cpu "-Ranks*:Command*:*_cuda*")
moiety_add_tests(cuda "*_cuda*")
set_tests_properties(cuda PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED  \\] 0 tests")
moiety_add_tests(commands "Command*")
set_tests_properties(commands PROPERTIES COST 3)  # the longest start first

if(TARGET moiety_Avx512)
  add_test(NAME vector_code_is_private
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/runtime/cpu/vector_code_is_private.sh
                   $<TARGET_OBJECTS:moiety_Avx512>)
endif()

add_test(NAME layers COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/layers_test.py)
add_test(NAME kills
         COMMAND ${PROJECT_SOURCE_DIR}/tools/kill_trial.py --kills 4 --program $<TARGET_FILE:moiety>)
add_test(NAME kills_with_all_axes
         COMMAND ${PROJECT_SOURCE_DIR}/tools/kill_trial.py --kills 2 --ranks 4
                 --program $<TARGET_FILE:moiety> parallel.pipeline=2 parallel.context=2
                 parallel.shard_weights=true train.micro_batch=2)
add_test(NAME sweep
         COMMAND ${PROJECT_SOURCE_DIR}/tools/sweep/sweep.py --seeds 4 --program $<TARGET_FILE:moiety>)
add_test(NAME slurm COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/system/slurm_test.sh $<TARGET_FILE:moiety>)
add_test(NAME install COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/system/install_test.sh
                              ${CMAKE_COMMAND} ${PROJECT_BINARY_DIR})
set_tests_properties(install kills kills_with_all_axes slurm sweep PROPERTIES
  ENVIRONMENT "${environment}" TIMEOUT 1200 SKIP_RETURN_CODE 77)

if(MOIETY_WITH_CUDA)
  add_subdirectory(standin)
endif()
