// How the ranks of a large dispatch tell each other where their outputs lie.
//
// An output in its rank's heap can be written by the peers directly. Its address may travel after
// the header, since a dispatch with no capacity allocates its output only once the counts are
// known.
#pragma once

#include "engine/kernels/dispatch/base.h"
#include "engine/kernels/sync/operation.h"

namespace ferry {

template <class Cta>
class OutputAddresses : DispatchBase {
 public:
  FERRY_DEVICE_FN OutputAddresses(const Operation<Cta>& op, const DispatchBase& base)
      : DispatchBase(base), op_(op) {}

  // One CTA calls this. A peer may `read` the address once Operation::await_entered has returned.
  FERRY_DEVICE_FN void post() const {
    op_.enter([&](int p) { write(p); });
  }
  FERRY_DEVICE_FN void write(int p) const {
    op_.mailbox(p).output_address[me_] = call_.output_address;
  }

  // Checks peer p's address, and makes it region p. Returns whether that peer takes its rows
  // directly. If it does not, the region's `rows` is -1.
  FERRY_DEVICE_FN bool read(int p) const {
    const OutputAddress address = op_.own_mailbox().output_address[p];
    const bool direct = address.data.offset >= 0;
    if (p == me_) return direct;
    scratch_.regions[p].rows = -1;
    if (!direct) return false;

    const auto heap = op_.state().heap[p];
    const int64_t rows = address.data.rows;
    const int64_t capacity = op_.headers[p].capacity;
    const auto inside = [&](int64_t offset, int64_t bytes) {
      return offset >= 0 && offset % 16 == 0 && offset <= heap.bytes - bytes;
    };
    if (rows >= 0 && rows <= kMaxRows && capacity <= kMaxRows &&
        inside(address.data.offset, rows * call_.format.bytes)) {
      Region region = call_.output(heap.data + address.data.offset, nullptr, rows, capacity);
      const int block_rows = region.rows_in_block();
      const int64_t blocks = block_rows > 0 ? ceil_div<int64_t>(rows, block_rows) : 1;
      const bool by_row = call_.scale_layout == FERRY_SCALES_ROW_MAJOR;
      if (inside(address.scales_offset,
                 by_row ? rows * region.scale_pitch : blocks * region.block_pitch)) {
        region.scales = heap.data + address.scales_offset;
        scratch_.regions[p] = region;
        return true;
      }
    }
    op_.blame(p, address.data.offset, heap.bytes);
    return true;
  }

 private:
  const Operation<Cta>& op_;
};

}  // namespace ferry
