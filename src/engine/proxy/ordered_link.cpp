// Numbers outgoing messages, queues incoming ones, and delivers them once their payloads have
// landed.
#include "engine/proxy/ordered_link.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"

namespace ferry {
namespace {

// Credits keep a neighbour far short of this many undelivered messages.
constexpr uint64_t kMaxUndelivered = 8192;

bool overlap(std::span<const std::byte> a, std::span<const std::byte> b) {
  const std::less<const std::byte*> before;
  return before(a.data(), b.data() + b.size()) && before(b.data(), a.data() + a.size());
}

}  // namespace

OrderedLink::OrderedLink(Link& link, const Nonce& group, int rank,
                         const std::vector<int>& neighbours)
    : link_(link), group_(group), rank_(rank), connections_(neighbours.size()) {
  for (size_t i = 0; i < neighbours.size(); ++i) connections_[i].rank = neighbours[i];
}

Envelope OrderedLink::next_envelope(Connection& connection, const Message& message, Bytes payload) {
  if (message.kind != Message::kHeartbeat) ++connection.messages_sent;
  connection.bytes_sent += static_cast<int64_t>(sizeof(Envelope) + payload.size());
  return {.version = kProtocolVersion,
          .source = rank_,
          .group = group_,
          .number = connection.sent++,
          .delivered = connection.delivered,
          .message = message,
          .sent_ns = static_cast<uint64_t>(nanoseconds_of(Clock::now()))};
}

void OrderedLink::send(int neighbour, const Message& message, Bytes payload) {
  Connection& connection = connections_[neighbour];
  if (connection.lost) return;
  const Envelope envelope = next_envelope(connection, message, payload);
  link_.send(connection.rank, std::as_bytes(std::span(&envelope, 1)), payload);
}

// The receiver keeps overlapping payloads apart, but it has no say in when a put lands. Credits
// normally prove that all earlier payloads are in. After a failure they do not, and a message then
// goes the ordinary way until the neighbour has caught up.
void OrderedLink::send_to_box(int neighbour, const Message& message, Bytes payload, size_t offset) {
  Connection& connection = connections_[neighbour];
  if (connection.lost) return;
  Envelope envelope = next_envelope(connection, message, payload);
  const Bytes bytes = std::as_bytes(std::span(&envelope, 1));
  const Outgoing outgoing{envelope.number, offset, offset + payload.size()};
  const bool may_put = message.may_be_put() &&
                       std::ranges::none_of(connection.unconfirmed, [&](const Outgoing& earlier) {
                         return earlier.begin < outgoing.end && outgoing.begin < earlier.end;
                       });
  connection.unconfirmed.push_back(outgoing);
  envelope.put_bytes = payload.size();
  if (may_put && link_.put(connection.rank, bytes, payload, offset)) {
    ++puts_;
    return;
  }
  envelope.put_bytes = 0;
  connection.on_gpu ? link_.send_to_gpu(connection.rank, bytes, payload)
                    : link_.send(connection.rank, bytes, payload);
}

void OrderedLink::describe_boxes(int neighbour, bool on_gpu, Bytes key) {
  connections_[neighbour].on_gpu = on_gpu;
  if (!key.empty()) link_.attach(rank_of(neighbour), key);
}

OrderedLink::Connection* OrderedLink::live_connection(int rank) {
  const auto found = std::ranges::lower_bound(connections_, rank, {}, &Connection::rank);
  return found != connections_.end() && found->rank == rank && !found->lost ? &*found : nullptr;
}

void OrderedLink::mark_busy(Connection& connection) {
  if (!std::exchange(connection.busy, true)) {
    busy_.push_back(static_cast<int>(&connection - connections_.data()));
  }
}

void OrderedLink::on_message(Bytes bytes, std::unique_ptr<Payload> payload) {
  Envelope envelope{};
  if (bytes.size() == sizeof envelope) std::memcpy(&envelope, bytes.data(), sizeof envelope);
  const bool ours = envelope.version == kProtocolVersion && envelope.group == group_;
  Connection* connection = ours ? live_connection(envelope.source) : nullptr;
  const uint64_t index =
      connection != nullptr ? envelope.number - connection->delivered : kMaxUndelivered;
  if (index >= kMaxUndelivered ||
      (index < connection->queue.size() && connection->queue[index].arrived)) {
    ++refused_;
    return;
  }
  if (index >= connection->queue.size()) connection->queue.resize(index + 1);
  connection->queue[index] = {true, envelope.message, std::move(payload),
                              {},   envelope.sent_ns, envelope.put_bytes};
  std::deque<Outgoing>& unconfirmed = connection->unconfirmed;
  while (!unconfirmed.empty() && unconfirmed.front().number < envelope.delivered)
    unconfirmed.pop_front();
  mark_busy(*connection);
}

void OrderedLink::on_lost(int peer, const std::string& why) {
  if (Connection* connection = live_connection(peer); connection != nullptr) {
    connection->loss_reason = why.empty() ? "the connection broke" : why;
    mark_busy(*connection);
  }
}

bool OrderedLink::progress(Receiver& receiver) {
  bool moved = link_.progress(*this);
  std::erase_if(busy_, [&](int neighbour) {
    Connection& connection = connections_[neighbour];
    try {
      while (advance(neighbour, receiver)) moved = true;
    } catch (const Error& error) {
      connection.loss_reason = error.what();
    }
    if (!connection.loss_reason.empty()) {
      connection.lost = moved = true;
      connection.queue.clear();
      receiver.on_lost(neighbour, connection.loss_reason);
    }
    connection.busy = !connection.queue.empty();
    return !connection.busy;
  });
  return moved;
}

bool OrderedLink::advance(int neighbour, Receiver& receiver) {
  if (start_next(neighbour, receiver)) return true;
  Connection& connection = connections_[neighbour];
  if (connection.started == 0) return false;
  const Incoming& first = connection.queue.front();
  const Payload::State state = first.payload ? first.payload->state() : Payload::State::kLanded;
  if (state == Payload::State::kMoving) return false;
  if (state == Payload::State::kFailed) throw Error(FERRY_ERROR_PEER, "a transfer failed");
  connection.rate_meter.record(first.sent_ns, nanoseconds_of(Clock::now()), std::ssize(first.to));
  receiver.deliver(neighbour, first.message, first.to.size());
  connection.queue.pop_front();
  --connection.started;
  ++connection.delivered;
  return true;
}

// Starts the next payload of the queue. Several may be landing at once, but never two that overlap:
// a late chunk of an operation that failed must not land on top of a later operation's.
bool OrderedLink::start_next(int neighbour, Receiver& receiver) {
  Connection& connection = connections_[neighbour];
  if (connection.started == connection.queue.size() ||
      !connection.queue[connection.started].arrived)
    return false;
  Incoming& next = connection.queue[connection.started];
  const size_t bytes = next.payload ? next.payload->bytes() : next.put_bytes;
  if (next.put_bytes != 0 && (next.payload || !next.message.may_be_put()))
    throw Error(FERRY_ERROR_CORRUPTION, "it announced a put that makes no sense");
  next.to = {receiver.destination(neighbour, next.message, bytes), bytes};
  if (next.payload) {
    for (size_t i = 0; i < connection.started; ++i) {
      if (overlap(connection.queue[i].to, next.to)) return false;
    }
    next.payload->fetch(next.to.data());
  }
  ++connection.started;
  return true;
}

}  // namespace ferry
