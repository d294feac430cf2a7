// Dispatch between nodes. A token crosses to a node once, to its owner's relay there. The relay
// turns its routes into those of an intranode dispatch, and from then on acts as its owner.
//
// A small batch crosses in one message (messages.h), and a large one in chunks. One dispatch may
// have both.
//
// Send phase. For a large batch it is a launch of its own, and the stream then waits for the
// neighbours' posts:
//   1. The lowest CTAs plan (planner.h).
//   2. If the batch is small, the others write its messages meanwhile.
//   3. The last CTA to arrive posts to the peers and the neighbours.
// Count phase, or receive phase:
//   4. CTA 0 gives the peers the headers and counts of the ranks that this one carries, while the
//      others forward those ranks' small batches. The last CTA to arrive tells the peers.
//   5. Every CTA turns the counts into row addresses (offsets.h). In the count phase just that
//      CTA does, and the launch ends. Otherwise lay_out_node does the same for each wave.
//   6. All CTAs collect the small batches. If any batch is large, the peers exchange their outputs'
//      addresses (output_address.h).
//   7. Each channel goes through its items (sync/items.h). In a round it packs and sends a later
//      tile that is still unsent, forwards a chunk that has come, and collects what its peers have
//      forwarded, as a round of intranode.h does.
//   8. The last CTA to arrive gives credit.
//
// All of a CTA's warps move rows. The short loops that build their lists run side by side, each
// from the FirstWarp that its class names at its top.
#pragma once

#include "engine/kernels/dispatch/copy_lists.h"
#include "engine/kernels/dispatch/epilogue.h"
#include "engine/kernels/dispatch/messages.h"
#include "engine/kernels/dispatch/offsets.h"
#include "engine/kernels/dispatch/output_address.h"
#include "engine/kernels/dispatch/pack.h"
#include "engine/kernels/dispatch/planner.h"
#include "engine/kernels/sync/items.h"

namespace ferry {

template <class Cta>
class InternodeDispatch : DispatchBase {
  static constexpr FirstWarp kHeaderWarps{14};  // Read every rank's batch size.
  static constexpr FirstWarp kNodeCountWarps{
      12};  // Give the peers the carried ranks' counts for this node.

 public:
  FERRY_DEVICE_FN InternodeDispatch(Cta& cta, const Context& context, const DispatchCall& call)
      : DispatchBase(context, call, call.plan,
                     DispatchScratch(BumpAllocator(cta.scratch() + map_bytes(context)), call,
                                     context.peers, context.net.waves * context.peers)),
        relay_(BumpAllocator(cta.scratch() + map_bytes(context) + scratch_.bytes), context, call),
        op_(cta, context, *scratch_.common, scratch_.headers),
        cta_(cta),
        node_plan_(call.plan) {
    node_plan_.ranks = context.peers;
  }

  FERRY_DEVICE_FN void run() const {
    const int64_t row_bytes = call_.format.total_bytes();
    op_.count_slow(call_.missed);
    if (op_.has(kSend)) send();
    if (context_.phases == kSend) return;
    if (!relay() && op_.has(kCount)) return;
    const bool agreed = offsets();
    const Epilogue<Cta> epilogue(op_, *this);
    if (op_.has(kCount)) {
      agreed ? epilogue.report_rows() : op_.finish();
      return op_.answer();
    }
    if (agreed) {
      lay_out_node();
      if (cta_.index() == cta_.count() - 1) {
        epilogue.record(relay_.first);
        if (!call_.reuses_plan && summary().longest_large == 0) messages().record_peak();
      }
      receive();
    }
    if (!op_.last_to_receive(row_bytes, /*may_release=*/false)) return;
    if (!op_.succeeded()) epilogue.clear_outputs();
    op_.finish(/*awaited=*/false);
    op_.answer();
  }

 private:
  [[nodiscard]] FERRY_DEVICE_FN const Summary& summary() const { return op_.scratch.summary; }
  [[nodiscard]] FERRY_DEVICE_FN Chunks<Cta> chunks() const {
    return {op_, plan_, call_.tiles, *relay_.chunk};
  }
  [[nodiscard]] FERRY_DEVICE_FN Packer<Cta> packer(int tile) const {
    return {op_, *this, relay_, tile};
  }
  [[nodiscard]] FERRY_DEVICE_FN DispatchMessages<Cta> messages() const {
    return {op_, *this, relay_};
  }
  [[nodiscard]] FERRY_DEVICE_FN bool small() const { return call_.header.small != 0; }
  // The group's bin that a node bin stands for.
  [[nodiscard]] FERRY_DEVICE_FN int bin_of(int node_bin) const {
    const int physical_experts = node_plan_.physical_experts();
    if (node_bin >= physical_experts)
      return plan_.physical_experts() + op_.source(0, node_bin - physical_experts);
    const int peer = plan_.rank_of(node_bin);
    return node_bin + (op_.source(0, peer) - peer) * plan_.experts_per_rank;
  }

  // ---- The send phase ----

  FERRY_DEVICE_FN void send() const {
    const Planner<Cta> planner(op_, *this);
    const auto post_counts = [&](int64_t id_or_hash) {
      planner.write_counts(id_or_hash, [&](int bin, int32_t count) {
        repeat(op_.net.neighbours() + 1,
               [&](int to) { op_.network().post_to(to).counts[bin] = count; });
      });
    };
    const int ctas =
        std::min({cta_.count(), quotient(plan_.tokens, planner.tile()) + 1, int{kMaxPlanners}});
    if (small()) {
      messages().send(post_counts);
    } else if (cta_.index() < ctas) {
      const int64_t id_or_hash = planner.id_or_hash();
      const bool planned = planner.plan_large(op_, ctas, split(plan_.tokens, ctas, cta_.index()));
      if (planned && cta_.index() == ctas - 1) post_counts(id_or_hash);
    }
    op_.post(call_.format.total_bytes(), plan_.bins(), [&](int neighbour, int64_t rows) {
      return small() && plan_.tokens > 0 ? messages().message_bytes(neighbour, rows) : 0;
    });
  }

  // ---- Agreeing, in the count phase or the receive phase ----

  // Returns true in the last CTA to arrive. A receive phase skips what its count phase has done.
  FERRY_DEVICE_FN bool relay() const {
    uint64_t& relayed = op_.own_mailbox().relayed[me_];
    const bool may_have_counted = context_.phases == kReceive && call_.header.host_waits != 0;
    if (may_have_counted &&
        cta_.all_of_sync(1, [&](int) { return cta_.acquire(relayed) >= op_.sequence(); })) {
      op_.holds_ticket();
      return false;
    }
    if (op_.await_all_posts()) {
      if (cta_.index() == 0) {
        op_.share_headers();
        share_counts();
      }
      const int first = cta_.count() > 1 ? 1 : 0;
      if (cta_.index() >= first) messages().forward(cta_.index() - first, cta_.count() - first);
    }
    if (!op_.arrive(kForwarded, call_.format.total_bytes(), /*ending=*/false)) return false;
    if (!op_.failed()) op_.release_relayed();
    return true;
  }

  [[nodiscard]] FERRY_DEVICE_FN bool offsets() const {
    if (!op_.await_relays()) return false;
    cta_.for_each_on(kHeaderWarps, plan_.ranks, [&](int rank) {
      const int tokens = static_cast<int>(op_.everyone[rank].tokens);
      const bool is_small = op_.everyone[rank].small != 0;
      op_.map.tokens[rank] = is_small ? -tokens : tokens;
      Summary& found = op_.scratch.summary;
      cta_.max(is_small ? &found.longest_small : &found.longest_large, tokens);
    });
    return Offsets<Cta>(op_, *this).run_on_sums();
  }

  // The peers need the carried ranks' counts one by one only for this node's bins. For the verdict
  // on other nodes' capacities their sum will do, which keeps this linear in the group's size.
  FERRY_DEVICE_FN void share_counts() const {
    const auto count = [&](int wave, int bin) {
      const int neighbour = op_.map.carried[wave];
      if (neighbour < 0 || op_.passed_over(neighbour)) return 0;
      return op_.network().post_from(neighbour).counts[bin];
    };
    cta_.for_each(plan_.bins(), [&](int bin) {
      uint64_t sum = 0;
      repeat(op_.net.waves, [&](int wave) { sum += static_cast<uint32_t>(count(wave, bin)); });
      const auto total = static_cast<int32_t>(std::min<uint64_t>(sum, kMaxRows + 1));
      repeat(context_.peers, [&](int p) { op_.counts(p, me_)[bin] = total; });
    });
    cta_.for_each_on(kNodeCountWarps, op_.net.waves * relay_.bins, [&](int i) {
      const int wave = small_quotient(i, relay_.bins);
      const int bin = i - wave * relay_.bins;
      const int rank = op_.source(wave, me_);
      if (rank < 0) return;
      const int32_t value = count(wave, bin_of(bin));
      repeat(context_.peers, [&](int p) { op_.node_counts(p)[rank * relay_.bins + bin] = value; });
    });
  }

  // ---- The receive phase ----

  // Works out, for each wave, what Offsets gives on one node.
  FERRY_DEVICE_FN void lay_out_node() const {
    const int width = plan_.experts_per_rank;
    cta_.for_each_sync(relay_.bins, [&](int bin) {
      const int64_t start = bin < node_plan_.physical_experts() ? scratch_.start[bin_of(bin)] : 0;
      const int local = bin - me_ * width;
      const bool arrivals = bin == node_plan_.physical_experts() + me_;
      const int32_t total = sum_counts(
          op_.node_counts(me_) + bin, relay_.bins, plan_.ranks, [&](int rank, int32_t earlier) {
            const int relay_index = op_.map.relay_index[rank];
            const int wave = small_quotient(relay_index, context_.peers);
            if (relay_index - wave * context_.peers == me_) {
              relay_.base[wave * relay_.bins + bin] = static_cast<int32_t>(start + earlier);
            }
            if (local >= 0 && local < width)
              scratch_.incoming[relay_index * width + local] = earlier;
            if (arrivals) relay_.first[rank] = earlier;
          });
      relay_.total[bin] = scratch_.total[bin_of(bin)];
      relay_.start[bin] = start;
      if (arrivals) op_.scratch.first[context_.peers] = relay_.first[plan_.ranks] = total;
    });
  }
  // The operation as an intranode dispatch, whose sources are the ranks of one wave.
  [[nodiscard]] FERRY_DEVICE_FN DispatchBase node_view(int wave) const {
    DispatchScratch scratch = scratch_;
    scratch.total = relay_.total;
    scratch.start = relay_.start;
    scratch.base = relay_.base + ptrdiff_t{wave} * relay_.bins;
    scratch.incoming += ptrdiff_t{wave} * node_plan_.physical_experts();
    return {context_, call_, node_plan_, scratch};
  }

  FERRY_DEVICE_FN void receive() const {
    const OutputAddresses<Cta> addresses(op_, node_view(0));
    const bool large = summary().longest_large > 0;
    if (large && cta_.index() == 0) addresses.post();
    Epilogue<Cta>(op_, node_view(0)).clear_unused_rows();
    // Each list that uses this begins with a barrier.
    cta_.for_each_on(kHeaderWarps, 1, [&](int) { scratch_.regions[me_] = own_output(); });
    messages().collect([&](int wave) { return node_view(wave); });
    if (large) [[unlikely]]
      receive_large(addresses);
  }

  FERRY_DEVICE_FN void receive_large(const OutputAddresses<Cta>& addresses) const {
    const Items items(op_, call_.tiles, summary().longest_large, bytes_for(1));
    if (items.idle() || !op_.await_entered()) return;
    const bool all_direct =
        cta_.all_of_sync(context_.peers, [&](int p) { return addresses.read(p); });
    const bool staged = !all_direct && context_.peers > 1;
    const RowPath path =
        call_.output_address.data.offset >= 0 ? RowPath::kDirect : RowPath::kStaged;

    const int lead = call_.tiles.lead();
    for (int tile = items.channel; tile < lead && !small(); tile += items.rounds.channels) {
      packer(tile).run();
    }
    const auto stage = [&](int p, int round) {
      return op_.staging(p) + items.rounds.offset(items.channel, round);
    };
    run_rounds(
        op_, items.rounds,
        [&](int round) {
          const Items::Item item = items.at(round);
          if (item.wave == 0 && !small()) packer(item.tile + lead).pack();
          forward(item, stage(me_, round), staged);
        },
        [&](int round) {
          const Items::Item item = items.at(round);
          if (item.wave != 0) {
            chunks().drain(item.tile, op_.tokens_of(op_.source(item.wave, me_)), 1,
                           [&](int) { return op_.map.carried[item.wave]; });
          } else if (!small()) {
            packer(item.tile + lead).send();
          }
        },
        [&](int round) {
          const Items::Item item = items.at(round);
          const CopyLists<Cta> arriving(op_, node_view(item.wave));
          cta_.for_each_sync(context_.peers, [&](int p) {
            const int rank = op_.source(item.wave, p);
            arriving.expect(p, stage(p, round), call_.tiles.span(op_.tokens_of(rank), item.tile));
            op_.scratch.first[p] = rank < 0 ? 0 : relay_.first[rank];
          });
          arriving.collect({0, items.rounds.tile * context_.peers}, path,
                           op_.map.source + item.wave * context_.peers);
        });
  }

  // Publishes a tile of the rank that this one carries in the item's wave.
  FERRY_DEVICE_FN void forward(Items::Item item, std::byte* area, bool staged) const {
    const int owner = op_.source(item.wave, me_);
    const Span tokens = call_.tiles.span(op_.tokens_of(owner), item.tile);
    const bool own = item.wave == 0;
    const auto carried = [&](int) { return op_.map.carried[item.wave]; };
    if (tokens.count == 0 || (!own && !chunks().await_chunks(item.tile, 1, carried))) return;

    // Token t of the tile has row records[t] of the input, and its routes are at that row of
    // `routes`.
    const DispatchBase node = node_view(item.wave);
    std::byte* chunk = chunks().incoming(carried(0), item.tile);
    const ChunkRecord record = call_.record();
    const std::byte* routes =
        own ? reinterpret_cast<std::byte*>(plan_.routes(0)) : chunk + record.routes_offset;
    const int64_t pitch = own ? int64_t{sizeof(PackedRoute)} * plan_.topk : record.bytes;
    const auto route_at = [&](int row, int slot) {
      return chunks().intranode_route(
          reinterpret_cast<const PackedRoute*>(routes + row * pitch)[slot].unpacked(), owner);
    };
    cta_.for_each_sync(tokens.count, [&](int token) {
      relay_.records[token] = -1;
      if (token != 0) return;
      scratch_.regions[node.input()] =
          own ? call_.x : call_.packed_rows(chunk, call_.record().bytes, tokens.count);
    });
    if (own) {
      cta_.for_each_sync(tokens.count * plan_.topk, [&](int i) {
        const int token = small_quotient(i, plan_.topk);
        const int row = tokens.begin + token;
        if (route_at(row, i - token * plan_.topk).physical_id < 0) return;
        cta_.max(&relay_.records[token], row);
      });
    } else {
      index_records(chunk, chunks().incoming_bytes(carried(0), item.tile), tokens, owner,
                    checksums(area, tokens.count));
    }
    CopyLists<Cta>(op_, node).publish(
        tokens.count, area, staged, own,
        [&](int token, int slot) {
          const int row = relay_.records[token];
          return PackedRoute(row < 0 ? Route{.physical_id = -1} : route_at(row, slot));
        },
        [&](int token) { return relay_.records[token]; });
  }

  // Finds each token's record in a chunk. It passes on the rows' checksums, and verifies those of
  // their routes.
  FERRY_DEVICE_FN void index_records(std::byte* chunk, int64_t bytes, Span tokens, int owner,
                                     uint32_t* row_checksums) const {
    const ChunkRecord record = call_.record();
    cta_.for_each_sync(tokens.count, [&](int row) {
      // A trailer beyond the chunk's end is never used, but loading it anyway saves a dependent
      // trip.
      const ChunkRecord::Trailer trailer = record.trailer(chunk, row);
      if ((row + 1) * record.bytes > bytes) return;
      if (trailer.token < 0 || trailer.token >= tokens.count) {
        return op_.fail({Fault::kOutOfBounds, owner, {trailer.token, tokens.count}});
      }
      relay_.records[trailer.token] = row;
      if (!call_.verify) return;
      row_checksums[trailer.token] = trailer.checksum;
      verify_checksum(op_, trailer.routes_checksum,
                      digest_of(record.routes(chunk, row), plan_.topk),
                      Tag::own(owner, tokens.begin + trailer.token));
    });
  }

  RelayScratch relay_;
  InternodeOperation<Cta> op_;
  Cta& cta_;
  Plan node_plan_;
};

}  // namespace ferry
