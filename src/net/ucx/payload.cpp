// Fetches an active message's data, by a copy or by UCX's rendezvous.
#include "net/ucx/payload.h"

#include <cstring>
#include <utility>

namespace ferry::net::ucx {

HeldPayload::~HeldPayload() {
  // The transfer goes on, with nobody watching it.
  if (request_ != nullptr) session_.api().request_free(request_);
  if (data_ == nullptr) return;
  const LogCapture capture;
  session_.api().am_data_release(session_.worker(), data_);
  needs_progress_ = true;
}

void HeldPayload::fetch(std::byte* to) {
  require(data_ != nullptr, "a payload was fetched twice");
  const Library& api = session_.api();
  void* data = std::exchange(data_, nullptr);
  const RequestParams params = session_.describe({to, bytes_});
  if (!rendezvous_ && params.memory_type == MemoryType::kHost) {
    std::memcpy(to, data, bytes_);
    api.am_data_release(session_.worker(), data);
    status_ = Status::kOk;
    return;
  }
  const LogCapture capture;
  const Started started = api.am_recv_data_nbx(session_.worker(), data, to, bytes_, &params);
  status_ = status_of(started);
  if (status_ == Status::kInProgress) request_ = started;
  needs_progress_ = true;
}

Payload::State HeldPayload::state() {
  if (request_ != nullptr) {
    status_ = session_.api().request_check_status(request_);
    if (status_ != Status::kInProgress) {
      session_.api().request_free(std::exchange(request_, nullptr));
    }
  }
  if (status_ == Status::kInProgress) return State::kMoving;
  return status_ == Status::kOk ? State::kLanded : State::kFailed;
}

}  // namespace ferry::net::ucx
