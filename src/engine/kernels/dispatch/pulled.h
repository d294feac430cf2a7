// A dispatch whose rows arrive in the order of its output, so that a GEMM can start on the first
// while the rest are on their way. It needs every rank to have offered its batch. Otherwise it is
// the dispatch of intranode.h, and the GEMM starts when that ends.
//
// Send phase:
//   1. As in intranode.h, but the CTAs also copy the routes and the rows to this rank's heap.
// Receive phase:
//   2. All CTAs read every rank's routes, and fill in the plan. They meet.
//   3. They turn the plan into a table by row, and meet again. The GEMM may now be launched.
//   4. A few CTAs, the *pullers*, stay. They take the output's rows in turn, a run at a time, and
//      after each they raise their entry of OverlapState::rows_ready.
//   5. The last CTA to arrive gives credit, and waits until the peers have read this rank's block.
#pragma once

#include "engine/kernels/dispatch/intranode.h"
#include "engine/protocol/overlap_args.h"

namespace ferry {

template <class Cta>
class PulledDispatch : IntranodeDispatch<Cta> {
  using General = IntranodeDispatch<Cta>;
  using General::call_, General::context_, General::plan_, General::scratch_, General::fixed_;
  using General::me_, General::op_, General::cta_;

 public:
  FERRY_DEVICE_FN PulledDispatch(Cta& cta, const Context& context, const PulledDispatchCall& call)
      : General(cta, context, call, Handover::kUntouched), own_(call) {}

  FERRY_DEVICE_FN void run() const {
    // The fence puts this before the CTA lets the GEMM be launched.
    cta_.for_each(op_.has(kReceive) && cta_.index() == 0 ? kMaxPullers : 0, [&](int i) {
      cta_.store_unordered(state().rows_ready[i], 0);
      cta_.fence();
    });
    this->run_phases([&] { offer(); }, [&](bool agreed) { receive(agreed); });
  }

 private:
  // A run is short at first, for the GEMM's sake, and doubles to where its signal costs little.
  static constexpr int kFirstRunBytes = 1 << 17;
  static constexpr int kLongestRunBytes = 1 << 20;

  [[nodiscard]] FERRY_DEVICE_FN OverlapState& state() const { return op_.state().overlap; }
  [[nodiscard]] FERRY_DEVICE_FN int used_rows() const {
    return static_cast<int>(scratch_.rows[me_]);
  }
  // If not, the next launch is a combine, which must not take SMs while this one waits for peers.
  [[nodiscard]] FERRY_DEVICE_FN bool feeds_gemm() const {
    return call_.output_address.data.rows > 0 && call_.local_experts > 0;
  }
  [[nodiscard]] FERRY_DEVICE_FN ScatterJobs jobs(int count, int fanout, int quantize) const {
    return {scratch_.regions, fixed_.from,  fixed_.table.to, count,
            fanout,           call_.format, quantize,        /*throughput=*/true};
  }

  // ---- The send phase ----

  // Each planning CTA copies its own routes. The others copy the rows, if there are enough of them
  // and the rows need no quantising.
  FERRY_DEVICE_FN void offer() const {
    if (op_.failed()) return;
    if (cta_.index() == this->planners() - 1) withdraw_unless_idle();
    if (own_.offered == nullptr) return;
    const int planning = call_.reuses_plan ? 0 : this->planners();
    if (planning > 0 && cta_.index() < planning) {
      const Span tokens = split(plan_.tokens, planning, cta_.index());
      auto* routes = reinterpret_cast<PackedRoute*>(own_.offered) + tokens.begin * plan_.topk;
      cta_.for_each_loaded_sync(
          tokens.count * plan_.topk, [&](int i) { return plan_.routes(tokens.begin)[i]; },
          [&](int i, PackedRoute route) { routes[i] = route; });
    }
    const bool all = cta_.count() < 2 * planning || call_.quantize != FERRY_QUANTIZE_NONE;
    const int first = all ? 0 : planning;
    if (cta_.index() < first) return;
    cta_.for_each(1, [&](int) {
      scratch_.regions[this->input()] = call_.x;
      scratch_.regions[this->window_of(me_)] = this->cells(own_.offered, plan_.tokens);
    });
    const Span own = split(plan_.tokens, cta_.count() - first, cta_.index() - first);
    in_pieces(own, kScatterRows, [&](Span tokens) {
      cta_.for_each_sync(tokens.count, [&](int i) {
        fixed_.from[i] = {this->input(), tokens.begin + i};
        fixed_.table.to[i] = {this->window_of(me_), tokens.begin + i};
      });
      cta_.scatter(jobs(tokens.count, 1, call_.quantize));
    });
  }

  // A graph may be replayed between the halves of another operation, which holds a buffer that the
  // combine's slices would come round to. The CTA that has written the header calls this.
  FERRY_DEVICE_FN void withdraw_unless_idle() const {
    cta_.barrier();
    cta_.for_each(op_.scratch.earlier_finished ? 0 : plan_.ranks,
                  [&](int p) { op_.mailbox(p).header[me_].zero_copy.offset = -1; });
  }

  // ---- The receive phase ----

  FERRY_DEVICE_FN void receive(bool agreed) const {
    const bool pulls = agreed && cta_.all_of_sync(plan_.ranks, [&](int p) {
      return op_.headers[p].zero_copy.offset >= 0;
    });
    if (pulls) {
      if (prepare()) pull();
    } else if (agreed) {
      General::receive();
    }
    if (!op_.last_to_receive(call_.format.total_bytes(), /*may_release=*/!feeds_gemm())) return;
    if (pulls && op_.succeeded()) op_.check_zero_copy_peers();
    if (!op_.succeeded()) [[unlikely]]
      this->epilogue().clear_outputs();
    cta_.barrier();
    cta_.for_each(kMaxPullers, [&](int i) {
      if (i == 0) state().all_offered = pulls ? 1 : 0;
      cta_.release_to_ctas(state().rows_ready[i], kAllRowsReady);
    });
    op_.finish(/*awaited=*/pulls);
    if (pulls && !op_.failed()) op_.wait_for_readers();
    op_.answer();
  }

  // Steps 2 and 3.
  [[nodiscard]] FERRY_DEVICE_FN bool prepare() const {
    cta_.for_each(plan_.ranks, [&](int p) {
      find_batch(p);
      const int64_t room = call_.output_address.data.rows;
      if (p == me_ && scratch_.rows[me_] > room) op_.blame(p, scratch_.rows[me_], room);
    });
    if (!op_.ok()) return false;
    if (cta_.index() == cta_.count() - 1) this->epilogue().record(op_.scratch.first);
    if (!call_.reuses_plan) {
      const int positions = this->summary().longest_large * plan_.ranks;
      this->copy_lists().enter_routes(split(positions, cta_.count(), cta_.index()));
      if (!meet(0)) return false;
    }
    const Span arrivals = split(std::min(op_.scratch.first[plan_.ranks], plan_.arrival_room),
                                cta_.count(), cta_.index());
    in_pieces(arrivals, kSmallDividends / kMaxTopk, [&](Span piece) {
      cta_.for_each(piece.count * plan_.topk, [&](int i) {
        const int arrival = small_quotient(i, plan_.topk);
        index_row(piece.begin + arrival, i - arrival * plan_.topk);
      });
    });
    if (!meet(1)) return false;
    if (feeds_gemm()) cta_.pdl_trigger();
    return true;
  }

  // Says where peer p's routes and rows lie, if its header puts them within its heap.
  FERRY_DEVICE_FN void find_batch(int p) const {
    const int tokens = static_cast<int>(op_.headers[p].tokens);
    if (p == me_) {
      this->copy_lists().expect(p, reinterpret_cast<std::byte*>(plan_.routes(0)), {0, tokens});
      scratch_.regions[this->window_of(p)] =
          call_.quantize == FERRY_QUANTIZE_NONE ? call_.x : this->cells(own_.offered, tokens);
      return;
    }
    const int64_t offset = op_.headers[p].zero_copy.offset;
    const PeerHeap heap = op_.state().heap[p];
    if (offset % 16 != 0 || offset > heap.bytes - this->bytes_for(tokens))
      return op_.blame(p, offset, heap.bytes);
    this->copy_lists().expect(p, heap.data + offset, {0, tokens});
  }

  // A barrier of the launch's CTAs. The last one's release is cumulative over the others' writes.
  [[nodiscard]] FERRY_DEVICE_FN bool meet(int step) const {
    const uint64_t epoch = 2 * op_.sequence() + step;
    if (op_.arrive(kPlanned, call_.format.total_bytes(), /*ending=*/false))
      cta_.for_each(1, [&](int) { cta_.release_to_ctas(state().met, epoch); });
    return op_.wait(&state().met, 1, epoch, /*own_ctas=*/true) && !op_.failed();
  }

  // Peers' routes have filled the plan, so none of its entries becomes an address unchecked.
  [[nodiscard]] FERRY_DEVICE_FN bool in_bounds(int value, int limit, int source) const {
    if (!below(value, limit)) [[unlikely]]
      op_.blame(source, value, limit);
    return below(value, limit);
  }

  FERRY_DEVICE_FN void index_row(int arrival, int k) const {
    const Arrival found = plan_.arrivals()[arrival];
    const int copies = std::min<int>(found.local_slots, plan_.topk);
    if (k >= copies) return;
    const LocalSlot* slots = plan_.local_slots(arrival);
    const int row = slots[k].row;
    int source = 0;
    while (source + 1 < plan_.ranks && arrival >= op_.scratch.first[source + 1]) ++source;
    if (!in_bounds(row, used_rows(), source)) return;
    bool lowest = true;
    if (source != me_) repeat(copies, [&](int other) { lowest &= slots[other].row >= row; });
    own_.table[row] = {source, found.token, arrival, source == me_ ? 1 : lowest ? copies : 0};
    if (call_.out_weights != nullptr) call_.out_weights[row] = slots[k].weight;
  }

  // Step 4. Each run's list is made while the run before it is still being written.
  FERRY_DEVICE_FN void pull() const {
    const int pullers = std::min(own_.pullers, cta_.count());
    const int index = cta_.index();
    if (index >= pullers) return;
    const int fanout = plan_.ranks > 1 ? plan_.topk : 1;
    const auto rows_in = [&](int bytes) {
      return std::clamp(quotient(bytes, call_.format.bytes), 1, this->table_rows(fanout));
    };
    int length = rows_in(kFirstRunBytes);
    for (int64_t round = 0;; length = std::min(2 * length, rows_in(kLongestRunBytes))) {
      const int64_t begin = round + index * length;
      const int count = static_cast<int>(std::clamp<int64_t>(used_rows() - begin, 0, length));
      cta_.for_each(count, [&](int job) { list(job, static_cast<int>(begin) + job, fanout); });
      cta_.complete_writes();
      if (!op_.ok()) return;
      // Pairs with the acquire in the GEMM's loader. A row is written by its own job or by a lower
      // row's, so all the rows below the least of the entries are there.
      cta_.for_each(kMaxPullers, [&](int i) {
        if (i != index && (index != 0 || i < pullers)) return;
        const bool done = count == 0 || i != index;
        cta_.release_to_ctas(state().rows_ready[i], done ? kAllRowsReady : begin);
      });
      if (count == 0) return;
      cta_.scatter(jobs(count, fanout, FERRY_QUANTIZE_NONE));
      round += pullers * length;
    }
  }

  FERRY_DEVICE_FN void list(int job, int row, int fanout) const {
    const auto [source, token, arrival, copies] = own_.table[row];
    RowRef* to = fixed_.table.to + job * fanout;
    for (int k = 0; k < fanout; ++k) to[k] = RowRef::none();
    if (copies == 0 || !in_bounds(source, plan_.ranks, me_) ||
        !in_bounds(token, op_.scratch.spans[source].count, source) ||
        !in_bounds(arrival, plan_.arrival_room, source) || !in_bounds(copies, fanout + 1, source)) {
      return;
    }
    fixed_.from[job] = {this->window_of(source), token};
    if (source != me_) cta_.add(&op_.scratch.moved[1][source], 1);
    for (int k = 0; k < copies; ++k) {
      const int place = copies == 1 ? row : plan_.local_slots(arrival)[k].row;
      if (in_bounds(place, used_rows(), source)) to[k] = {me_, place};
    }
  }

  const PulledDispatchCall& own_;
};

}  // namespace ferry
