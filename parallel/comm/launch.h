// What the environment says about how this process was started.
#pragma once

#include <string>

namespace moiety {

// Tells this host from the job's others.
std::string host_name();

// Whether mpirun, or srun with an MPI plugin, started it.
bool started_by_mpi_launcher();

// Whether it may have peers. One that has none starts sooner without an MpiSession.
bool needs_mpi();

// Whether it is one rank, though its Slurm job has room for more.
bool runs_alone_in_larger_job();

// For a process that is alone in its MPI job. Refuses it if its launcher started several.
void refuse_separate_copies();

}  // namespace moiety
