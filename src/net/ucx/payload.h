// The body of an active message: bytes that UCX holds, or the sender's offer of them.
#pragma once

#include "net/ucx/session.h"

namespace ferry::net::ucx {

class HeldPayload final : public Payload {
 public:
  // `needs_progress` is set whenever this object gives the worker something to do.
  HeldPayload(const Session& session, bool& needs_progress, void* data, size_t bytes,
              bool rendezvous)
      : session_(session),
        needs_progress_(needs_progress),
        data_(data),
        bytes_(bytes),
        rendezvous_(rendezvous) {}
  HeldPayload(const HeldPayload&) = delete;
  HeldPayload& operator=(const HeldPayload&) = delete;
  ~HeldPayload() override;

  [[nodiscard]] size_t bytes() const override { return bytes_; }
  void fetch(std::byte* to) override;
  [[nodiscard]] State state() override;

 private:
  const Session& session_;
  bool& needs_progress_;
  void* data_;  // Null once fetched.
  size_t bytes_;
  bool rendezvous_;
  void* request_ = nullptr;
  Status status_ = Status::kInProgress;
};

}  // namespace ferry::net::ucx
