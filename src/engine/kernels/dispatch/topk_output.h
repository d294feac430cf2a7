// Writes the top-k ids and weights that go with each row of the rank layout.
#pragma once

#include "engine/kernels/dispatch/base.h"
#include "engine/kernels/sync/operation.h"

namespace ferry {

template <class Cta>
class TopkOutput : DispatchBase {
 public:
  FERRY_DEVICE_FN TopkOutput(const Operation<Cta>& op, const DispatchBase& base)
      : DispatchBase(base), op_(op), cta_(op.cta) {}

  // For a thread that knows the output row of its slot's token.
  FERRY_DEVICE_FN void write(int row, int slot, const Route& route) const {
    if (slot < plan_.rules.columns) store(row, slot, local_view(route));
  }

  // In a copy list, only the thread with a token's lead slot knows that row. So each thread stages
  // its own column in scratch, and after a barrier write_staged writes them all to fixed_.rows.
  FERRY_DEVICE_FN void stage(int entry, const Route& route) const {
    const Column column = local_view(route);
    fixed_.table.ids[entry] = column.id;
    fixed_.table.weights[entry] = column.weight;
  }
  FERRY_DEVICE_FN void write_staged(int jobs) const {
    const int columns = plan_.rules.columns;
    cta_.for_each_sync(jobs * columns, [&](int i) {
      const int job = small_quotient(i, columns);
      const int index = i - job * columns;
      if (fixed_.rows[job] < 0) return;
      const int entry = job * plan_.topk + index;
      store(fixed_.rows[job], index, {fixed_.table.ids[entry], fixed_.table.weights[entry]});
    });
  }

  // Sets every id of these rows to -1. The other layouts have none.
  FERRY_DEVICE_FN void clear_ids(Span rows) const {
    if (!plan_.by_rank()) return;
    in_pieces(rows, 1 << 20, [&](Span piece) {
      const int columns = plan_.rules.columns;
      cta_.for_each(piece.count * columns,
                    [&](int i) { store_id(int64_t{piece.begin} * columns + i, -1); });
    });
  }

 private:
  // A slot as this rank's output shows it: a local expert's id, or -1 for another rank's.
  struct Column {
    int16_t id;
    float weight;
  };
  [[nodiscard]] FERRY_DEVICE_FN Column local_view(const Route& route) const {
    const Rules rules = plan_.rules;
    const int first = (rules.by_mask ? context_.rank : me_) * plan_.experts_per_rank;
    const int64_t expert = int64_t{rules.by_mask ? route.ordinal : route.physical_id} - first;
    const bool own = below(expert, plan_.experts_per_rank);
    return {static_cast<int16_t>(own ? expert : -1),
            own || rules.all_weights ? route.weight : 0.0F};
  }
  FERRY_DEVICE_FN void store(int row, int index, Column column) const {
    const int64_t at = int64_t{row} * plan_.rules.columns + index;
    store_id(at, column.id);
    if (call_.out_weights != nullptr) call_.out_weights[at] = column.weight;
  }
  FERRY_DEVICE_FN void store_id(int64_t at, int id) const {
    if (call_.routing.wide_ids) {
      reinterpret_cast<int64_t*>(call_.out_ids)[at] = id;
    } else {
      reinterpret_cast<int32_t*>(call_.out_ids)[at] = id;
    }
  }

  const Operation<Cta>& op_;
  Cta& cta_;
};

}  // namespace ferry
