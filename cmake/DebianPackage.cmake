# `cpack` in the build folder writes moiety_VERSION_ARCHITECTURE.deb.
set(CPACK_GENERATOR DEB)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_PACKAGE_CONTACT "The moiety developers" CACHE STRING "The Debian package's maintainer")
set(CPACK_PACKAGE_DESCRIPTION
  "One program with its own autograd, whose experts are spread over the ranks.
The package also has the manual, examples, moiety-tokenize, and a CMake
package of the runtime and the expert-parallel layer.")
set(CPACK_STRIP_FILES ON)
# The default example names its text by the path that it will have, not by where it is staged.
set(CPACK_SET_DESTDIR ON)
set(CPACK_INSTALL_PREFIX /usr)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS openmpi-bin)  # even one rank starts a daemon of Open MPI's
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS python3-venv)  # for moiety-tokenize
set(CPACK_DEBIAN_PACKAGE_SUGGESTS  # for the CMake package
  "cmake, g++, libabsl-dev, libdnnl-dev, libhwy-dev, libopenmpi-dev, libxxhash-dev, nlohmann-json3-dev")
include(CPack)
