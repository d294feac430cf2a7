#include "engine/node.h"

#include <algorithm>
#include <atomic>
#include <thread>

namespace ferry {

// Host memory that one rank writes and its peers read. It is all zeros at first.
struct Node::Page {
  static constexpr int kNotes = 2 * kMaxInFlight;

  std::atomic<uint64_t> meeting;  // Releases values[meeting % 2].
  std::atomic<uint64_t> gone;
  std::array<uint64_t, 2> values;
  std::array<std::atomic<int64_t>, kNotes> numbers;
  std::array<Note, kNotes> notes;
};

int64_t Node::page_bytes() { return round_up(sizeof(Page), 4096); }

Node::Page& Node::page(int64_t rank) const { return *reinterpret_cast<Page*>(page_[rank]->data()); }

Node::Node(const ferry_config& config, const OpenDevice& open_device)
    : rank_(config.rank), interrupted_([poll = config.interrupted, context = config.context] {
        return poll != nullptr && poll(context) != 0;
      }) {
  require(config.ranks >= 1 && config.ranks <= kMaxPeers, "the group has ", config.ranks,
          " ranks, but must have from 1 to ", kMaxPeers);
  require(rank_ >= 0 && rank_ < config.ranks, "rank is ", rank_, ", but the group has ",
          config.ranks, " ranks");
  require(config.ranks == 1 || config.all_gather != nullptr, "the configuration has no all_gather");
  page_.resize(config.ranks);
  window_.resize(config.ranks);
  heap_.resize(config.ranks);

  Card card;
  card.rank = rank_;
  std::unique_ptr<Courier> courier;
  try {
    allocate(config, open_device);
    courier = std::make_unique<Courier>();
    card.address = courier->address();
    card.node = node_identity();
    card.processors_identity = device_->traits().identity;
    card.processors = device_->traits().processors;
    card.default_lanes = device_->traits().default_lanes;
    card.settings = settings_;
  } catch (const Error& error) {
    card.failure = Note(error);
  }
  std::vector<Card> cards(config.ranks, card);
  if (config.ranks > 1 &&
      config.all_gather(config.context, &card, cards.data(), sizeof card) != 0) {
    throw Error(FERRY_ERROR_PEER, "the group's all-gather failed");
  }
  require_agreement(cards);
  identity_ = cards[0].address;
  budget_ = Budget::of(cards, rank_);

  // Peer access is found by trying, and a failure on one rank must reach the others.
  const std::vector<Parcel> parcels = exchange(*courier, cards);
  int64_t note = 0;
  try {
    map_peers(parcels, cards);
  } catch (const Error& error) {
    note = write_note(error);
  }
  const std::vector<uint64_t> notes = meet(1, note);
  for (int p = 0; p < config.ranks; ++p) {
    if (notes[p] != 0) throw read_note(p, static_cast<int64_t>(notes[p]));
  }
}

Node::~Node() { page(rank_).gone.store(1); }

void Node::allocate(const ferry_config& config, const OpenDevice& open_device) {
  if (config.refusal != nullptr) throw Error(FERRY_ERROR_USAGE, config.refusal);
  settings_ = Settings::of(config);
  default_experts_per_rank(settings_.num_experts, settings_.ranks);
  device_ = open_device(settings_);
  page_[rank_] = allocate_host_segment(page_bytes());
  window_[rank_] = device_->allocate(settings_.window_segment_bytes());
  if (settings_.heap_bytes > 0) heap_[rank_] = device_->allocate(settings_.heap_bytes);

  // Every epoch starts at zero, before any peer can map it.
  device_->zero(window_[rank_]->data(), settings_.window().shares_offset);
}

std::vector<Parcel> Node::exchange(const Courier& courier, std::span<const Card> cards) {
  Segments own{page_[rank_], window_[rank_]};
  if (heap_[rank_]) own.push_back(heap_[rank_]);
  const int ranks = settings_.ranks;
  // Every rank has just come through the all-gather, so one that stays silent has failed.
  const double patience = std::min(settings_.timeout, 60.0);
  const auto deadline = after(patience);
  std::vector<Parcel> parcels;
  // One out and one in at a time, since the kernel limits the descriptors in transit.
  for (int step = 1; step < ranks; ++step) {
    const int to = (rank_ + step) % ranks;
    Courier::send(cards[to].address, to, identity_, rank_, own);
    Parcel parcel{};
    while (!courier.receive(identity_, parcel)) {
      if (interrupted_()) throw Error(FERRY_ERROR_INTERRUPTED, "interrupted");
      if (Clock::now() < deadline) continue;
      int missing = (rank_ + ranks - 1) % ranks;
      while (page_[missing]) missing = (missing + ranks - 1) % ranks;
      throw Error(FERRY_ERROR_PEER, text("rank ", missing, " did not share its memory within ",
                                         patience, " s; see its log"));
    }
    const int p = parcel.rank;
    if (p < 0 || p >= ranks || page_[p] ||
        parcel.segments.size() + parcel.descriptors.size() !=
            (cards[p].settings.heap_bytes > 0 ? 3U : 2U)) {
      throw Error(FERRY_ERROR_CORRUPTION, text("rank ", p, " did not share what it announced"));
    }
    page_[p] = parcel.segments.empty() ? map_host_segment(parcel.descriptors[0], page_bytes())
                                       : parcel.segments[0];
    parcels.push_back(std::move(parcel));
  }
  return parcels;
}

void Node::map_peers(const std::vector<Parcel>& parcels, std::span<const Card> cards) {
  for (const Parcel& parcel : parcels) {
    const auto map = [&](size_t index, int64_t bytes) {
      if (parcel.segments.empty()) return device_->map(parcel.descriptors[index], bytes);
      device_->reach(*parcel.segments[index]);
      return parcel.segments[index];
    };
    const int p = parcel.rank;
    try {
      window_[p] = map(1, settings_.window_segment_bytes());
      if (cards[p].settings.heap_bytes > 0) heap_[p] = map(2, cards[p].settings.heap_bytes);
    } catch (const Error& error) {
      throw Error(error.status(), text("no access to the memory of rank ", p, ": ", error.what()));
    }
    log_info(text("rank ", rank_, " reaches rank ", p, " through shared memory: it is ",
                  parcel.segments.empty() ? "another process of this node" : "in this process"));
  }

  State& state = reinterpret_cast<Control*>(window_[rank_]->data())->state;
  std::array<PeerHeap, kMaxPeers> heaps{};
  for (int p = 0; p < settings_.ranks; ++p) {
    if (heap_[p]) heaps.at(p) = {heap_[p]->data(), heap_[p]->bytes()};
  }
  const Progress progress{.next = {1, 1}, .generation = 1};
  device_->write(state.heap, heaps.data(), sizeof heaps);

  device_->write(&state.progress, &progress, sizeof progress);
}

int64_t Node::write_note(const Error& error) {
  const int64_t number = ++notes_written_;
  page(rank_).notes.at(number % Page::kNotes) = Note(error);
  page(rank_).numbers.at(number % Page::kNotes).store(number);
  return number;
}

Error Node::read_note(int64_t rank, int64_t number) const {
  if (rank >= 0 && rank < settings_.ranks && number > 0 &&
      page(rank).numbers.at(number % Page::kNotes).load() == number) {
    return page(rank).notes.at(number % Page::kNotes).blaming(rank);
  }
  return {FERRY_ERROR_USAGE, text("rank ", rank, " refused its input; see its log")};
}

std::vector<uint64_t> Node::meet(uint64_t meeting, uint64_t value) {
  Page& own = page(rank_);
  if (own.meeting.load() < meeting) {
    own.values.at(meeting % 2) = value;
    own.meeting.store(meeting);
  }
  const auto deadline = after(settings_.timeout);
  std::vector<uint64_t> values;
  for (int p = 0; p < settings_.ranks; ++p) {
    for (bool gone = false; page(p).meeting.load() < meeting; gone = page(p).gone.load() != 0) {
      if (gone) throw Error(FERRY_ERROR_PEER, text("rank ", p, " has closed its communicator"));
      if (interrupted_()) throw Error(FERRY_ERROR_INTERRUPTED, "interrupted");
      if (Clock::now() > deadline) {
        throw Error(FERRY_ERROR_PEER,
                    text("rank ", p, " did not arrive within ", settings_.timeout, " s"));
      }
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    values.push_back(page(p).values.at(meeting % 2));
  }
  return values;
}

}  // namespace ferry
