add_library(moiety_model STATIC)
moiety_add_sources(moiety_model UNITS hf)
target_link_libraries(moiety_model PUBLIC moiety_parallel)
moiety_add_protos(moiety_model)
