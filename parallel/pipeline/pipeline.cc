#include "parallel/pipeline/pipeline.h"

#include <map>

#include "parallel/pipeline/order.h"
#include "parallel/schedule/turns.h"

namespace moiety {
namespace {

using Gradients = std::vector<std::shared_ptr<Gradient>>;

Gradients gradients_of(const std::vector<Var>& values) {
  Gradients gradients;
  for (const Var& value : values) gradients.push_back(value.grad);
  return gradients;
}

std::vector<Tensor> values_of(const std::vector<Var>& variables) {
  std::vector<Tensor> values;
  for (const Var& each : variables) values.push_back(each.value);
  return values;
}

std::vector<Var> variables_of(const std::vector<Tensor>& values) {
  std::vector<Var> variables;
  for (const Tensor& each : values) variables.emplace_back(each);
  return variables;
}

std::vector<Tensor> taken(const Gradients& gradients) {
  std::vector<Tensor> sums;
  for (const auto& gradient : gradients) sums.push_back(gradient->take());
  return sums;
}

// Messages between this rank and its likes in other stages, which travel at once.
class StageExchange {
 public:
  StageExchange(Communicator& communicator, const Mesh& mesh)
      : communicator_(communicator), peers_(mesh.pipeline_group(communicator.world().rank())) {}

  void send(int stage, const std::vector<Tensor>& tensors) {
    for (const Tensor& tensor : tensors) messages_.send(peers_[stage], held_.emplace_back(tensor));
  }
  void receive(int stage, const std::vector<Tensor>& tensors) {
    for (const Tensor& tensor : tensors)
      messages_.receive(peers_[stage], held_.emplace_back(tensor));
  }
  Work start() {
    messages_.channel = {Lane::kPipeline, &peers_};
    return {communicator_, messages_, std::move(held_)};
  }

 private:
  Communicator& communicator_;
  ProcessGroup peers_;
  Exchange messages_{"the exchange between pipeline stages"};
  std::vector<Tensor> held_;
};

// All ranks post their messages in the order of one timetable, so none can wait for another in a
// circle, even if a send blocks until it is received.
class StageRunner {
 public:
  StageRunner(Communicator& communicator, const Mesh& mesh, const PipelineShape& shape,
              const PipelineWork& work)
      : communicator_(communicator),
        mesh_(mesh),
        work_(work),
        shape_(shape),
        stage_(mesh.stage_of(communicator.world().rank())),
        table_(timetable_of(shape, std::vector(shape.chunks, 1.0))) {
    for (const auto& actions : table_) {
      for (const PipelineAction& action : actions) {
        if (is_chunk(action.target()) && (is_own(action.chunk) || is_own(action.target())))
          messages_[action.end].push_back(&action);
      }
    }
  }

  void run() {
    for (auto next = table_[stage_].begin(); next != table_[stage_].end();) {
      const PipelineAction& action = *next++;
      const bool forward = action.kind == Kind::kForward;
      if (forward && (shape_.stages == 1 || &action == table_[stage_].data())) work_.at_rest();
      // With overlap, also what will arrive meanwhile.
      const auto is_due = [&](double time) {
        return communicator_.overlaps() ? time < action.end : time <= action.begin;
      };
      while (!messages_.empty() && is_due(messages_.begin()->first)) post_next();
      const Taker taker = prepare(action);
      const Interval named(communicator_.device().compute(), action.paired ? "forward and backward"
                                                             : forward     ? "forward"
                                                                           : "backward");
      if (action.paired) {
        take_turns(communicator_.device(), taker, prepare(*next++));
      } else {
        taker.run();
      }
      std::erase_if(passages_, [](const auto& each) { return each.second.is_over; });
    }
    while (!messages_.empty()) post_next();
    while (!in_flight_.empty()) in_flight_.pop_back();
  }

 private:
  using Kind = PipelineAction::Kind;

  // One micro-batch in one chunk.
  struct Passage {
    Tape tape;
    Gradients dinputs, doutputs;
    std::vector<Tensor> arriving;
    int64_t arrives_with = 0;  // counting exchanges from 1
    bool is_over = false;
  };

  bool is_chunk(int chunk) const { return 0 <= chunk && chunk < shape_.chunks; }
  bool is_own(int chunk) const { return chunk % shape_.stages == stage_; }

  void post_next() {
    StageExchange exchange(communicator_, mesh_);
    ++posted_;
    for (const PipelineAction* from : messages_.begin()->second) {
      if (is_own(from->chunk)) {
        const auto leaving = leaving_.extract(from);
        exchange.send(from->target() % shape_.stages, leaving.mapped());
        continue;
      }
      Passage& passage = passages_[{from->target(), from->micro_batch}];
      passage.arriving = work_.new_boundary(from->micro_batch);
      passage.arrives_with = posted_;
      exchange.receive(from->chunk % shape_.stages, passage.arriving);
    }
    messages_.erase(messages_.begin());
    in_flight_.push_back(exchange.start());
  }

  // What was sent before is then released too.
  std::vector<Tensor> arrived(Passage& passage) {
    const int64_t count = passage.arrives_with - (posted_ - std::ssize(in_flight_));
    if (count > 0) in_flight_[count - 1].wait();
    for (int64_t index = 0; index < count; ++index) in_flight_.pop_front();
    return std::exchange(passage.arriving, {});
  }

  Taker prepare(const PipelineAction& action) {
    Passage& passage = passages_[{action.chunk, action.micro_batch}];
    return {passage.tape, [this, &action, &passage] { take(action, passage); }};
  }

  void take(const PipelineAction& action, Passage& passage) {
    if (action.kind == Kind::kForward) {
      const std::vector<Var> inputs = variables_of(arrived(passage));
      passage.dinputs = gradients_of(inputs);
      const std::vector<Var> outputs =
          work_.forward(passage.tape, action.micro_batch, action.chunk, inputs);
      passage.doutputs = gradients_of(outputs);
      if (is_chunk(action.target())) leaving_[&action] = values_of(outputs);
      return;
    }
    size_t index = 0;
    for (Tensor& gradient : arrived(passage)) passage.doutputs[index++]->add(std::move(gradient));
    const Tape::GradientReady ready =
        action.micro_batch + 1 == shape_.micro_batches ? work_.ready : nullptr;
    if (action.kind == Kind::kBackward) passage.tape.backward(ready);
    if (action.kind == Kind::kToInputs) passage.tape.backward_to_inputs(ready);
    if (action.kind == Kind::kToWeights) passage.tape.finish_backward();
    if (is_chunk(action.target())) leaving_[&action] = taken(passage.dinputs);
    passage.is_over = action.kind != Kind::kToInputs;
  }

  Communicator& communicator_;
  const Mesh& mesh_;
  const PipelineWork& work_;
  PipelineShape shape_;
  int stage_;
  Timetable table_;
  std::map<double, std::vector<const PipelineAction*>>
      messages_;  // by the end of the actions that send them
  std::map<const PipelineAction*, std::vector<Tensor>> leaving_;
  std::map<std::pair<int, int64_t>, Passage> passages_;
  std::deque<Work> in_flight_;
  int64_t posted_ = 0;
};

}  // namespace

void run_pipeline(Communicator& communicator, const Mesh& mesh, const ExecutionOptions& options,
                  const PipelineWork& work) {
  StageRunner(communicator, mesh,
              {mesh.axes().pipeline, mesh.axes().chunks(), work.micro_batches, options.splitting,
               options.pairs},
              work)
      .run();
}

void send_to_stage(Tape& tape, Communicator& communicator, const Mesh& mesh, int stage,
                   const std::vector<Var>& values) {
  StageExchange exchange(communicator, mesh);
  exchange.send(stage, values_of(values));
  exchange.start();
  tape.on_backward([&communicator, &mesh, stage, gradients = gradients_of(values)] {
    std::vector<Tensor> room;
    for (const auto& gradient : gradients) room.push_back(gradient->new_tensor());
    StageExchange reverse(communicator, mesh);
    reverse.receive(stage, room);
    reverse.start();
    for (size_t index = 0; index < room.size(); ++index)
      gradients[index]->add(std::move(room[index]));
  });
}

std::vector<Var> receive_from_stage(Tape& tape, Communicator& communicator, const Mesh& mesh,
                                    int stage, const std::vector<Tensor>& room) {
  StageExchange exchange(communicator, mesh);
  exchange.receive(stage, room);
  exchange.start();
  std::vector<Var> values = variables_of(room);
  tape.on_backward([&communicator, &mesh, stage, gradients = gradients_of(values)] {
    StageExchange reverse(communicator, mesh);
    reverse.send(stage, taken(gradients));
    reverse.start();
  });
  return values;
}

}  // namespace moiety
