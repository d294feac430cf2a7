// Works out the entries of an intranode combine's lists, for both of its schedules: which rows to
// push, and where each term of a sum lies. intranode.h describes the paths.
#pragma once

#include "engine/kernels/combine/reduce.h"

namespace ferry {

template <class Cta>
class Terms : CombineBase {
  static constexpr FirstWarp kBaseWarps{0};  // Copy the plan's base rows to the scratch.

 public:
  FERRY_DEVICE_FN Terms(const Operation<Cta>& op, const CombineBase& base)
      : CombineBase(base), op_(op), cta_(op.cta) {}

  [[nodiscard]] FERRY_DEVICE_FN const Summary& summary() const { return op_.scratch.summary; }
  [[nodiscard]] FERRY_DEVICE_FN bool small(int tokens) const {
    return tokens <= call_.small_tokens;
  }

  [[nodiscard]] FERRY_DEVICE_FN int fanin() const { return plan_.topk + call_.biases; }

  // These two copy what the combine will need of the plan to the scratch.
  FERRY_DEVICE_FN void read_owner(int p, std::byte* cells) const {
    const int64_t plan_id = plan_.head().id;
    const auto [tokens, first] = plan_.sources()[p];
    const int end = plan_.sources()[p + 1].first_arrival;
    if (p == 0) fixed_.plan_id = plan_id;
    const bool sent_at_once = plan_id != 0 && (p != me_ || call_.reads_early) && small(tokens);
    op_.scratch.spans[p] = {first, sent_at_once ? end - first : 0};
    fixed_.owners[p] = {cells, {0, tokens}, tokens, end, 0};
  }
  FERRY_DEVICE_FN void read_bases() const {
    cta_.for_each_on(kBaseWarps, plan_.bins(),
                     [&](int bin) { scratch_.base[bin] = plan_.base()[bin]; });
  }

  // Reads peer p's header, to find where its input lies and whether it pushes.
  FERRY_DEVICE_FN void read_header(int p) const {
    const Header& header = op_.own_mailbox().header[p];

    const PeerHeap heap = op_.state().heap[p];
    Summary& found = op_.scratch.summary;
    op_.note_channels(header);
    if (call_.pushes(header)) cta_.set_flag(&found.any_pushes);
    if (!small(fixed_.owners[p].tokens)) cta_.max(&found.longest_large, fixed_.owners[p].tokens);
    fixed_.inputs[p] = find_input(op_, call_, p, header.zero_copy, heap);
  }

  [[nodiscard]] FERRY_DEVICE_FN bool in_rounds() const {
    return summary().longest_large > 0 && summary().any_pushes != 0 && plan_.ranks > 1;
  }

  // ---- What to move ----

  // The experts' side: one of an arrival's rows, and the owner's cell that it goes to. The entry is
  // empty if the row is not due, or is read in place.
  FERRY_DEVICE_FN TaggedEntry pushed_entry(int peer, std::byte* cells, Arrival arrival,
                                           LocalSlot local_slot, int index) const {
    const Span tokens = fixed_.owners[peer].due;
    const int token = arrival.token - tokens.begin;
    const bool due = token >= 0 && token < tokens.count;
    const bool zero_copy = call_.header.zero_copy.offset >= 0 && arrival.local_slots == 1;
    if (!due || index >= arrival.local_slots || zero_copy) return {{}, index, nullptr};

    if (peer != me_ && (index == 0 || !call_.grouped)) cta_.add(&op_.scratch.moved[0][peer], 1);
    // Unless the sum is grouped, each row goes alone and as it is: its owner weights it.
    const float weight = call_.grouped && call_.weighted ? local_slot.weight : 1.0F;
    return {{call_.x.data + local_slot.row * call_.x.pitch, weight, Term::kOuter},
            index,
            cell_of(call_, cells, token, me_, local_slot.slot),
            call_.tag(me_, peer, arrival.token, local_slot.slot),
            local_slot.row};
  }

  // The owner's side: the term for one of a token's slots. `cells` begins with those of
  // `first_token`. Where several CTAs ask for a slot, `once` is true in just one, which counts its
  // bytes.
  FERRY_DEVICE_FN TaggedEntry added_entry(int token, int slot, const Route& route, std::byte* cells,
                                          int first_token, bool once) const {
    // When rows are verified none is read in place, so every other rank's row is in a cell.
    const int rank = plan_.rank_of(std::max<int>(route.physical_id, 0));
    const int planned = call_.planned_slot(route, slot);
    require_dispatched(op_, call_, route, token, slot);
    Term own = term(route, planned, cells, token - first_token, once);
    if (plan_.by_rank() && own.row != nullptr) own.role = role_in_block(plan_, token, rank);
    const bool in_input = call_.columns > 0 && own.row != nullptr && in_place(rank);
    return {own, call_.grouped ? route.order : slot, nullptr,
            call_.tag(rank != me_ ? rank : -1, me_, token, planned),
            in_input ? static_cast<int>(plan_.row_of(route, rank, scratch_.base)) : -1};
  }

  // Whether that rank is this one, and reads all of its own rows where they lie.
  [[nodiscard]] FERRY_DEVICE_FN bool in_place(int rank) const {
    return rank == me_ && !call_.reads_early;
  }

  FERRY_DEVICE_FN Term term(const Route& route, int slot, std::byte* cells, int token,
                            bool once) const {
    constexpr Term kNoTerm{nullptr, 0.0F, Term::kOuter};
    if (route.physical_id < 0) return kNoTerm;
    const int rank = plan_.rank_of(route.physical_id);
    const float weight = call_.weighted ? route.weight : 1.0F;
    const bool lead = route.index_on_rank == 0;
    if (plan_.by_rank() && !lead) return kNoTerm;
    const bool partial = call_.grouped && !plan_.by_rank();

    const auto [input, rows] = fixed_.inputs[rank];
    if (!in_place(rank) &&
        (rank == me_ || input.data == nullptr || (partial && route.others_on_rank > 0))) {
      if ((partial && !lead) || rows == kStandInRows) return kNoTerm;
      return {cell_of(call_, cells, token, rank, slot), partial ? 1.0F : weight, Term::kOuter};
    }
    const int64_t row = plan_.row_of(route, rank, scratch_.base);

    if (row < 0 || row >= rows) {
      op_.blame(rank, row, rows);
      return kNoTerm;
    }
    if (rank != me_ && once) cta_.add(&op_.scratch.moved[1][rank], 1);
    return {input.data + row * input.pitch, weight, partial ? role_in_rank(route) : Term::kOuter};
  }

  // ---- The end ----

  // Every CTA ends its receive phase with this.
  FERRY_DEVICE_FN void finish() const {
    if (!op_.last_to_receive(call_.row_bytes, op_.has(kRelease))) return;
    if (op_.succeeded() && summary().any_zero_copy_peer != 0) op_.check_zero_copy_peers();
    if (!op_.succeeded()) [[unlikely]]
      fill_with_nan(cta_, call_);
    op_.finish(/*awaited=*/summary().any_zero_copy_peer != 0 || call_.header.zero_copy.offset >= 0);
    if (op_.has(kRelease)) op_.wait_for_readers();
    op_.answer();
  }

 private:
  const Operation<Cta>& op_;
  Cta& cta_;
};

}  // namespace ferry
