# What `cmake --install` writes. docs/install.md lists it.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(shared ${CMAKE_INSTALL_DATADIR}/moiety)
file(RELATIVE_PATH shared_from_bin ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_DATADIR}/moiety)
file(RELATIVE_PATH manual_from_bin ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_DOCDIR})
target_compile_definitions(moiety PRIVATE
  MOIETY_SHARED_FILES="${shared_from_bin}" MOIETY_MANUAL="${manual_from_bin}")

install(TARGETS moiety)
install(FILES README.md CHANGELOG.md CONTRIBUTING.md TYPE DOC)
install(DIRECTORY docs TYPE DOC)
install(PROGRAMS tools/slurm/train.sbatch DESTINATION ${shared})
install(DIRECTORY examples DESTINATION ${shared})
configure_file(cmake/InstallExample.cmake.in InstallExample.cmake @ONLY)
install(SCRIPT ${PROJECT_BINARY_DIR}/InstallExample.cmake)

# The tokenize tool, as its sources and a script that gets their libraries on first use.
configure_file(cmake/moiety-tokenize.in installed/moiety-tokenize @ONLY)
install(PROGRAMS ${PROJECT_BINARY_DIR}/installed/moiety-tokenize TYPE BIN)
install(DIRECTORY tools/tokenize/moiety_tokenize DESTINATION ${shared}/tokenize
  PATTERN __pycache__ EXCLUDE)
install(FILES tools/requirements/tokenize.txt DESTINATION ${shared}/tokenize RENAME requirements.txt)

# The CMake package, with the targets moiety::runtime and moiety::parallel.
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/moiety)
foreach(library runtime parallel)
  set_target_properties(moiety_${library} PROPERTIES EXPORT_NAME ${library})
  install(TARGETS moiety_${library} EXPORT moiety
    INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/moiety)
  install(DIRECTORY ${library} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/moiety
    FILES_MATCHING PATTERN *.h)
endforeach()
install(EXPORT moiety NAMESPACE moiety:: FILE moietyTargets.cmake DESTINATION ${package})
configure_file(cmake/moietyConfig.cmake.in installed/moietyConfig.cmake @ONLY)
write_basic_package_version_file(installed/moietyConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/Dependencies.cmake ${PROJECT_BINARY_DIR}/installed/moietyConfig.cmake
  ${PROJECT_BINARY_DIR}/installed/moietyConfigVersion.cmake DESTINATION ${package})
