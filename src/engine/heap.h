// Hands out pieces of the segment that this rank's peers can address.
//
// A freed block is reused in stream order, after every stream that used it. The host never waits.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "core/device.h"

namespace ferry {

class Heap : public std::enable_shared_from_this<Heap> {
 public:
  // Frees its piece when it is destroyed, from any thread. It keeps the heap alive until then.
  class Block {
   public:
    Block(std::shared_ptr<Heap> heap, int64_t offset) : heap_(std::move(heap)), offset_(offset) {}
    Block(const Block&) = delete;
    Block& operator=(const Block&) = delete;
    ~Block() { heap_->free(offset_); }

    [[nodiscard]] int64_t offset() const { return offset_; }
    [[nodiscard]] std::byte* data() const { return heap_->segment_->data() + offset_; }

   private:
    std::shared_ptr<Heap> heap_;
    int64_t offset_;
  };

  // `segment` may be null, for a heap that is always full.
  Heap(std::shared_ptr<Device> device, std::shared_ptr<Segment> segment);

  // Null when there is no room.
  std::unique_ptr<Block> allocate(int64_t bytes, ferry_stream stream);
  // Notes that `stream` uses the block around `address`, if there is one. If the stream is
  // capturing, the block stays pinned for as long as the graph lives.
  void record_stream(const void* address, ferry_stream stream);
  // The offset of these bytes, or -1 unless all of them lie in the heap.
  [[nodiscard]] int64_t offset_of(const void* address, int64_t bytes) const;

  // While an operation is known to have been aborted, a stalled peer may still write to what it
  // named. So nothing is handed out until the ranks have met again.
  void quarantine(bool on);
  [[nodiscard]] int64_t used();

 private:
  struct Use {
    ferry_stream stream;
    std::shared_ptr<Fence> fence;  // Placed when the block is freed.
  };
  struct Piece {
    int64_t bytes;
    enum { kFree, kLive, kFreeing } state;
    std::vector<Use> uses;
    std::vector<std::weak_ptr<void>> graphs;
  };
  using Pieces = std::map<int64_t, Piece>;  // By offset. They tile the segment.

  void free(int64_t offset) noexcept;
  void note_use(Piece& piece, ferry_stream stream, bool capturing);
  void try_to_free(Piece& piece);
  void tidy();
  template <class Usable>
  Pieces::iterator find_run(int64_t bytes, Usable usable);

  std::shared_ptr<Device> device_;
  std::shared_ptr<Segment> segment_;
  std::mutex mutex_;
  Pieces pieces_;
  bool quarantined_ = false;
};

}  // namespace ferry
