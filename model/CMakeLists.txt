add_library(moiety_model STATIC)
moiety_add_folders(moiety_model . blocks config decoder hf hf/families media mixers moe nn)
target_link_libraries(moiety_model PUBLIC moiety_parallel)
moiety_add_protos(moiety_model)
