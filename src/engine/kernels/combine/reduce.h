// The parts of combine that are the same on one node and between nodes: running a list of pushes,
// running a list of sums, and the rules for their terms.
#pragma once

#include <cmath>

#include "engine/kernels/combine/base.h"
#include "engine/kernels/sync/checksums.h"
#include "engine/kernels/used_rows.h"

namespace ferry {

template <class Cta>
FERRY_DEVICE_FN void write_combine_header(const Operation<Cta>& op, const CombineCall& call,
                                          int64_t plan_id) {
  op.write_header(call.header, {plan_id, 0});
  if (plan_id == 0) op.write_fault([&] { return call.plan.fault(op.context.rank); });
}

// The cell for one of a token's rows. A token has one for each slot, or for each peer if those are
// fewer.
FERRY_DEVICE_FN std::byte* cell_of(const CombineCall& call, std::byte* cells, int token, int peer,
                                   int slot) {
  const int index = call.cells < call.plan.topk ? peer : slot;
  return cells + (int64_t{token} * call.cells + index) * call.cell();
}

// Halts if the caller has asked for the row of an expert that the token never went to.
template <class Cta>
FERRY_DEVICE_FN void require_dispatched(const Operation<Cta>& op, const CombineCall& call,
                                        const Route& route, int token, int slot) {
  if (route.physical_id == CombineCall::kNotDispatched) [[unlikely]]
    op.fail({Fault::kNotDispatched, op.context.rank, {token, slot, call.routing.id(token, slot)}});
}

// In the rank layout, the role of a rank's row in its token's sum. Rules::block may group the
// ranks.
FERRY_DEVICE_FN Term::Role role_in_block(const Plan& plan, int token, int rank) {
  const int block = plan.rules.block;
  if (block == 0 || block >= plan.ranks) [[likely]]
    return Term::kOuter;
  const int end = (small_quotient(rank, block) + 1) * block;
  bool closes = true;
  for (int k = 0; k < plan.topk; ++k) {
    const int other = plan.rank_of(std::max<int>(plan.routes(token)[k].physical_id(), 0));
    closes = closes && (other <= rank || other >= end);
  }
  return closes ? Term::kClose : Term::kInner;
}
// In the other layouts, the role of a slot's row, if the owner itself adds up that rank's partial
// sum.
constexpr Term::Role role_in_rank(const Route& route) {
  return route.index_on_rank == route.others_on_rank ? Term::kClose : Term::kInner;
}

// Where peer p's input can be read in place, if anywhere. What its header says is checked against
// its heap.
template <class Cta>
FERRY_DEVICE_FN CombineScratch::Input find_input(const Operation<Cta>& op, const CombineCall& call,
                                                 int p, const HeapRows zero_copy,
                                                 const PeerHeap heap) {
  if (p == op.context.peer) return {call.x, zero_copy.rows};
  if (zero_copy.offset < 0) return {{nullptr, 0}, zero_copy.rows};
  op.cta.set_flag(&op.scratch.summary.any_zero_copy_peer);
  if ((zero_copy.offset | zero_copy.pitch) % 16 != 0)
    op.cta.set_flag(&op.scratch.summary.any_unaligned_peer);
  const bool valid =
      zero_copy.rows > 0 && zero_copy.rows <= kMaxRows && zero_copy.pitch >= 0 &&
      zero_copy.pitch <= INT32_MAX &&
      ((zero_copy.offset | zero_copy.pitch) & (dtype_bytes(call.dtype) - 1)) == 0 &&
      zero_copy.offset <= heap.bytes - call.row_bytes - (zero_copy.rows - 1) * zero_copy.pitch;
  // With no rows, any attempt to read one is an error.
  if (!valid) return {{op.own_share(), 0}, 0};
  return {{heap.data + zero_copy.offset, zero_copy.pitch}, zero_copy.rows};
}

// An entry of a gather. `tag` identifies a row for its checksum: the row that is written if the
// gather pushes, and otherwise the row that is read.
struct TaggedEntry {
  Term term;
  int position;  // The term's position in its sum.
  std::byte* to;
  Tag tag = Tag::none();
  int input_row = -1;  // The term's row of this rank's input, if it lies there.
};

// The entry of the scratch's tables at which a list starts.
FERRY_DEVICE_FN int first_entry(const CombineScratch& scratch, const GatherJobs& jobs) {
  return static_cast<int>(jobs.terms - scratch.fixed->terms);
}

FERRY_DEVICE_FN float extra_of(const CombineCall& call, const CombineScratch& scratch,
                               const Term* term, int column) {
  if (term->row == nullptr) return 0;
  const int row = scratch.input_rows[term - scratch.fixed->terms];
  const std::byte* from =
      row >= 0 ? call.extra.data + row * call.extra.pitch : call.extra_in(term->row);
  return reinterpret_cast<const float*>(from)[column];
}

// Adds up the extra columns of a gather's terms from `first_term` on, in the same order and groups
// as their rows. A barrier must separate it from the gather, which rearranges the terms.
template <class Cta, class ToOf>
FERRY_DEVICE_FN void add_extra_columns(const Cta& cta, const CombineCall& call,
                                       const CombineScratch& scratch, const GatherJobs& jobs,
                                       int first_term, ToOf to_of) {
  // Sums of outputs and sums for cells run side by side.
  const FirstWarp warps{jobs.streaming ? uint8_t{10} : uint8_t{0}};
  cta.for_each_on(warps, jobs.count * call.columns, [&](int i) {
    const int job = small_quotient(i, call.columns);
    const int column = i - job * call.columns;
    if (jobs.to[job] == nullptr) return;
    const Term* terms = jobs.terms + job * jobs.fanin + first_term;
    float total = 0;
    float partial = 0;
    repeat_loaded(
        jobs.fanin - first_term, [&](int t) { return extra_of(call, scratch, terms + t, column); },
        [&](int t, float value) {
          if (terms[t].row == nullptr) return;
          (terms[t].role == Term::kOuter ? total : partial) += value;
          if (terms[t].role != Term::kClose) return;
          total += partial;
          partial = 0;
        });
    reinterpret_cast<uint32_t*>(to_of(job))[column] =
        std::isnan(total) ? kNan32 : std::bit_cast<uint32_t>(total);
  });
}

// The mover for a list of sums. With kForLatency, a few aligned ones take the mover for that.
template <bool kForLatency, class Cta>
FERRY_DEVICE_FN void add_up(const Operation<Cta>& op, const CombineCall& call,
                            const GatherJobs& jobs) {
  constexpr int kFewSums = 2;
  if (kForLatency && call.low_latency && jobs.count <= kFewSums && jobs.fanin <= kFewTerms &&
      op.scratch.summary.any_unaligned_peer == 0) {
    op.cta.gather_part(jobs, 0, 1);
    return op.cta.barrier();
  }
  op.cta.gather(jobs);
}

// Runs around a gather whose results go to cells, to fill the rest of those.
template <class Cta, class Gather>
FERRY_DEVICE_FN void gather_to_cells(const Operation<Cta>& op, const CombineCall& call,
                                     const CombineScratch& scratch, const GatherJobs& jobs,
                                     Gather gather) {
  if (call.columns > 0 && jobs.fanin == 1) [[unlikely]] {
    // There are many such copies, so a thread has several in flight.
    const auto job_of = [&](int i) { return small_quotient(i, call.columns); };
    op.cta.for_each_loaded_sync(
        jobs.count * call.columns,
        [&](int i) {
          return extra_of(call, scratch, jobs.terms + job_of(i), i - job_of(i) * call.columns);
        },
        [&](int i, float value) {
          if (std::byte* cell = jobs.to[job_of(i)]; cell != nullptr)
            reinterpret_cast<float*>(call.extra_in(cell))[i - job_of(i) * call.columns] = value;
        });
  } else if (call.columns > 0) [[unlikely]] {
    add_extra_columns(op.cta, call, scratch, jobs, 0,
                      [&](int job) { return call.extra_in(jobs.to[job]); });
    op.cta.barrier();
  }
  gather();
  if (call.verify) checksum_results(op, call, jobs, scratch.tags + first_entry(scratch, jobs));
}

// Lists pushes of this rank's rows, or of their partial sums, from entry `first` of the tables.
// entry_of(position, index) gives the entry for one of an arrival's rows. It does not sync.
template <class Cta, class EntryOf>
FERRY_DEVICE_FN GatherJobs list_pushes(const Cta& cta, const CombineCall& call,
                                       const CombineScratch& scratch, Span positions, int first,
                                       EntryOf entry_of) {
  CombineScratch::Fixed& fixed = *scratch.fixed;
  const int width = call.plan.width();
  cta.for_each(positions.count * width, [&](int i) {
    const int job = small_quotient(i, width);
    const TaggedEntry entry = entry_of(positions.begin + job, i - job * width);
    fixed.terms[first + i] = entry.term;
    if (call.columns > 0) scratch.input_rows[first + i] = entry.input_row;
    if (call.grouped && entry.position != 0) return;
    fixed.to[first + (call.grouped ? job : i)] = entry.to;
    if (call.verify) scratch.tags[first + (call.grouped ? job : i)] = entry.tag;
  });
  return {fixed.terms + first,
          fixed.to + first,
          call.grouped ? positions.count : positions.count * width,
          call.grouped ? width : 1,
          call.dtype,
          call.row_bytes,
          /*streaming=*/false};
}

template <bool kForLatency = false, class Cta, class EntryOf>
FERRY_DEVICE_FN void push_to_cells(const Operation<Cta>& op, const CombineCall& call,
                                   const CombineScratch& scratch, Span positions,
                                   EntryOf entry_of) {
  in_pieces(positions, small_quotient(kTableEntries, call.plan.width()), [&](Span piece) {
    const GatherJobs jobs = list_pushes(op.cta, call, scratch, piece, 0, entry_of);
    op.cta.barrier();
    gather_to_cells(op, call, scratch, jobs, [&] { add_up<kForLatency>(op, call, jobs); });
  });
}

// The entry for one of a token's slots. Slots from `topk` on stand for its biases, which come first
// in the sum.
template <class EntryOf>
FERRY_DEVICE_FN TaggedEntry summand(const CombineCall& call, int token, int slot,
                                    EntryOf entry_of) {
  std::byte* to = call.out.data + token * call.out.pitch;
  if (slot >= call.plan.topk) {
    const CombineCall::Rows bias = call.bias[slot - call.plan.topk];
    return {{bias.data + token * bias.pitch, 1.0F, Term::kOuter}, slot - call.plan.topk, to};
  }
  TaggedEntry entry = entry_of(token, slot);
  entry.position += call.biases;
  entry.to = to;
  return entry;
}

// Lists the sums of this rank's `tokens`, at the start of the tables. entry_of(token, slot) gives a
// slot's term. It does not sync.
template <class Cta, class EntryOf>
FERRY_DEVICE_FN GatherJobs list_sums(const Cta& cta, const CombineCall& call,
                                     const CombineScratch& scratch, Span tokens, EntryOf entry_of) {
  constexpr FirstWarp kSumWarps{8};  // Beside those that list pushes.
  CombineScratch::Fixed& fixed = *scratch.fixed;
  const int fanin = call.plan.topk + call.biases;
  cta.for_each_on(kSumWarps, tokens.count * fanin, [&](int i) {
    const int job = small_quotient(i, fanin);
    const int slot = i - job * fanin;
    const TaggedEntry entry = summand(call, tokens.begin + job, slot, entry_of);
    const int at = job * fanin + entry.position;
    fixed.terms[at] = entry.term;
    if (call.verify) scratch.tags[at] = entry.tag;
    if (call.columns > 0) scratch.input_rows[at] = entry.input_row;
    if (slot == 0) fixed.to[job] = entry.to;
  });
  return {fixed.terms,       fixed.to, tokens.count, fanin, call.dtype, call.row_bytes,
          /*streaming=*/true};
}

// What comes between list_sums and the gather, after a barrier. Extra columns need one after it
// too.
template <class Cta>
FERRY_DEVICE_FN void prepare_sums(const Operation<Cta>& op, const CombineCall& call,
                                  const CombineScratch& scratch, const GatherJobs& jobs,
                                  int first_token) {
  if (call.verify) check_terms(op, call, jobs, scratch.tags);
  if (call.columns > 0) [[unlikely]] {
    add_extra_columns(op.cta, call, scratch, jobs, call.biases, [&](int job) {
      return call.extra_out.data + (first_token + job) * call.extra_out.pitch;
    });
  }
}

template <bool kForLatency = false, class Cta, class EntryOf>
FERRY_DEVICE_FN void add_to_output(const Operation<Cta>& op, const CombineCall& call,
                                   const CombineScratch& scratch, Span tokens, EntryOf entry_of) {
  in_pieces(tokens, small_quotient(kTableEntries, call.plan.topk + call.biases), [&](Span piece) {
    const GatherJobs jobs = list_sums(op.cta, call, scratch, piece, entry_of);
    op.cta.barrier();
    prepare_sums(op, call, scratch, jobs, piece.begin);
    if (call.columns > 0) op.cta.barrier();
    add_up<kForLatency>(op, call, jobs);
  });
}

// Copies the rows that the plan has filled to CombineCall::snapshot. All CTAs share the work.
template <class Cta>
FERRY_DEVICE_FN void take_snapshot(Cta& cta, const CombineCall& call) {
  if (call.snapshot.data != nullptr) [[unlikely]]
    copy_used_rows(cta, {call.plan, call.x, call.snapshot, call.row_bytes});
}

// Fills the output of a combine that failed with NaN.
template <class Cta>
FERRY_DEVICE_FN void fill_with_nan(const Cta& cta, const CombineCall& call) {
  const bool wide = call.dtype == FERRY_FLOAT32;
  for (int token = 0; token < call.plan.tokens; ++token) {
    auto* halves = reinterpret_cast<uint16_t*>(call.out.data + token * call.out.pitch);
    cta.for_each(call.row_bytes / 2,
                 [&](int i) { halves[i] = wide && i % 2 == 0 ? 0xffff : kNan16; });
    cta.for_each(call.columns, [&](int i) {
      reinterpret_cast<uint32_t*>(call.extra_out.data + token * call.extra_out.pitch)[i] = kNan32;
    });
  }
}

}  // namespace ferry
