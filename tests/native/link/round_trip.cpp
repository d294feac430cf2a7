// One rank's dispatch and combine, with every row checked against what it must be.
#include "core/tensor.h"
#include "job.h"

namespace ferry::test {
namespace {

float weight_of(int slot) { return 0.3F + 0.2F * static_cast<float>(slot); }
float through_expert(float value, int expert) { return value * static_cast<float>(expert + 2); }

template <class T>
ferry_tensor view(std::vector<T>& values, int32_t dtype, int64_t columns) {
  ferry_tensor tensor = dense(dtype, {std::ssize(values) / columns, columns});
  tensor.data = values.data();
  return tensor;
}

}  // namespace

// ---- What is sent, and what must come of it ----

int RoundTrip::tokens_of(int rank) const {
  return round_.steady ? round_.tokens : round_.tokens * (3 - (rank + round_.number) % 4) / 3;
}

int RoundTrip::expert_of(int rank, int token, int slot) const {
  const std::array key{round_.steady ? -1 : round_.number, rank, token, slot};
  const int choices = rank_.job.ranks() * kExpertsPerRank + 1;
  return static_cast<int>((hash_bytes(key.data(), sizeof key) >> 16) % choices) - 1;
}

// The odd factor keeps values apart, and moves neighbours so far that no rounding can join them.
float RoundTrip::value_of(int rank, int token, int column) const {
  const uint32_t id =
      rank_.job.setup().number << 22 | round_.number << 17 | rank << 14 | token << 5 | column;
  return static_cast<float>(id * 0x9E3779U % (1U << 24) + 1);
}

float RoundTrip::sum_of(int token, int column) const {
  const float value = value_of(rank_.number, token, column);
  const auto slots_on = [&](int rank) {  // Or on any, for -1.
    float sum = 0;
    for (int slot = 0; slot < kTopk; ++slot) {
      const int expert = ids[token * kTopk + slot];
      if (expert < 0 || (rank >= 0 && expert / kExpertsPerRank != rank)) continue;
      sum += weight_of(slot) * through_expert(value, expert);
    }
    return sum;
  };
  if (rank_.job.setup().reduction == FERRY_REDUCTION_EXACT) return slots_on(-1);
  const Topology& topology = rank_.ep.node().topology();
  float total = 0;
  for (int node = 0; node < topology.nodes(); ++node) {
    float sum = 0;
    for (const int rank : topology.members(node)) sum += slots_on(rank);
    total += sum;
  }
  return total;
}

void RoundTrip::check_and_run_experts() {
  block_.reset(dispatched_.x_block);
  auto* rows = static_cast<float*>(dispatched_.x.data);
  int64_t row = 0;
  for (int local = 0; local < kExpertsPerRank; ++local) {
    const int expert = rank_.number * kExpertsPerRank + local;
    for (int source = 0; source < rank_.job.ranks(); ++source) {
      for (int i = 0; i < tokens_of(source) * kTopk; ++i) {
        if (expert_of(source, i / kTopk, i % kTopk) != expert) continue;
        if (row == dispatched_.x.shape[0]) return complain("dispatch", "too few rows");
        bool right = static_cast<float*>(dispatched_.weights.data)[row] == weight_of(i % kTopk);
        for (int column = 0; column < kHidden; ++column) {
          float& value = rows[row * kHidden + column];
          right = right && value == value_of(source, i / kTopk, column);
          value = through_expert(value, expert);
        }
        if (!right) complain("dispatch", text("token ", i / kTopk, " of rank ", source));
        ++row;
      }
    }
  }
  if (row != dispatched_.x.shape[0]) complain("dispatch", "too many rows");
}

void RoundTrip::check_combined() {
  const std::unique_ptr<ferry_block> block(combined_.out_block);
  const auto* sums = static_cast<const float*>(combined_.out.data);
  for (int i = 0; i < std::ssize(x_); ++i) {
    if (sums[i] == sum_of(i / kHidden, i % kHidden)) continue;
    return complain("combine", text("token ", i / kHidden, " of rank ", rank_.number));
  }
}

// The trip goes on, since the other ranks need this one.
void RoundTrip::complain(const char* op, const std::string& what) {
  if (rank_.wrong.empty()) rank_.wrong = text(op, ", round ", round_.number, ", ", what);
}

// ---- The calls ----

RoundTrip::RoundTrip(Rank& rank, const Round& round) : rank_(rank), round_(round) {
  for (int token = 0; token < tokens_of(rank.number); ++token) {
    for (int column = 0; column < kHidden; ++column) {
      x_.push_back(value_of(rank.number, token, column));
    }
    for (int slot = 0; slot < kTopk; ++slot) {
      ids.push_back(expert_of(rank.number, token, slot));
      weights_.push_back(weight_of(slot));
    }
  }
  args = {.size = sizeof args,
          .x = view(x_, FERRY_FLOAT32, kHidden),
          .topk_idx = view(ids, FERRY_INT32, kTopk),
          .topk_weights = view(weights_, FERRY_FLOAT32, kTopk),
          .allocator = {allocate, this}};
}

int RoundTrip::allocate(void* context, int32_t output, size_t bytes, ferry_tensor* tensor) {
  RoundTrip& trip = *static_cast<RoundTrip*>(context);
  tensor->data = trip.memory_.emplace_back(bytes).data();
  return trip.out_of_memory && output == FERRY_OUTPUT_WEIGHTS ? 1 : 0;
}

ferry_combine_args RoundTrip::combine_args() const {
  return {.size = sizeof(ferry_combine_args),
          .x = dispatched_.x,
          .plan = &dispatched_.plan,
          .unweighted = unweighted ? 1 : 0,
          .allocator = args.allocator,
          .num_sms = args.num_sms};
}

void RoundTrip::whole() {
  dispatched_ = rank_.ep.dispatcher().dispatch(args, nullptr);
  check_and_run_experts();
  rank_.ep.combiner().combine(combine_args(), nullptr, combined_);
  check_combined();
}

void RoundTrip::send_dispatch() { ticket_ = rank_.ep.dispatcher().send(args, nullptr); }

void RoundTrip::receive_dispatch() {
  dispatched_ = rank_.ep.dispatcher().receive(ticket_, nullptr);
  check_and_run_experts();
}

void RoundTrip::send_combine() { ticket_ = rank_.ep.combiner().send(combine_args(), nullptr); }

void RoundTrip::receive_combine() {
  rank_.ep.combiner().receive(ticket_, /*keep_input=*/false, nullptr, combined_);
  check_combined();
}

}  // namespace ferry::test
