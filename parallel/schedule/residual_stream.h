#pragma once

#include <functional>

#include "runtime/ops/elementwise.h"
#include "runtime/ops/norm.h"

namespace moiety {

// A value that may still be on other ranks, like PyTorch's AsyncCollectiveTensor.
struct AsyncVar {
  AsyncVar() = default;
  // NOLINTNEXTLINE(google-explicit-constructor)
  AsyncVar(Var ready) : wait([value = std::move(ready)] { return value; }) {}

  std::function<Var()> wait;
  std::function<void()> progress;  // does the local work between its all-to-alls, if it has any
};

// The hidden states between sublayers, [tokens, width]. The last sublayer's output joins them only
// when they are next read, which leaves a schedule room to run other work first.
class ResidualStream {
 public:
  using Join = std::function<void(ops::Residual&, Var output)>;

  explicit ResidualStream(Var x = {}) : residual_{std::move(x)} {}

  void add(AsyncVar output, Join join) {
    read();
    output_ = std::move(output);
    join_ = std::move(join);
    if (!in_flight()) read();
  }

  ops::Residual& read() {
    if (join_) {
      Var output = std::exchange(output_, {}).wait();
      std::exchange(join_, nullptr)(residual_, std::move(output));
    }
    return residual_;
  }

  // As one tensor, where `read` leaves the last sum to a norm's kernel.
  Var total(Tape& tape) {
    const auto& [sum, branch] = read();
    return branch.defined() ? ops::add(tape, sum, branch) : sum;
  }

  bool in_flight() const { return output_.progress != nullptr; }
  void progress() const {
    if (in_flight()) output_.progress();
  }

 private:
  ops::Residual residual_;
  AsyncVar output_;
  Join join_;
};

}  // namespace moiety
