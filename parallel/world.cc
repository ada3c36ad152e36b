#include "parallel/world.h"

#include <cstdlib>

#include "parallel/mpi_wait.h"
#include "runtime/core/error.h"

namespace moiety {

MpiSession::MpiSession() {
  if (std::getenv("PMIX_RANK") == nullptr && std::getenv("PMI_RANK") == nullptr &&
      std::getenv("OMPI_COMM_WORLD_RANK") == nullptr) {
    // A lone process needs no daemon and no network, and starts 0.3 s sooner without them.
    setenv("OMPI_MCA_ess_singleton_isolated", "1", 0);
    setenv("OMPI_MCA_pml", "ob1", 0);
    setenv("OMPI_MCA_btl", "self", 0);
  }
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
  if (provided < MPI_THREAD_MULTIPLE) fail("this MPI was built without MPI_THREAD_MULTIPLE");
}

MpiSession::~MpiSession() { MPI_Finalize(); }

int exit_status_of(const std::exception& error) {
  return dynamic_cast<const InputError*>(&error) != nullptr ? 2 : 1;
}

World::World(MPI_Comm ranks) : handle_(ranks) {
  MPI_Comm_rank(handle_, &rank_);
  MPI_Comm_size(handle_, &size_);
  MPI_Comm host = MPI_COMM_NULL;
  MPI_Comm_split_type(handle_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &host);
  MPI_Comm_rank(host, &local_rank_);
  MPI_Comm_size(host, &local_size_);
  MPI_Comm_free(&host);
}

void World::finish(const char* what, const std::function<void(MPI_Request*)>& start) const {
  MPI_Request request = MPI_REQUEST_NULL;
  start(&request);
  wait_for_requests({&request, 1}, what, timeout_s_);
}

// MPI only advises that an all-reduce give every rank the same bits.
void World::sum(std::span<double> values, const char* what) const {
  const auto count = static_cast<int>(values.size());
  const std::vector<double> own(values.begin(), values.end());
  finish(what, [&](MPI_Request* request) {
    MPI_Ireduce(own.data(), values.data(), count, MPI_DOUBLE, MPI_SUM, 0, handle_, request);
  });
  finish(what, [&](MPI_Request* request) {
    MPI_Ibcast(values.data(), count, MPI_DOUBLE, 0, handle_, request);
  });
}

int64_t World::minimum(int64_t value, const char* what) const {
  int64_t least = 0;
  finish(what, [&](MPI_Request* request) {
    MPI_Iallreduce(&value, &least, 1, MPI_INT64_T, MPI_MIN, handle_, request);
  });
  return least;
}

std::string World::broadcast(std::string text, int from, const char* what) const {
  auto length = static_cast<int>(text.size());
  finish(what,
         [&](MPI_Request* request) { MPI_Ibcast(&length, 1, MPI_INT, from, handle_, request); });
  text.resize(length);
  finish(what, [&](MPI_Request* request) {
    MPI_Ibcast(text.data(), length, MPI_CHAR, from, handle_, request);
  });
  return text;
}

std::vector<std::string> World::gather_to_all(const std::string& text, const char* what) const {
  const auto length = static_cast<int>(text.size());
  std::vector<int> lengths(size_);
  finish(what, [&](MPI_Request* request) {
    MPI_Iallgather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, handle_, request);
  });
  std::vector<int> starts{0};
  for (const int each : lengths) starts.push_back(starts.back() + each);
  std::string joined(starts.back(), '\0');
  finish(what, [&](MPI_Request* request) {
    MPI_Iallgatherv(text.data(), length, MPI_CHAR, joined.data(), lengths.data(), starts.data(),
                    MPI_CHAR, handle_, request);
  });
  std::vector<std::string> texts(size_);
  for (int rank = 0; rank < size_; ++rank) texts[rank] = joined.substr(starts[rank], lengths[rank]);
  return texts;
}

void World::together(const char* what, const std::function<void()>& action) const {
  std::string report;  // the exit status as one byte, and the message
  try {
    action();
  } catch (const std::exception& error) {
    report = static_cast<char>(exit_status_of(error)) + std::string(error.what());
  }
  const auto first = static_cast<int>(minimum(report.empty() ? size_ : rank_, what));
  if (first == size_) return;
  report = broadcast(report, first, what);
  throw AgreedFailure(concat(report.substr(1), first == 0 ? "" : concat(" (rank ", first, ")")),
                      report.front());
}

}  // namespace moiety
