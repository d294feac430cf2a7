// Checks each kind of message, and applies it to the proxy memory or to a status page.
#include "engine/proxy/inbox.h"

namespace ferry {

void raise_epoch(uint64_t& epoch, uint64_t value) {
  const std::atomic_ref atomic(epoch);
  for (uint64_t seen = atomic.load(); seen < value && !atomic.compare_exchange_weak(seen, value);) {
  }
}

void clear_posts(const ProxyMemory& memory, int neighbour, uint64_t from) {
  for (int buffer = 0; buffer < memory.buffers; ++buffer) {
    const std::atomic_ref posted(memory.net_mailbox(buffer, neighbour).posted);
    if (posted.load() >= from) posted.store(0);
  }
}

void forget_neighbour(const ProxyMemory& memory, int neighbour, uint64_t from) {
  clear_posts(memory, neighbour, from);
  std::atomic_ref(memory.halt_notice(neighbour).halted).store(0);
}

Inbox::Inbox(const NetMemory& net, OrderedLink& ordered_link, const Segment& status_segment,
             Device& device, bool on_gpu, Masks* masks)
    : net_(net),
      ordered_link_(ordered_link),
      status_segment_(status_segment),
      device_(device),
      on_gpu_(on_gpu),
      masks_(masks),
      connections_(ordered_link.count()),
      host_payloads_(ordered_link.count()) {}

std::byte* Inbox::destination(int neighbour, const Message& message, size_t bytes) {
  const auto expect = [&](bool ok) {
    if (ok) return;
    throw Error(
        FERRY_ERROR_CORRUPTION,
        text("it sent a message that makes no sense: kind ", message.kind, ", buffer ",
             message.buffer, ", stage ", message.stage, ", ", bytes, " bytes at ", message.offset));
  };
  const auto whole = [&](auto& object) {
    expect(bytes == sizeof object);
    return reinterpret_cast<std::byte*>(&object);
  };
  expect(message.kind <= Message::kFarewell && message.buffer < net_.proxy_memory.buffers &&
         message.stage < kMaxChunks);
  switch (message.kind) {
    case Message::kPost:
      expect(has_boxes_ && bytes >= NetPost::bytes(0) &&
             bytes <= static_cast<size_t>(net_.box_bytes) && message.offset >= 0);
      return net_.box(net_.inbox, message.buffer, neighbour);
    case Message::kChunk:
    case Message::kRows:
      expect(has_boxes_ && message.offset >= NetPost::bytes(0) &&
             message.offset <= net_.box_bytes &&
             bytes <= static_cast<size_t>(net_.box_bytes - message.offset));
      return net_.box(net_.inbox, message.buffer, neighbour) + message.offset;
    case Message::kHello:
      expect(bytes <= Link::kLargestKey);
      return host_payloads_[neighbour].key.data();
    case Message::kHalted:
      return whole(host_payloads_[neighbour].fault);
    case Message::kErrorText:
      return whole(host_payloads_[neighbour].error_text);
    case Message::kBarrier:
      return whole(host_payloads_[neighbour].barrier_value);
    case Message::kMasks:
      expect(masks_ != nullptr && bytes == MaskView::bytes(ordered_link_.count() + 1));
      return reinterpret_cast<std::byte*>(&host_payloads_[neighbour].mask_view);
    default:
      expect(bytes == 0 && (message.kind != Message::kLost || message.epoch < kMaxRanks));
      return nullptr;
  }
}

// Each `raise_epoch` here is a release. It pairs with a kernel's acquire at system scope, in the
// `wait` of kernels/sync/net_handle.h. The cases say what each epoch protects.
void Inbox::deliver(int neighbour, const Message& message, size_t bytes) {
  NetMailbox& net_mailbox = net_.proxy_memory.net_mailbox(message.buffer, neighbour);
  HaltNotice& halt_notice = net_.proxy_memory.halt_notice(neighbour);
  ConnectionState& connection = connections_[neighbour];
  switch (message.kind) {
    case Message::kPost:
      if (masks_ == nullptr) return deliver_post(neighbour, message);
      return masks_->filter_post(ordered_link_.rank_of(neighbour), message.epoch,
                                 [&] { deliver_post(neighbour, message); });
    case Message::kMasks:
      return deliver_masks(neighbour);
    case Message::kChunk:
    case Message::kRows:
      if (on_gpu_ && bytes > 0) device_.flush_nic_writes();
      ++chunks_;
      net_mailbox.filled[message.stage].bytes = static_cast<int64_t>(bytes);
      // Protects the size above, and the chunk in its stage of the inbox.
      return raise_epoch(net_mailbox.filled[message.stage].epoch, message.epoch);
    case Message::kDrained:
      // The neighbour has read this stage, so a kernel may overwrite it in the outbox.
      return raise_epoch(net_mailbox.drained[message.stage], message.epoch);
    case Message::kCredit:
      // The neighbour has finished the operation, so a kernel may reuse its buffer.
      return raise_epoch(net_mailbox.credit, message.epoch);
    case Message::kHalted:
      halt_notice.halt_reason = host_payloads_[neighbour].fault;
      // Protects the reason above. Its acquire is in a wait's slow path, in kernels/sync/halting.h.
      return raise_epoch(halt_notice.halted, message.epoch);
    case Message::kErrorText:
      return status_page(neighbour).add_error_text(message.epoch,
                                                   host_payloads_[neighbour].error_text);
    case Message::kBarrier:
      return status_page(neighbour).arrive(message.epoch, host_payloads_[neighbour].barrier_value);
    case Message::kSleepStep:
      return status_page(neighbour).memory.arrive(SleepStep(message.epoch));
    case Message::kHeartbeat:
      status_page(neighbour).last_call.store(message.epoch);
      return status_page(neighbour).heartbeat();
    case Message::kLost:
      StatusPage::of(ordered_link_.rank(), status_segment_)
          .lost.add(static_cast<int>(message.epoch));
      return;
    case Message::kHello:
      status_page(neighbour).heartbeat();
      ordered_link_.describe_boxes(neighbour, message.epoch != 0,
                                   Bytes(host_payloads_[neighbour].key).first(bytes));
      return ordered_link_.send(neighbour, {Message::kWelcome});
    case Message::kWelcome:
      connection.welcomed = true;
      return;
    case Message::kBye:
      status_page(neighbour).closed.store(true);
      ordered_link_.send(neighbour, {Message::kFarewell});
      [[fallthrough]];
    case Message::kFarewell:
      connection.closed = true;
      return;
  }
}

void Inbox::deliver_post(int neighbour, const Message& message) {
  connections_[neighbour].posted_at.at(message.buffer) = Clock::now();
  if (on_gpu_) device_.flush_nic_writes();
  if (message.offset != 0) {  // As for kCredit.
    const auto buffer = static_cast<int>(message.offset % net_.proxy_memory.buffers);
    raise_epoch(net_.proxy_memory.net_mailbox(buffer, neighbour).credit, message.offset);
  }
  // Protects the post, and the rest of its message, in the box.
  raise_epoch(net_.proxy_memory.net_mailbox(message.buffer, neighbour).posted, message.epoch);
}

// The view in which a neighbour takes a new term follows all that it sent in the old one, and comes
// before its first post of the new.
void Inbox::deliver_masks(int neighbour) {
  const MaskView& view = host_payloads_[neighbour].mask_view;
  const uint64_t term = view.records.at(ordered_link_.rank_of(neighbour)).term();
  if (std::exchange(connections_[neighbour].term, term) < term)
    forget_neighbour(net_.proxy_memory, neighbour, 0);
  status_page(neighbour).masks.write(view);
  masks_->step();
}

void Inbox::on_lost(int neighbour, const std::string& why) {
  ConnectionState& connection = connections_[neighbour];
  connection.loss_reason = why;
  if (std::exchange(connection.closed, true)) return;
  StatusPage::of(ordered_link_.rank(), status_segment_).lost.add(ordered_link_.rank_of(neighbour));
  log_info(text("the connection to rank ", ordered_link_.rank_of(neighbour), " is lost: ", why));
}

}  // namespace ferry
