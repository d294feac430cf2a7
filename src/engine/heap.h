// Hands out pieces of the segment that this rank's peers can address.
//
// A freed block is reused after every stream that used it. The host never waits. If all those
// streams are known, the stream that takes the memory waits for them. If any stream may have used
// it, the memory comes back only when the whole device has passed the point of the free: a stream
// that waited for that could deadlock behind a kernel that is itself waiting for a peer.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "core/device.h"
#include "core/forks.h"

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

  // The memory behind a segment that need not have all of it yet. Offsets are from its start.
  class Backing {
   public:
    // Puts memory behind the bytes up to `end`, or returns false.
    virtual bool cover(int64_t end) = 0;
    // Whether every peer maps the bytes up to `end`.
    [[nodiscard]] virtual bool peers_reach(int64_t end) = 0;

   protected:
    ~Backing() = default;
  };

  // `segment` may be null, for a heap that is always full. `backing` need last only as long as
  // `allocate` and `offset_for_peers` are called.
  Heap(std::shared_ptr<Device> device, std::shared_ptr<Segment> segment,
       Backing* backing = nullptr);

  // Null when there is no room.
  std::unique_ptr<Block> allocate(int64_t bytes, ferry_stream stream);
  // Records that `stream`, which may be FERRY_ANY_STREAM, uses the block around `address`, if there
  // is one. If the stream is capturing, the block stays pinned for as long as the graph lives.
  void record_stream(const void* address, ferry_stream stream);
  // Starts the wait for the whole device, for the freed blocks that need one. `allocate` does this
  // too, but a caller that is about to wait for the device anyway gets the memory back sooner.
  // No capture may be under way.
  void start_reclaiming();
  // The offset of these bytes, or -1 unless all of them lie in the heap.
  [[nodiscard]] int64_t offset_of(const void* address, int64_t bytes) const;
  // The same, but also -1 unless every peer can address them.
  [[nodiscard]] int64_t offset_for_peers(const void* address, int64_t bytes) const;

  // A suspended heap hands out nothing. It is suspended from a halt until the recovery, because a
  // stalled peer may still write to a block that the failed operation named.
  void set_suspended(bool on);
  // Gives the pages of free memory back to the system, now and as blocks are freed.
  void close();
  [[nodiscard]] int64_t used();
  // The runs of whole pages that hold a block which is live, or pinned by a graph.
  [[nodiscard]] std::vector<Segment::Range> pages_in_use(int64_t page_bytes);

 private:
  struct Use {
    ferry_stream stream;
    std::shared_ptr<Event> event;  // It is recorded when the block is freed.
  };
  struct Piece {
    int64_t bytes;
    // A live piece has a Block. A freeing one has lost its Block, but is still pinned or may be in
    // use on any stream. A busy one is free, but has events that are not known to have passed.
    enum { kIdle, kBusy, kLive, kFreeing } state;
    std::vector<Use> uses;
    // One pin is the block's, which lasts until its events are recorded. Each graph adds another.
    int pins = 0;
    // Any stream may use the piece, until the whole device has passed the point of the free.
    bool any_stream = false;
    uint64_t last_graph = 0;
  };
  using Pieces = std::map<int64_t, Piece>;  // By offset. They tile the segment.
  struct Graph {
    std::weak_ptr<void> lifetime;
    std::vector<int64_t> pinned;
  };
  struct Reclaim {
    std::unique_ptr<Event> event;
    std::vector<int64_t> offsets;
  };

  void free(int64_t offset) noexcept;
  void record_use(Pieces::iterator piece, ferry_stream stream, uint64_t capture);
  void record_events(int64_t offset);
  void unpin(int64_t offset);
  void free_if_unused(Pieces::iterator piece);
  void poll_and_merge(Pieces::iterator piece);
  void record_device_event();
  void collect();
  Pieces::iterator find_idle(int64_t bytes);
  Pieces::iterator find_room(int64_t bytes, ferry_stream stream, bool capturing);
  template <class Usable>
  Pieces::iterator find_run(int64_t bytes, Usable usable);
  void take(Pieces::iterator first, int64_t bytes, ferry_stream stream);
  void before_fork();
  void after_fork(bool in_child);

  std::shared_ptr<Device> device_;
  std::shared_ptr<Segment> segment_;
  Backing* backing_;
  std::mutex mutex_;
  Pieces pieces_;
  // The containers below are indexes into `pieces_`, so that no call looks at every piece.
  std::set<std::pair<int64_t, int64_t>> idle_;  // Bytes, then offset.
  std::set<int64_t> busy_;
  std::map<uint64_t, Graph> graphs_;  // By capture.
  std::vector<int64_t> unrecorded_;   // Freed while a stream that had used them was capturing.
  std::vector<int64_t> unreclaimed_;  // Freed since the last event behind the whole device.
  std::deque<Reclaim> reclaims_;
  int64_t used_ = 0;
  bool suspended_ = false;
  bool closed_ = false;
  bool inherited_ = false;  // This process is a fork of the one that made the heap.
  ForkHandler fork_handler_;
};

}  // namespace ferry
