// A dry run plays its other ranks through MPI, which a lone process would not start. The linker's
// --wrap sends the program's question here.
#include "tests/standin/core/settings.h"

namespace moiety::standin {

bool real_needs_mpi() asm("__real_" MOIETY_NEEDS_MPI_SYMBOL);
bool wrapped_needs_mpi() asm("__wrap_" MOIETY_NEEDS_MPI_SYMBOL);

bool wrapped_needs_mpi() { return settings().ranks > 1 || real_needs_mpi(); }

}  // namespace moiety::standin
