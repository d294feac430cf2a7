// Brings rows that a caller has laid out in its own way back into a dispatch's layout.
#pragma once

#include "engine/protocol/local_args.h"

namespace ferry {

// Says what each of one arrival's rows is to hold. The tables are the caller's, so nothing in them
// becomes an address unchecked.
class ListedRows {
 public:
  FERRY_DEVICE_FN ListedRows(const SlotGather& call, int arrival)
      : call_(call),
        arrival_(arrival),
        own_(call.plan.local_slots(arrival)),
        count_(call.plan.arrivals()[arrival].local_slots) {}

  [[nodiscard]] FERRY_DEVICE_FN Copy copy(int index) const {
    if (index >= count_) return {};
    return {source(index), call_.out.data + own_[index].row * call_.out.pitch, nullptr};
  }

 private:
  [[nodiscard]] FERRY_DEVICE_FN int listed(int slot) const {
    return call_.slot_rows.at(arrival_, slot);
  }

  // Whether the tables have an entry for the arrival, which still names its token.
  [[nodiscard]] FERRY_DEVICE_FN bool in_its_place() const {
    if (arrival_ >= call_.tokens.rows) return false;
    const int id = call_.tokens.at(arrival_);
    if (id < 0) return false;
    const int source = id / call_.tokens_per_rank;
    if (source >= call_.plan.ranks) return false;
    const Span arrivals = call_.plan.arrivals_from(source, source + 1);
    return arrival_ >= arrivals.begin && arrival_ < arrivals.end() &&
           id % call_.tokens_per_rank == call_.plan.arrivals()[arrival_].token;
  }

  // The n-th row that is listed under a slot of another rank, or -1.
  [[nodiscard]] FERRY_DEVICE_FN int stray(int n) const {
    int next_own = 0;  // An arrival's own slots are in ascending order.
    for (int slot = 0; slot < call_.plan.topk; ++slot) {
      if (next_own < count_ && own_[next_own].slot == slot) {
        ++next_own;
      } else if (listed(slot) >= 0 && n-- == 0) {
        return listed(slot);
      }
    }
    return -1;
  }

  // A slot takes the row that is listed for it. Those with none take the strays, in order.
  [[nodiscard]] FERRY_DEVICE_FN const std::byte* source(int index) const {
    if (!in_its_place()) return call_.nan_row;
    int vacant = 0;
    int vacant_before = 0;
    for (int m = 0; m < count_; ++m) {
      if (m == index) vacant_before = vacant;
      if (listed(own_[m].slot) < 0) ++vacant;
    }
    if (stray(vacant) >= 0) return call_.nan_row;
    int row = listed(own_[index].slot);
    if (row < 0) row = stray(vacant_before);
    if (row < 0) return call_.zero_row;
    return row < call_.x_rows ? call_.x.data + row * call_.x.pitch : call_.nan_row;
  }

  const SlotGather& call_;
  int arrival_;
  const LocalSlot* own_;
  int count_;
};

template <class Cta>
FERRY_DEVICE_FN void fill(Cta& cta, const SlotGather& call) {
  const int arrivals = call.plan.arrivals_from(0, call.plan.ranks).count;
  in_pieces({0, call.plan.topk}, kFewTerms, [&](Span members) {
    cta.copy_rows(arrivals, members.count, call.bytes, [&](int arrival, int k) -> Copy {
      return ListedRows(call, arrival).copy(members.begin + k);
    });
  });
}

}  // namespace ferry
