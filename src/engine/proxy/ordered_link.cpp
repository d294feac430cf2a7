#include "engine/proxy/ordered_link.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"

namespace ferry {
namespace {

// Credits keep a neighbour far short of this many undelivered messages.
constexpr uint64_t kMostAhead = 8192;

bool overlap(std::span<const std::byte> a, std::span<const std::byte> b) {
  const std::less<const std::byte*> before;
  return before(a.data(), b.data() + b.size()) && before(b.data(), a.data() + a.size());
}

}  // namespace

OrderedLink::OrderedLink(Link& link, const Nonce& group, int rank,
                         const std::vector<int>& neighbours)
    : link_(link), group_(group), rank_(rank), ordered_link_(neighbours.size()) {
  for (size_t i = 0; i < neighbours.size(); ++i) ordered_link_[i].rank = neighbours[i];
}

void OrderedLink::send(int neighbour, const Message& message, Bytes payload) {
  Channel& channel = ordered_link_[neighbour];
  if (channel.lost) return;
  const Envelope envelope{kProtocolVersion, rank_,
                          group_,           static_cast<uint64_t>(channel.sent++),
                          message,          static_cast<uint64_t>(nanoseconds_of(Clock::now()))};
  channel.bytes_sent += static_cast<int64_t>(sizeof envelope + payload.size());
  const Bytes label = std::as_bytes(std::span(&envelope, 1));
  if (channel.on_gpu && message.kind == Message::kChunk) {
    link_.send_to_gpu(channel.rank, label, payload);
  } else {
    link_.send(channel.rank, label, payload);
  }
}

OrderedLink::Channel* OrderedLink::open_channel(int rank) {
  const auto found = std::ranges::lower_bound(ordered_link_, rank, {}, &Channel::rank);
  return found != ordered_link_.end() && found->rank == rank && !found->lost ? &*found : nullptr;
}

void OrderedLink::list(Channel& channel) {
  if (!std::exchange(channel.listed, true)) {
    busy_.push_back(static_cast<int>(&channel - ordered_link_.data()));
  }
}

void OrderedLink::on_message(Bytes envelope, std::unique_ptr<Payload> payload) {
  Envelope label{};
  if (envelope.size() == sizeof label) std::memcpy(&label, envelope.data(), sizeof label);
  const bool ours = label.version == kProtocolVersion && label.group == group_;
  Channel* channel = ours ? open_channel(label.source) : nullptr;
  const uint64_t index = channel != nullptr ? label.number - channel->delivered : kMostAhead;
  if (index >= kMostAhead || (index < channel->queue.size() && channel->queue[index].here)) {
    ++refused_;
    return;
  }
  if (index >= channel->queue.size()) channel->queue.resize(index + 1);
  channel->queue[index] = {true, label.message, std::move(payload), {}, label.sent_ns};
  list(*channel);
}

void OrderedLink::on_lost(int peer, const std::string& why) {
  if (Channel* channel = open_channel(peer); channel != nullptr) {
    channel->broken = why.empty() ? "the connection broke" : why;
    list(*channel);
  }
}

bool OrderedLink::progress(Receiver& receiver) {
  bool moved = link_.progress(*this);
  std::erase_if(busy_, [&](int neighbour) {
    Channel& channel = ordered_link_[neighbour];
    try {
      while (advance(neighbour, receiver)) moved = true;
    } catch (const Error& error) {
      channel.broken = error.what();
    }
    if (!channel.broken.empty()) {
      channel.lost = moved = true;
      channel.queue.clear();
      receiver.lose(neighbour, channel.broken);
    }
    channel.listed = !channel.queue.empty();
    return !channel.listed;
  });
  return moved;
}

bool OrderedLink::advance(int neighbour, Receiver& receiver) {
  if (start_next(neighbour, receiver)) return true;
  Channel& channel = ordered_link_[neighbour];
  if (channel.started == 0) return false;
  const Incoming& first = channel.queue.front();
  const Payload::State state = first.payload ? first.payload->state() : Payload::State::kLanded;
  if (state == Payload::State::kMoving) return false;
  if (state == Payload::State::kFailed) throw Error(FERRY_ERROR_PEER, "a transfer failed");
  channel.rate_meter.note(first.sent_ns, nanoseconds_of(Clock::now()), std::ssize(first.to));
  receiver.deliver(neighbour, first.message, first.to.size());
  channel.queue.pop_front();
  --channel.started;
  ++channel.delivered;
  return true;
}

// Payloads land side by side, but never two in one place: what is left of an operation that failed
// must not land on top of a later one's.
bool OrderedLink::start_next(int neighbour, Receiver& receiver) {
  Channel& channel = ordered_link_[neighbour];
  if (channel.started == channel.queue.size() || !channel.queue[channel.started].here) return false;
  Incoming& next = channel.queue[channel.started];
  const size_t bytes = next.payload ? next.payload->bytes() : 0;
  next.to = {receiver.place(neighbour, next.message, bytes), bytes};
  if (next.payload) {
    for (size_t i = 0; i < channel.started; ++i) {
      if (overlap(channel.queue[i].to, next.to)) return false;
    }
    next.payload->fetch(next.to.data());
  }
  ++channel.started;
  return true;
}

}  // namespace ferry
