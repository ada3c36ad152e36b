file(GLOB sources CONFIGURE_DEPENDS *.cc)
if(NOT MOIETY_WITH_CUDA)
  list(FILTER sources EXCLUDE REGEX nccl)
endif()
add_library(moiety_parallel STATIC ${sources})
target_link_libraries(moiety_parallel PUBLIC moiety_runtime MPI::MPI_C
  $<$<BOOL:${MOIETY_WITH_CUDA}>:NCCL>)
target_compile_definitions(moiety_parallel PUBLIC OMPI_SKIP_MPICXX)
