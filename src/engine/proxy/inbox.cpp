#include "engine/proxy/inbox.h"

namespace ferry {

void raise_epoch(uint64_t& epoch, uint64_t value) {
  const std::atomic_ref shared(epoch);
  for (uint64_t seen = shared.load(); seen < value && !shared.compare_exchange_weak(seen, value);) {
  }
}

Inbox::Inbox(const Reach& reach, Channels& channels, const Segment& page, Device& device,
             bool on_gpu)
    : reach_(reach),
      channels_(channels),
      page_(page),
      device_(device),
      on_gpu_(on_gpu),
      standings_(channels.count()),
      letters_(channels.count()) {}

std::byte* Inbox::place(int neighbour, const Message& message, size_t bytes) {
  const auto expect = [&](bool sound) {
    if (sound) return;
    throw Error(
        FERRY_ERROR_CORRUPTION,
        text("it sent a message that makes no sense: kind ", message.kind, ", slot ", message.slot,
             ", stage ", message.stage, ", ", bytes, " bytes at ", message.offset));
  };
  const auto whole = [&](auto& object) {
    expect(bytes == sizeof object);
    return reinterpret_cast<std::byte*>(&object);
  };
  expect(message.kind <= Message::kFarewell && message.slot < reach_.board.slots &&
         message.stage < kMaxChunks);
  switch (message.kind) {
    case Message::kPost:
      expect(bytes >= sizeof(Header) && bytes <= sizeof(Manifest));
      return reinterpret_cast<std::byte*>(&reach_.board.hole(message.slot, neighbour).manifest);
    case Message::kChunk:
      expect(message.offset >= 0 && message.offset <= reach_.ring_bytes &&
             bytes <= static_cast<size_t>(reach_.ring_bytes - message.offset));
      return reach_.ring(reach_.inbox, message.slot, neighbour) + message.offset;
    case Message::kHalted:
      return whole(letters_[neighbour].fault);
    case Message::kNote:
      return whole(letters_[neighbour].note);
    case Message::kMeeting:
      return whole(letters_[neighbour].attendance);
    default:
      expect(bytes == 0 && (message.kind != Message::kLost || message.epoch < kMaxRanks));
      return nullptr;
  }
}

// Each store of an epoch is a release, which a kernel's acquire at system scope pairs with.
void Inbox::deliver(int neighbour, const Message& message, size_t bytes) {
  Pigeonhole& hole = reach_.board.hole(message.slot, neighbour);
  Notice& notice = reach_.board.notice(neighbour);
  Standing& standing = standings_[neighbour];
  switch (message.kind) {
    case Message::kPost:
      standing.posted_at.at(message.slot) = Clock::now();
      return raise_epoch(hole.posted, message.epoch);
    case Message::kChunk:
      if (on_gpu_ && bytes > 0) device_.flush_nic_writes();
      ++chunks_;
      hole.filled[message.stage].bytes = static_cast<int64_t>(bytes);
      return raise_epoch(hole.filled[message.stage].epoch, message.epoch);
    case Message::kDrained:
      return raise_epoch(hole.drained[message.stage], message.epoch);
    case Message::kCredit:
      return raise_epoch(hole.credit, message.epoch);
    case Message::kHalted:
      notice.last_words = letters_[neighbour].fault;
      return raise_epoch(notice.halted, message.epoch);
    case Message::kNote:
      return bulletin(neighbour).add_note(message.epoch, letters_[neighbour].note);
    case Message::kMeeting:
      return bulletin(neighbour).attend(message.epoch, letters_[neighbour].attendance);
    case Message::kPulse:
      bulletin(neighbour).last_call.store(message.epoch);
      return bulletin(neighbour).show_life();
    case Message::kLost:
      Bulletin::of(channels_.rank(), page_).lost.add(static_cast<int>(message.epoch));
      return;
    case Message::kHello:
      bulletin(neighbour).show_life();
      if (message.epoch != 0) channels_.note_gpu(neighbour);
      return channels_.send(neighbour, {Message::kWelcome});
    case Message::kWelcome:
      standing.welcomed = true;
      return;
    case Message::kBye:
      bulletin(neighbour).closed.store(true);
      channels_.send(neighbour, {Message::kFarewell});
      [[fallthrough]];
    case Message::kFarewell:
      standing.over = true;
      return;
  }
}

void Inbox::lose(int neighbour, const std::string& why) {
  Standing& standing = standings_[neighbour];
  standing.trouble = why;

  if (std::exchange(standing.over, true)) return;
  Bulletin::of(channels_.rank(), page_).lost.add(channels_.rank_of(neighbour));
  log_info(text("the connection to rank ", channels_.rank_of(neighbour), " is lost: ", why));
}

}  // namespace ferry
