// A link on which nothing happens until its owner says so.
#pragma once

#include <algorithm>
#include <map>
#include <optional>

#include "core/error.h"
#include "core/link.h"

namespace ferry::test {

// The test's view of a payload, which outlives the Payload that the link hands out.
struct ScriptedPayload {
  size_t bytes;
  bool fetched = false;
  bool destroyed = false;
  std::byte* to = nullptr;
  Payload::State state = Payload::State::kMoving;

  [[nodiscard]] bool moving() const {
    return fetched && !destroyed && state == Payload::State::kMoving;
  }
  void land(std::byte filling) {
    std::fill_n(to, bytes, filling);
    state = Payload::State::kLanded;
  }
};

class ScriptedLink final : public Link {
 public:
  struct Sent {
    int peer;
    std::vector<std::byte> envelope;
    bool to_gpu = false;
    std::optional<size_t> put_at;  // The offset, if the payload was put.
  };
  std::vector<Sent> sent;
  std::map<int, std::vector<std::byte>> keys;  // By peer. It puts only to those that have one.

  // The next `progress` reports these.
  void arrive(Bytes envelope, const std::shared_ptr<ScriptedPayload>& payload = nullptr) {
    arrivals_.push_back({{envelope.begin(), envelope.end()}, payload});
  }
  void lose(int peer) { losses_.push_back(peer); }

  bool progress(Listener& listener) override {
    const bool any = !arrivals_.empty() || !losses_.empty();
    for (const auto& [envelope, payload] : arrivals_) {
      listener.on_message(envelope, payload ? std::make_unique<Handle>(payload) : nullptr);
    }
    for (const int peer : losses_) listener.on_lost(peer, "as scripted");
    arrivals_.clear();
    losses_.clear();
    return any;
  }
  void send(int peer, Bytes envelope, Bytes /*payload*/) override {
    sent.push_back({peer, {envelope.begin(), envelope.end()}});
  }
  void send_to_gpu(int peer, Bytes envelope, Bytes payload) override {
    send(peer, envelope, payload);
    sent.back().to_gpu = true;
  }
  void attach(int peer, Bytes key) override {
    require(keys.try_emplace(peer, key.begin(), key.end()).second, "its key makes no sense");
  }
  bool put(int peer, Bytes envelope, Bytes payload, size_t offset) override {
    if (!keys.contains(peer)) return false;
    send(peer, envelope, payload);
    sent.back().put_at = offset;
    return true;
  }

  [[nodiscard]] const LinkTraits& traits() const override { return traits_; }
  bool register_memory(std::span<std::byte> /*memory*/, bool /*on_gpu*/) override { return true; }
  [[nodiscard]] std::vector<std::byte> address() const override { return {}; }
  void connect(int /*peer*/, Bytes /*address*/) override {}
  [[nodiscard]] Transport transport(int /*peer*/) const override { return {}; }
  void sleep(std::chrono::microseconds /*longest*/) override {}
  void wake() override {}

 private:
  struct Arrival {
    std::vector<std::byte> envelope;
    std::shared_ptr<ScriptedPayload> payload;
  };
  class Handle final : public Payload {
   public:
    explicit Handle(std::shared_ptr<ScriptedPayload> payload) : payload_(std::move(payload)) {}
    ~Handle() override { payload_->destroyed = true; }
    [[nodiscard]] size_t bytes() const override { return payload_->bytes; }
    [[nodiscard]] State state() override { return payload_->state; }
    void fetch(std::byte* to) override {
      payload_->fetched = true;
      payload_->to = to;
    }

   private:
    std::shared_ptr<ScriptedPayload> payload_;
  };

  LinkTraits traits_;
  std::vector<Arrival> arrivals_;
  std::vector<int> losses_;
};

}  // namespace ferry::test
