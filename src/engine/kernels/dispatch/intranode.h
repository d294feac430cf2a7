// Dispatch on one node, for any batch. A token's row crosses to a rank once, by one of three paths:
//
//   small    its owner pushes it into that rank's window at once, before any count is known
//   direct   its owner writes it to its final address in that rank's heap
//   staged   its owner publishes it in its own window, and that rank pulls it
//
// The size of the owner's batch decides between the first path and the others, and whether the
// receiver's output is in its heap decides between those. So one dispatch may use all three.
//
// Send phase:
//   1. The lowest CTAs turn the top-k into routes and counts (planner.h).
//   2. Meanwhile, in a small batch, the other CTAs push the rows (copy_lists.h).
//   3. The highest planning CTA writes the header and the counts to every peer.
//   4. The last CTA to arrive posts.
// Receive phase:
//   5. Every CTA waits for the posts, and turns the counts into row addresses (offsets.h). In the
//      count phase, which a dispatch with no capacity needs, just one CTA does, and that is all.
//   6. All CTAs *collect* the small batches: from each token's routes they fill in the plan, and
//      copy its row to wherever it is still missing (copy_lists.h).
//   7. If any batch is large, the ranks exchange their outputs' addresses (output_address.h), and
//      each channel publishes and collects in rounds (sync/rounds.h).
//   8. The last CTA to arrive gives credit (epilogue.h).
//
// All of a CTA's warps move rows. The short loops that build their lists run side by side, each
// from the FirstWarp that its class names at its top.
#pragma once

#include "engine/kernels/dispatch/copy_lists.h"
#include "engine/kernels/dispatch/epilogue.h"
#include "engine/kernels/dispatch/offsets.h"
#include "engine/kernels/dispatch/output_address.h"
#include "engine/kernels/dispatch/planner.h"

namespace ferry {

template <class Cta>
class IntranodeDispatch : protected DispatchBase {
  static constexpr FirstWarp kHeaderWarps{12};  // Read the peers' headers.
  static constexpr FirstWarp kRegionWarps{10};  // Describe this rank's input and output.

 public:
  FERRY_DEVICE_FN IntranodeDispatch(Cta& cta, const Context& context, const DispatchCall& call,
                                    Handover handover)
      : DispatchBase(context, call, call.plan, cta.scratch()),
        op_(cta, context, *scratch_.common, scratch_.headers, handover),
        posted_(handover == Handover::kPosted),
        cta_(cta) {}

  FERRY_DEVICE_FN void run() const {
    run_phases([] {},
               [&](bool agreed) {
                 if (agreed) receive();
                 epilogue().finish();
               });
  }

 protected:
  // `also_send` runs before the post. `finish` is the receive phase, from the verdict on.
  template <class AlsoSend, class Finish>
  FERRY_DEVICE_FN void run_phases(AlsoSend also_send, Finish finish) const {
    op_.count_slow(call_.missed);
    bool counting = op_.has(kCount);
    if (op_.has(kSend) && !posted_) {
      send();
      also_send();
      counting =
          op_.post(call_.format.total_bytes(), false, op_.enters_with_post(call_)) && counting;
    }
    if (!counting && !op_.has(kReceive)) return;
    const bool agreed = Offsets<Cta>(op_, *this).run([&] { read_headers(); });
    if (counting) {
      agreed ? epilogue().report_rows() : op_.finish();
      return op_.answer();
    }
    finish(agreed);
  }

  [[nodiscard]] FERRY_DEVICE_FN CopyLists<Cta> copy_lists() const { return {op_, *this}; }
  [[nodiscard]] FERRY_DEVICE_FN Epilogue<Cta> epilogue() const { return {op_, *this}; }
  [[nodiscard]] FERRY_DEVICE_FN Planner<Cta> planner() const { return {op_, *this}; }
  [[nodiscard]] FERRY_DEVICE_FN OutputAddresses<Cta> addresses() const { return {op_, *this}; }
  [[nodiscard]] FERRY_DEVICE_FN const Summary& summary() const { return op_.scratch.summary; }

  // ---- The send phase ----

  // Each planning CTA takes a part of the tokens. The highest comes to know all the counts, and
  // sends them.
  [[nodiscard]] FERRY_DEVICE_FN int planners() const {
    if (call_.header.small != 0) return call_.planners_among(cta_.count());
    const int tiles = call_.reuses_plan ? 1 : quotient(plan_.tokens, planner().tile()) + 1;
    return std::min({cta_.count(), tiles, int{kMaxPlanners}});
  }

  // A small batch's rows need no count, so the other CTAs push them meanwhile.
  FERRY_DEVICE_FN void send() const {
    const int planning = planners();
    const bool small = call_.header.small != 0;
    if (small) copy_lists().prepare_push([&](int p) { return small_area(p, me_); });
    if (cta_.index() < planning && !plan(planning)) return;
    const int first_pusher = cta_.count() > 1 ? planning : 0;
    if (small && cta_.index() >= first_pusher) {
      push(split(plan_.tokens, cta_.count() - first_pusher, cta_.index() - first_pusher));
    }
  }

  FERRY_DEVICE_FN bool plan(int ctas) const {
    const int64_t id_or_hash = planner().id_or_hash();
    const bool planned =
        call_.header.small != 0
            ? planner().plan_small(
                  op_, ctas, id_or_hash,
                  [&](int slot, PackedRoute route) { copy_lists().push_route(slot, route); })
            : planner().plan_large(op_, ctas, split(plan_.tokens, ctas, cta_.index()));
    if (planned && cta_.index() == ctas - 1) send_counts(id_or_hash);
    return planned;
  }

  FERRY_DEVICE_FN void push(Span tokens) const {
    const bool indirect = planner().indirect();
    in_pieces(tokens, table_rows(plan_.ranks), [&](Span piece) {
      if (op_.failed()) return;
      if (call_.reuses_plan || indirect) [[unlikely]] {
        copy_lists().list_targets(piece, [&](int token, int slot) {
          return call_.reuses_plan ? plan_.routes(token)[slot].physical_id()
                                   : planner().physical_id_of(token, slot, true);
        });
      } else {
        copy_lists().list_targets(piece, [&](int token, int slot) {
          return planner().physical_id_of(token, slot, false);
        });
      }
      if (op_.begin()) copy_lists().push_rows(piece);
    });
  }

  FERRY_DEVICE_FN void send_counts(int64_t id_or_hash) const {
    cta_.for_each_on(kRegionWarps, op_.enters_with_post(call_) ? plan_.ranks : 0,
                     [&](int p) { addresses().write(p); });
    planner().write_counts(id_or_hash, [&](int bin, int32_t count) {
      const int rank = bin - plan_.physical_experts();
      if (rank >= 0 && rank != me_ && call_.header.small != 0) op_.scratch.moved[0][rank] = count;
      repeat(plan_.ranks, [&](int p) { op_.counts(p, me_)[bin] = count; });
    });
  }

  // ---- The receive phase ----

  // Finds out which ranks' batches are small, and where they lie.
  FERRY_DEVICE_FN void read_headers() const {
    cta_.for_each_on(kHeaderWarps, plan_.ranks, [&](int p) {
      const Header& header = op_.own_mailbox().header[p];
      const bool small = header.small != 0;
      const int tokens = static_cast<int>(header.tokens & kMaxTokens);
      Summary& found = op_.scratch.summary;
      cta_.max(small ? &found.longest_small : &found.longest_large, tokens);
      op_.note_channels(header);
      copy_lists().expect(p, small_area(me_, p), {0, small ? tokens : 0});
    });
    cta_.for_each_on(kRegionWarps, 1, [&](int) {
      scratch_.regions[me_] = own_output();
      scratch_.regions[input()] = call_.x;
    });
  }

  FERRY_DEVICE_FN void receive() const {
    const bool large = summary().longest_large > 0;
    if (large && cta_.index() == 0 && !op_.enters_with_post(call_)) addresses().post();
    if (cta_.index() == cta_.count() - 1) epilogue().record(op_.scratch.first);
    epilogue().clear_unused_rows();
    receive_small();
    if (large && cta_.index() < summary().channels()) [[unlikely]]
      receive_large();
  }

  FERRY_DEVICE_FN void receive_small() const {
    const int longest = summary().longest_small;
    const int64_t bytes = bytes_for(longest);
    if (bytes <= context_.region_bytes) {
      copy_lists().collect(split(longest * plan_.ranks, cta_.count(), cta_.index()),
                           RowPath::kSmall);
      return;
    }
    cta_.for_each(plan_.ranks, [&](int p) {
      if (op_.scratch.spans[p].count != longest) return;
      op_.blame(p, bytes, context_.region_bytes);
    });
  }

  FERRY_DEVICE_FN void receive_large() const {
    if (!op_.await_entered()) return;
    const bool all_direct =
        cta_.all_of_sync(plan_.ranks, [&](int p) { return addresses().read(p); });
    const bool staged = !all_direct && plan_.ranks > 1;
    // Where receivers copy no row, the routes can go a round ahead of the rows, and be entered
    // while those are written. With a wider top-k, each slot's search for its lead slot would cost
    // more than that hides.
    const bool routes_ahead = all_direct && plan_.by_rank() && !call_.verify && plan_.topk <= 16;

    const int channel = cta_.index();
    const Rounds rounds(
        {context_.window.staging_bytes, staged ? bytes_for(1) : call_.routes_bytes(1),
         summary().channels(), routes_ahead ? kRoutesAhead : longest_tile(staged)},
        summary().longest_large, channel);
    if (channel >= rounds.channels) return;
    const auto stage = [&](int p, int round) {
      return op_.staging(p) + rounds.offset(channel, round);
    };
    const auto tile = [&](int p, int round) {
      const Header& header = op_.headers[p];
      const bool none = header.small != 0 || !below(round, rounds.count);
      return none ? Span{0, 0} : rounds.span(static_cast<int>(header.tokens), channel, round);
    };
    const RowPath path =
        call_.output_address.data.offset >= 0 ? RowPath::kDirect : RowPath::kStaged;
    run_overlapped_rounds(op_, rounds, [&](int round, auto signal) {
      const int due = round - 2;
      cta_.for_each_sync(plan_.ranks, [&](int p) {
        copy_lists().expect(p, stage(p, std::max(due, 0)), tile(p, due));
      });
      const int longest = due < 0 ? 0 : rounds.tile;
      if (!routes_ahead)
        return copy_lists().exchange(tile(me_, round), stage(me_, round), staged, longest, path,
                                     signal);
      // A tile's first few rows keep the link busy while its routes are on their way.
      const auto rows = [&](int in_round, int first, int most) {
        const Span all = tile(me_, in_round);
        return common(all, {all.begin + first, most});
      };
      const CopyLists<Cta> lists = copy_lists();
      if (round > 0 && round <= rounds.count)
        lists.write_rows_and_signal(rows(round - 1, kEarlyRows, kEarlyRows), signal);
      lists.write_rows_and_collect(rows(due, 2 * kEarlyRows, longest), longest);
      if (round < rounds.count)
        lists.write_rows_and_publish(rows(round, 0, kEarlyRows), tile(me_, round),
                                     stage(me_, round));
    });
    if (routes_ahead) close_rounds(op_, rounds);
  }

  // Short tiles keep staged rows in the cache, and leave little to do after the last row has
  // crossed. But each round has its signals to pay for.
  [[nodiscard]] FERRY_DEVICE_FN int longest_tile(bool staged) const {
    const int piece = std::max(copy_lists().exchanged_tokens(), 1);
    const int run = ceil_div(summary().longest_large, summary().channels());
    const int wanted = run <= 2 * kShortestTile ? run : staged ? 0 : quotient(run, kRounds);
    return ceil_div(std::clamp(wanted, int{kShortestTile}, int{kScatterRows}), piece) * piece;
  }

  [[nodiscard]] FERRY_DEVICE_FN std::byte* small_area(int rank, int source) const {
    return op_.small_area(op_.share_of(rank), source);
  }

  // The most tokens in a round of routes alone. Rounds should be long, since the copy engine runs
  // dry at the end of each.
  static constexpr int kRoutesAhead = 4096;
  static constexpr int kEarlyRows = 16;
  // The most of other rounds that a direct dispatch wants, and the fewest tokens worth one.
  static constexpr int kRounds = 12;
  static constexpr int kShortestTile = 24;

  Operation<Cta> op_;
  bool posted_;
  Cta& cta_;
};

}  // namespace ferry
