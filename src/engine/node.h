// The ranks that map each other's memory: how they meet, and what their hosts share.
#pragma once

#include <functional>

#include "engine/card.h"

namespace ferry {

// Returns true to end a wait.
using Interrupted = std::function<bool()>;

class Node {
 public:
  using OpenDevice = std::function<std::shared_ptr<Device>(const Settings&)>;

  // Collective. Whatever fails on one rank, its configuration included, is thrown on all.
  Node(const ferry_config& config, const OpenDevice& open_device);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  static int64_t page_bytes();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] const Budget& budget() const { return budget_; }
  [[nodiscard]] uint64_t identity() const { return identity_[0]; }
  [[nodiscard]] const std::shared_ptr<Device>& device() const { return device_; }
  [[nodiscard]] const Interrupted& interrupted() const { return interrupted_; }
  [[nodiscard]] const std::shared_ptr<Segment>& window(int rank) const { return window_[rank]; }
  // Null for a rank that has none.
  [[nodiscard]] const std::shared_ptr<Segment>& heap(int rank) const { return heap_[rank]; }

  // Leaves an error where the peers' hosts can read it, and returns the number to ask for.
  int64_t write_note(const Error& error);
  [[nodiscard]] Error read_note(int64_t rank, int64_t number) const;

  // A barrier of the hosts, which gathers a value from each. Meetings are numbered from 2, and a
  // rank that gave up waiting may come to the same one again.
  std::vector<uint64_t> meet(uint64_t meeting, uint64_t value);

 private:
  struct Page;
  [[nodiscard]] Page& page(int64_t rank) const;
  void allocate(const ferry_config& config, const OpenDevice& open_device);
  std::vector<Parcel> exchange(const Courier& courier, std::span<const Card> cards);
  void map_peers(const std::vector<Parcel>& parcels, std::span<const Card> cards);

  int rank_;
  Interrupted interrupted_;
  Settings settings_;
  Budget budget_{};
  Nonce identity_{};
  int64_t notes_written_ = 0;
  std::shared_ptr<Device> device_;
  Segments page_;  // All three by rank.
  Segments window_;
  Segments heap_;
};

}  // namespace ferry
