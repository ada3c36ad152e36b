// Every rank's tokens choose alike, so one rank's made-up choices give the whole table of counts
// that TokenRoute::finish reads.
#include "tests/standin/dry/routing.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <optional>
#include <span>
#include <utility>

#include "runtime/kernels/dispatch.h"
#include "runtime/kernels/gather.h"
#include "runtime/kernels/identity_experts.h"
#include "runtime/kernels/routing.h"
#include "tests/standin/core/findings.h"
#include "tests/standin/core/memory.h"
#include "tests/standin/core/settings.h"
#include "tests/standin/dry/choices.h"

namespace moiety::standin {
namespace {

using Numbers = std::vector<int32_t>;

template <class Kernel>
struct Launched {
  Kernel kernel;
  int64_t rows;

  explicit Launched(void** arguments)
      : kernel(*static_cast<Kernel*>(arguments[0])), rows(*static_cast<int64_t*>(arguments[1])) {}
};

// A dispatch whose counts have not been read yet.
struct UnreadCounts {
  Launched<kernels::KeyByPeer> keys;
  kernels::ChooseDestinations replicas;
};

struct DryRouting {
  kernels::TopK router{};
  kernels::ChooseDestinations replicas{};
  std::vector<UnreadCounts> unread;
  std::optional<Launched<kernels::IndexGroups>> grouping;
};

DryRouting& dry_routing() { return never_destroyed<DryRouting>(); }

const int32_t* uploaded(const int32_t* address) {
  return reinterpret_cast<int32_t*>(bytes_at(address));
}

// For a rank that has all experts. Skew favours the first k.
void make_up_starts(std::span<int32_t> starts, int64_t choices) {
  const int k = dry_routing().router.k;
  std::vector<bool> favoured(starts.size() - 1);
  std::fill_n(favoured.begin(), k, true);
  for (const int32_t expert : make_up_choices(choices / k, k, favoured, draw_load()))
    ++starts[expert + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
}

class MadeUpCounts {
 public:
  // `table` is where the counts would be on the device.
  MadeUpCounts(const UnreadCounts& unread, const int32_t* table, int64_t size)
      : hop_(unread.keys.kernel),
        replicas_(unread.replicas),
        tokens_(unread.keys.rows),
        peer_of_(uploaded(hop_.peer_of), hop_.destination_count),
        width_(size / hop_.peers),
        self_((hop_.counts - table) / width_),
        chunks_((width_ - 1) / ((relays() ? 2 : 1) * hop_.peers + hop_.destination_count)) {}

  // One row for each peer: see TokenRoute::Counts.
  void fill(std::span<int32_t> table) {
    count(fresh_destinations());
    for (int64_t peer = 0; peer < hop_.peers; ++peer) {
      const std::span<int32_t> row = table.subspan(peer * width_, width_);
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        for (int64_t to = 0; to < hop_.peers; ++to) {
          const int32_t rows = rows_[chunk * hop_.peers + to];
          if (rows > 0) row[1 + chunk * hop_.peers + target_for(peer, to)] += rows;
        }
      }
      const auto starts = row.first(1 + chunks_ * hop_.peers);
      std::partial_sum(starts.begin(), starts.end(), starts.begin());
      const auto rest = std::ranges::copy(choices_, starts.end()).out;
      if (relays()) std::ranges::copy(reached_, rest);
    }
  }

 private:
  bool relays() const { return hop_.reached != nullptr; }

  Range peers_on_host_of(int64_t peer) const {
    const int64_t first_peer = settings().rank - self_;
    const int64_t size = settings().ranks_per_host;
    const int64_t first = (first_peer + peer) / size * size - first_peer;
    return {larger(0, first), smaller(hop_.peers, first + size)};
  }

  // Where `sender` sends what this rank sends to `peer`: with a relay, to its own place on that
  // host.
  int64_t target_for(int64_t sender, int64_t peer) const {
    if (!relays()) return peer;
    const Range there = peers_on_host_of(peer);
    return there.begin + (sender - peers_on_host_of(sender).begin) % there.size();
  }

  Numbers fresh_destinations() const {
    const auto destination = [&, table = uploaded(replicas_.table)](int64_t expert, int32_t token) {
      return table[expert * replicas_.parts + token % replicas_.parts];
    };
    std::vector<bool> own(dry_routing().router.experts);
    for (int64_t expert = 0; expert < std::ssize(own); ++expert)
      own[expert] = destination(expert, 0) / hop_.slots == self_;
    Numbers chosen = make_up_choices(tokens_, hop_.k, own, draw_load());
    for (int32_t token = 0; token < tokens_; ++token) {
      for (int32_t& choice : std::span(chosen).subspan(int64_t{token} * hop_.k, hop_.k))
        choice = destination(choice, token);
    }
    return chosen;
  }

  void count(const Numbers& destinations) {
    rows_.resize(chunks_ * hop_.peers);
    reached_.resize(rows_.size());
    choices_.resize(chunks_ * hop_.destination_count);
    std::vector<int64_t> last_token_by(hop_.peers, -1);
    std::vector<int64_t> last_token_for(hop_.peers, -1);
    for (int64_t token = 0; token < std::ssize(destinations) / hop_.k; ++token) {
      const int64_t chunk = token / hop_.chunk_tokens;
      for (const int32_t destination : std::span(destinations).subspan(token * hop_.k, hop_.k)) {
        ++choices_[chunk * hop_.destination_count + destination];
        const int32_t peer = peer_of_[destination];
        const int32_t target = destination / hop_.slots;
        if (std::exchange(last_token_by[peer], token) != token || !hop_.once_per_peer)
          ++rows_[chunk * hop_.peers + peer];
        if (std::exchange(last_token_for[target], token) != token)
          ++reached_[chunk * hop_.peers + target];
      }
    }
  }

  kernels::KeyByPeer hop_;
  kernels::ChooseDestinations replicas_;
  int64_t tokens_;
  std::span<const int32_t> peer_of_;
  int64_t width_, self_, chunks_;
  Numbers rows_, choices_, reached_;  // that this rank sends
};

}  // namespace

void note_dry_launch(const std::string& kernel, void** arguments) {
  DryRouting& routing = dry_routing();
  if (kernel == "Route") routing.router = Launched<kernels::Route>(arguments).kernel.top_k;
  // The most that a rank can need is when no token takes an identity expert.
  if (kernel == "KeepRealChoices")
    routing.router.experts = Launched<kernels::KeepRealChoices>(arguments).kernel.experts;
  if (kernel == "ChooseDestinations")
    routing.replicas = Launched<kernels::ChooseDestinations>(arguments).kernel;
  if (kernel == "IndexGroups") routing.grouping.emplace(arguments);
  if (kernel != "KeyByPeer") return;
  const Launched<kernels::KeyByPeer> keys(arguments);
  if (keys.kernel.counts != nullptr)
    routing.unread.push_back({keys, routing.replicas});  // a relay counts nothing
}

void make_up_download(void* host, const void* source, int64_t bytes) {
  memset(host, 0, bytes);
  const std::span numbers(static_cast<int32_t*>(host), bytes / sizeof(int32_t));
  DryRouting& routing = dry_routing();
  const auto* table = static_cast<const int32_t*>(source);
  const auto grouping = std::exchange(routing.grouping, std::nullopt);
  const auto unread = std::ranges::find_if(routing.unread, [&](const UnreadCounts& each) {
    return table <= each.keys.kernel.counts && each.keys.kernel.counts < table + numbers.size();
  });
  if (unread != routing.unread.end()) {
    MadeUpCounts(*unread, table, std::ssize(numbers)).fill(numbers);
    routing.unread.erase(unread);
  } else if (grouping && source == grouping->kernel.starts) {
    make_up_starts(numbers, grouping->kernel.count);
  }
}

}  // namespace moiety::standin
