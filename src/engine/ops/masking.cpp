#include "engine/ops/masking.h"

#include <algorithm>

#include "engine/ops/fault_text.h"

namespace ferry {
namespace {

Masks& masks_of(const Node& node) {
  require(node.masks() != nullptr, "the communicator was not made with masks");
  return *node.masks();
}

}  // namespace

// ---- The sequencer's part: a rank's return ----

ResumePoint Sequencer::resume_point() const {
  Sequence next{};
  device_.read(&next, &context_.control().state.progress.next, sizeof next);
  return {next.number, generation_, barriers_};
}

void Sequencer::require_member() {
  if (returning_) come_back();
  if (node_.masks()->left_out()) throw explain({Fault::kLeftOut, context_.rank}, node_);
}

// Returning waits for the other callers, so it is put off to the next call, which would too. But
// that may be a graph's replay, which the host never sees.
void Sequencer::ask_to_return() {
  returning_ = true;
  if (captured_.recorded) come_back();
}

// This rank's launches do nothing until its term on the device has risen.
void Sequencer::come_back() {
  returning_ = false;
  const std::optional<Masks::Welcome> welcome = node_.masks()->await_welcome();
  if (!welcome) throw explain({Fault::kLeftOut, context_.rank}, node_);
  State& state = context_.control().state;
  const MaskState fresh{.term = welcome->term, .returned_at = welcome->at.sequence};
  device_.write(&state.masks, &fresh, sizeof fresh);
  device_.zero(&state.progress, sizeof state.progress);
  device_.zero(state.planned, sizeof state.planned);
  for (int buffer = 0; buffer < context_.buffers; ++buffer) forget_own_epochs(buffer);
  std::atomic_ref(context_.report->halted).store(0);
  std::atomic_ref(context_.report->masks.halted).store(0);
  barriers_ = welcome->at.barriers;
  generation_ = welcome->at.generation - 1;
  restart(welcome->at.sequence - 1);
  node_.masks()->rejoin();
}

// This rank may have begun the operation with which it returns. Its CTAs must not take what they
// told each other then for news.
void Sequencer::forget_own_epochs(int buffer) {
  auto* mailbox =
      reinterpret_cast<Mailbox*>(context_.own_segment + context_.window.mailbox_offset(buffer));
  for (uint64_t* epoch : {&mailbox->posted[context_.peer], &mailbox->relayed[context_.peer],
                          &mailbox->returned, &mailbox->neighbours_posted}) {
    device_.zero(epoch, sizeof *epoch);
  }
}

// ---- The calls ----

Masking::Masking(Node& node, Executor& executor, Sequencer& sequencer)
    : node_(node),
      executor_(executor),
      sequencer_(sequencer),
      context_(sequencer.context()),
      masks_(masks_of(node)) {}

void Masking::require_rank(int rank) const {
  require(rank >= 0 && rank < context_.ranks, "rank is ", rank, ", but the group has ",
          context_.ranks, " ranks");
}

// The calls so far keep the masks that they were made under.
void Masking::settle(ferry_stream stream) {
  sequencer_.synchronize(stream);
  sequencer_.await_replays();
  masks_.await_agreement();
}

void Masking::mask(int rank, ferry_stream stream) {
  require_rank(rank);
  require(rank != context_.rank, "rank ", rank, " cannot mask itself");
  settle(stream);
  sequencer_.require_member();
  masks_.accuse(rank, sequencer_.resume_point().sequence);
  masks_.await_agreement();
  sequencer_.require_member();
  masks_.await_leaving(rank);
  bar(rank, /*for_return=*/false, stream);
}

void Masking::unmask(std::span<const int32_t> ranks, ferry_stream stream) {
  for (const int rank : ranks) require_rank(rank);
  sequencer_.require_awake();  // A return replaces the state that holds the gate of a sleep.
  settle(stream);
  if (masks_.left_out()) {
    if (std::ranges::count(ranks, context_.rank) > 0) sequencer_.ask_to_return();
    return;
  }
  std::vector<int> welcome;
  for (int rank = 0; rank < context_.ranks; ++rank) {
    const MaskRecord record = masks_.agreed(rank);
    if (!record.masked() || std::ranges::count(ranks, rank) == 0 || masks_.ended(rank) ||
        node_.status_pages().own().lost.has(rank)) {
      continue;
    }
    require(record.term() + 1 < MaskRecord::kLastTerm, "rank ", rank, " has been unmasked ",
            record.term(), " times, which is the limit. Make a new communicator");
    welcome.push_back(rank);
  }
  if (welcome.empty()) return;
  require(sequencer_.idle(), "an operation is in flight; wait for it first");
  for (const int rank : welcome) bar(rank, /*for_return=*/true, stream);
  sequencer_.throw_if_stuck(FERRY_OP_CHECK);
  const ResumePoint at = sequencer_.resume_point();
  for (const int rank : welcome) reopen(rank, at.sequence);
  masks_.welcome(welcome, at);
}

// The rank may be ahead of this one, and have posted for operations that it is now masked from.
// Before it returns, the other masked ranks must forget those posts too, since they may return
// with it.
void Masking::bar(int rank, bool for_return, ferry_stream stream) {
  const MaskRecord record = masks_.agreed(rank);
  const uint64_t from = std::min(record.from(), sequencer_.resume_point().sequence);
  if (context_.internode()) return node_.network()->forget_posts(rank, from);
  LocalCall call{LocalCall::kBar};
  call.barred = {record, from, rank};
  for (int p = 0; p < context_.peers; ++p) {
    call.barred.forgets[p] =
        p == context_.peer || (for_return && masks_.agreed(p).masked() && !masks_.ended(p));
  }
  executor_.launch({1, stream}, context_, call);
  sequencer_.synchronize(stream);
}

// Makes this rank's device wait for the rank again, as if that had finished every operation so far.
void Masking::reopen(int rank, uint64_t sequence) {
  Device& device = *node_.device();
  Control& control = context_.control();
  MaskState& state = control.state.masks;
  device.zero(&state.barred[rank], sizeof(uint64_t));
  device.zero(state.claimed, sizeof state.claimed);
  device.zero(state.written, sizeof state.written);
  if (context_.internode()) return node_.network()->readmit(rank, sequence - 1);
  device.zero(&control.halted[rank], sizeof(uint64_t));
  const uint64_t credit = sequence - 1;
  for (int buffer = 0; buffer < context_.buffers; ++buffer) {
    auto* mailbox =
        reinterpret_cast<Mailbox*>(context_.own_segment + context_.window.mailbox_offset(buffer));
    device.write(&mailbox->credit[rank], &credit, sizeof credit);
  }
}

void Masking::query(const ferry_tensor& out, ferry_stream stream) {
  require(out.ndim == 1 && out.dtype == FERRY_INT32 && out.shape[0] == context_.ranks,
          "out must be int32 [", context_.ranks, "]");
  LocalCall call{LocalCall::kMasks};
  call.masks = {static_cast<std::byte*>(out.data), out.strides[0], 0, context_.ranks, 1};
  sequencer_.wait_for_last_launch(stream);
  executor_.launch({1, stream}, context_, call);
}

}  // namespace ferry
