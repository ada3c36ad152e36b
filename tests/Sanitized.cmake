# What the sanitizers' builds run. Their code is many times slower, so they leave out large cases,
# and take a few of the tests that start the program, which has the sanitizer too.
add_dependencies(moiety_tests moiety)

moiety_add_tests(ranks "Ranks*-*.RebalancingEvens*:*.ACollapsedRouter*:*.TheDoctor*:*.OtherAxesMatch*:*.PairedPassesMatch*"
  ${MPIEXEC_EXECUTABLE} --oversubscribe -np 5)
# The first has the threads of the saver, the data feed and the decoders all at work.
moiety_add_tests(commands "CommandMediaData.Background*:CommandWatchdog.*:CommandUrgentStop.*")

if(MOIETY_SANITIZE STREQUAL thread)
  set(on_avx2 "Core*_avx2:Decoder*_avx2:Memory*_avx2:Pinned*_avx2:Timeline*_avx2")
  moiety_add_tests(streams "CpuStream*:ExchangeWatch*:Checkpoint.TrainingDuring*:${on_avx2}")
else()
  moiety_add_tests(cpu "-Ranks*:Command*:*Large*:*Repeats*:*_gpu_tiles*:*_cuda*")
  target_compile_options(moiety_test_objects PRIVATE -fno-sanitize=undefined)  # in the tests' own code
endif()
