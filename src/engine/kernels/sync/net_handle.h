// The kernels' only access to the network. No other kernel file touches the proxy's memory.
//
// The members that send queue a command for the proxy thread, and `wait` acquires an epoch that the
// proxy raises when a neighbour's message has landed. Kernels that drive the NIC themselves would
// supply a second class with these members.
//
// One thread calls a sending member. Like a release, it covers all the writes that the CTA made
// before its last barrier. The row movers' writes need `complete_writes` first.
#pragma once

#include "engine/kernels/sync/has_masks.h"
#include "engine/protocol/args.h"

namespace ferry {

// One of the epochs that a neighbour raises for this rank.
struct NetSignal {
  enum Kind : uint8_t {
    kPosted,   // Its header and counts have come.
    kCredit,   // It has finished an operation, so that operation's buffer may be used again.
    kFilled,   // Its chunk has landed in `stage` of the inbox.
    kDrained,  // It has read this rank's chunk of `stage`, so that stage may be used again.
  } kind;
  int stage = 0;
};

template <class Cta>
class NetHandle {
 public:
  // For the operation that uses this `buffer`.
  FERRY_DEVICE_FN NetHandle(const Cta& cta, const Context& context, int buffer)
      : cta_(cta), context_(context), net_(context.net), buffer_(buffer) {}

  // The boxes for what goes to a neighbour, and what comes from it.
  [[nodiscard]] FERRY_DEVICE_FN std::byte* outbox(int neighbour) const {
    // A masked neighbour gives no credit, so the link may still be reading its box. What is meant
    // for it is never sent, and goes where nothing is read.
    const bool masked =
        has_masks(cta_, context_) && (context_.phases & kSend) != 0 &&
        cta_.load_relaxed(context_.control().state.masks.barred[net_.map->neighbour[neighbour]]) !=
            0;
    return net_.box(masked ? net_.inbox : net_.outbox, buffer_, neighbour);
  }
  [[nodiscard]] FERRY_DEVICE_FN std::byte* inbox(int neighbour) const {
    return net_.box(net_.inbox, buffer_, neighbour);
  }

  // What `put_post` will send.
  [[nodiscard]] FERRY_DEVICE_FN NetPost& post_to(int neighbour) const {
    return *reinterpret_cast<NetPost*>(outbox(neighbour));
  }
  FERRY_DEVICE_FN void set_post_bytes(int neighbour, int64_t bytes) const {
    mailbox(neighbour).post_bytes = bytes;
  }
  // Valid once kPosted has been acquired.
  [[nodiscard]] FERRY_DEVICE_FN const NetPost& post_from(int neighbour) const {
    return *reinterpret_cast<const NetPost*>(inbox(neighbour));
  }
  // The size of a chunk, valid once kFilled has been acquired.
  [[nodiscard]] FERRY_DEVICE_FN int64_t bytes_from(int neighbour, int stage) const {
    return mailbox(neighbour).filled[stage].bytes;
  }
  // Where the proxy records that a neighbour has halted. It belongs to no one operation.
  static FERRY_DEVICE_FN HaltNotice& halt_notice(const Context& context, int neighbour) {
    return context.net.proxy_memory.halt_notice(neighbour);
  }

  // Copies `bytes` at `offset` of the outbox to the same offset of the neighbour's inbox, and then
  // raises the neighbour's kFilled. A rank's box to itself is one and the same memory.
  FERRY_DEVICE_FN void put_signal(int neighbour, int stage, int64_t offset, int64_t bytes,
                                  uint64_t epoch) const {
    if (neighbour == net_.self()) {
      NetMailbox::Chunk& filled = mailbox(neighbour).filled[stage];
      filled.bytes = bytes;
      // Pairs with `wait` for kFilled in another CTA of this rank, and publishes the chunk.
      return cta_.release(context_.peer, filled.epoch, epoch);
    }
    queue({Message::kChunk, 0, static_cast<uint16_t>(stage), epoch, offset}, neighbour, bytes);
    trace_rows(neighbour, bytes);
  }
  // The same for the rest of a small combine's message, which counts as stage 0.
  FERRY_DEVICE_FN void put_rows(int neighbour, int64_t offset, int64_t bytes,
                                uint64_t epoch) const {
    queue({Message::kRows, 0, 0, epoch, offset}, neighbour, bytes);
  }
  FERRY_DEVICE_FN void trace_rows(int neighbour, int64_t bytes) const {
    if (context_.traced()) cta_.accumulate(context_.trace.counters->sent[neighbour], bytes);
  }
  // Raises the neighbour's kDrained, with no payload.
  FERRY_DEVICE_FN void signal_drained(int neighbour, int stage, int64_t offset,
                                      uint64_t epoch) const {
    if (neighbour == net_.self()) {
      // Pairs with `wait` for kDrained in another CTA of this rank, which then overwrites the
      // chunk.
      return cta_.release(context_.peer, mailbox(neighbour).drained[stage], epoch);
    }
    queue({Message::kDrained, 0, static_cast<uint16_t>(stage), epoch, offset}, neighbour, 0);
  }
  // Sends every neighbour its post, and raises their kPosted, and their kCredit if `credit` is not
  // 0. With Context::doorbell, the stream then waits, with no kernel running, until all the
  // neighbours' posts have come and the proxy zeroes the doorbell.
  FERRY_DEVICE_FN void put_post(uint64_t sequence, uint64_t credit) const {
    const bool arm_doorbell = context_.doorbell;
    uint64_t& silent = net_.proxy_memory.doorbells().silent[context_.ticket];
    // Arming stores a value that is not 0, and that the watchdog can tell from the last
    // operation's. The release in `queue` orders it before the proxy's ringing, and the kernel's
    // end before the stream's wait.
    if (arm_doorbell) cta_.store_relaxed(context_.peer, silent, sequence << 1 | 1);
    queue({Message::kPost, 0, 0, sequence, static_cast<int64_t>(credit)}, 0, 0,
          arm_doorbell ? context_.ticket : -1);
  }
  // Raises every neighbour's kCredit.
  FERRY_DEVICE_FN void give_credit(uint64_t sequence) const {
    queue({Message::kCredit, 0, 0, sequence, 0}, 0, 0);
  }

  // Acquires signal >= value. If it is not there yet, the result is that of spin(its epoch), so the
  // caller decides how long to wait and what a timeout means.
  template <class Spin>
  [[nodiscard]] FERRY_DEVICE_FN bool wait(int neighbour, NetSignal signal, uint64_t value,
                                          Spin spin) const {
    uint64_t& awaited = epoch(neighbour, signal);
    return cta_.acquire(awaited) >= value || spin(awaited);
  }
  [[nodiscard]] FERRY_DEVICE_FN uint64_t& epoch(int neighbour, NetSignal signal) const {
    NetMailbox& from = mailbox(neighbour);
    return signal.kind == NetSignal::kPosted   ? from.posted
           : signal.kind == NetSignal::kCredit ? from.credit
           : signal.kind == NetSignal::kFilled ? from.filled[signal.stage].epoch
                                               : from.drained[signal.stage];
  }

 private:
  [[nodiscard]] FERRY_DEVICE_FN NetMailbox& mailbox(int neighbour) const {
    return net_.proxy_memory.net_mailbox(buffer_, neighbour);
  }

  FERRY_DEVICE_FN void queue(Message message, int neighbour, int64_t bytes,
                             int doorbell = -1) const {
    State& state = context_.control().state;
    const uint64_t number = cta_.accumulate(state.commands, 1) + 1;
    ProxyCommand& command = net_.proxy_memory.command(number);
    message.buffer = static_cast<uint16_t>(buffer_);
    command.message = message;
    command.bytes = bytes;
    command.neighbour = neighbour;
    command.doorbell = doorbell;
    command.generation = state.progress.generation;
    command.term = has_masks(cta_, context_) ? state.masks.term : 0;
    // Pairs with the acquire in Proxy::take_commands, and publishes the command and its payload.
    cta_.release(context_.peer, command.number, number);
    cta_.wake_proxy();
  }

  const Cta& cta_;
  const Context& context_;
  const NetMemory& net_;
  int buffer_;
};

}  // namespace ferry
