#include "tests/standin/dry/choices.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/base/random.h"
#include "tests/standin/core/settings.h"

namespace moiety::standin {
namespace {

uint64_t draws = 0;

uint64_t draw_below(uint64_t bound) { return (random_bits(1, draws++) >> 32U) * bound >> 32U; }

// Deals each of its experts once before any comes again.
class Deck {
 public:
  void add(int32_t expert) { experts_.push_back(expert); }
  int64_t size() const { return std::ssize(experts_); }

  int32_t deal() {
    if (left_ == 0) left_ = experts_.size();
    std::swap(experts_[draw_below(left_)], experts_[left_ - 1]);
    return experts_[--left_];
  }

 private:
  std::vector<int32_t> experts_;
  size_t left_ = 0;
};

}  // namespace

std::vector<int32_t> make_up_choices(int64_t tokens, int k, const std::vector<bool>& favoured,
                                     double load) {
  Deck own;
  Deck others;
  for (int32_t expert = 0; expert < std::ssize(favoured); ++expert)
    (favoured[expert] ? own : others).add(expert);
  const double share =
      load * static_cast<double>(own.size()) / static_cast<double>(favoured.size());
  const int64_t wanted = std::llround(share * static_cast<double>(tokens * k));
  int64_t given = 0;
  int64_t owed = 0;  // to the favoured, by tokens that had them all already
  std::vector<int32_t> choices(tokens * k);
  for (int64_t token = 0; token < tokens; ++token) {
    int64_t from_own = 0;
    for (int64_t choice = 0; choice < k; ++choice) {
      const int64_t index = token * k + choice;
      const bool is_due = load == 1 ? std::cmp_less(draw_below(tokens * k - index), wanted - given)
                                    : given * tokens * k < wanted * index;
      given += is_due ? 1 : 0;
      owed += is_due ? 1 : 0;
      const bool takes_own =
          (owed > 0 && from_own < own.size()) || choice - from_own == others.size();
      choices[token * k + choice] = (takes_own ? own : others).deal();
      from_own += takes_own ? 1 : 0;
      owed -= takes_own ? 1 : 0;
    }
  }
  return choices;
}

double draw_load() {
  constexpr int kSteps = 1 << 20;
  return std::lerp(settings().least_load, settings().most_load,
                   static_cast<double>(draw_below(kSteps)) / kSteps);
}

}  // namespace moiety::standin
