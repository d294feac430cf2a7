// FERRY_VERIFY. A row travels with a checksum: the digest of its bytes, bound to the group, the
// operation, its sender and its token. So a row that is damaged, stale, another token's or another
// job's does not match it.
//
// In a dispatch the token's owner makes the checksum, and every row of the output is checked where
// it finally lies. In a combine rows are added on the way, so the rank that writes a row makes its
// checksum, and the rank that adds it checks that.
#pragma once

#include "engine/kernels/sync/operation.h"

namespace ferry {

template <class Cta>
FERRY_DEVICE_FN uint32_t checksum(const Operation<Cta>& op, uint32_t digest, const Tag& tag) {
  uint32_t bound = mix(tag.token + mix(tag.slot + mix(tag.sender << 16 | tag.owner)));
  for (const uint64_t part : {op.context.identity, op.sequence()}) {
    bound = mix(mix(bound + static_cast<uint32_t>(part)) + static_cast<uint32_t>(part >> 32));
  }
  return digest + bound;
}

template <class Cta>
FERRY_DEVICE_FN void verify_checksum(const Operation<Cta>& op, uint32_t found, uint32_t digest,
                                     const Tag& tag) {
  if (found == checksum(op, digest, tag)) [[likely]]
    return;
  op.fail({Fault::kCorrupt,
           tag.sender,
           {tag.token, tag.owner, op.context.rank, static_cast<int64_t>(op.sequence())}});
}

// Between nodes, a token's routes have a checksum of their own.
FERRY_DEVICE_FN uint32_t digest_of(const PackedRoute* routes, int topk) {
  const RowFormat format{topk * int{sizeof(PackedRoute)}, 0, 0};
  return digest_rest({true, reinterpret_cast<const std::byte*>(routes)}, format, 0, 0, 1);
}

// Calls keep(job, checksum) for each job of a scatter that this CTA has just made of its own
// tokens. A quantised row exists only where it was written, so that is where it is read.
template <class Cta, class Keep>
FERRY_DEVICE_FN void checksum_scattered(const Operation<Cta>& op, const ScatterJobs& jobs,
                                        Keep keep) {
  op.cta.complete_writes();
  op.cta.digest(
      jobs.count, jobs.format,
      [&](int job) {
        const RowRef* to = jobs.to + ptrdiff_t{job} * jobs.fanout;
        int k = jobs.fanout - 1;
        while (k >= 0 && to[k].region < 0) --k;
        if (k < 0) return Located{};
        const RowRef row = jobs.quantize == FERRY_QUANTIZE_NONE ? jobs.from[job] : to[k];
        return locate(jobs.regions[row.region], row.row);
      },
      [&](int job, uint32_t digest) {
        keep(job, checksum(op, digest, Tag::own(op.context.rank, jobs.from[job].row)));
      });
}

// A combine's checksum covers a cell's row and extra columns, and follows them.
constexpr RowFormat format_of_cells(const CombineCall& call) {
  return {call.row_bytes, call.columns, sizeof(float)};
}
template <class Byte>
constexpr Byte* checksum_in(const CombineCall& call, Byte* cell) {
  return call.extra_in(cell) + sizeof(float) * call.columns;
}
constexpr Located locate_cell(const CombineCall& call, const std::byte* cell) {
  return cell == nullptr ? Located{} : Located{true, cell, call.extra_in(cell), sizeof(float)};
}

// Stores the checksum of each result of a gather in its cell. `tags` has one for each job.
template <class Cta>
FERRY_DEVICE_FN void checksum_results(const Operation<Cta>& op, const CombineCall& call,
                                      const GatherJobs& jobs, const Tag* tags) {
  op.cta.digest(
      jobs.count, format_of_cells(call), [&](int job) { return locate_cell(call, jobs.to[job]); },
      [&](int job, uint32_t digest) {
        *reinterpret_cast<uint32_t*>(checksum_in(call, jobs.to[job])) =
            checksum(op, digest, tags[job]);
      });
}

// Verifies each term of a gather. `tags` has one for each term, so this must come before the
// gather, which rearranges the terms.
template <class Cta>
FERRY_DEVICE_FN void check_terms(const Operation<Cta>& op, const CombineCall& call,
                                 const GatherJobs& jobs, const Tag* tags) {
  op.cta.digest(
      jobs.count * jobs.fanin, format_of_cells(call),
      [&](int i) {
        const std::byte* row = jobs.terms[i].row;
        return locate_cell(call, row != nullptr && tags[i].sender >= 0 ? row : nullptr);
      },
      [&](int i, uint32_t digest) {
        const std::byte* found = checksum_in(call, jobs.terms[i].row);
        verify_checksum(op, *reinterpret_cast<const uint32_t*>(found), digest, tags[i]);
      });
}

}  // namespace ferry
