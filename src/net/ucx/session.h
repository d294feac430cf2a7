// One UCX context, its one worker, and the memory that is registered with them.
#pragma once

#include <memory>

#include "core/error.h"
#include "core/link.h"
#include "net/ucx/library.h"
#include "net/ucx/log.h"
#include "net/ucx/report.h"
#include "net/ucx/settings.h"

namespace ferry::net::ucx {

class Session {
 public:
  // Over TCP, UCX would only imitate puts with messages, so a session has them only for RDMA.
  Session(const Library& library, const std::vector<Setting>& settings, bool puts);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  [[nodiscard]] const Library& api() const { return api_; }
  [[nodiscard]] Worker* worker() const { return worker_.get(); }
  [[nodiscard]] std::map<std::string, OpenPort> ports() const;
  [[nodiscard]] bool has_cuda() const;
  [[nodiscard]] std::vector<std::byte> address() const;
  [[nodiscard]] Endpoint* connect(int peer, const EndpointParams& params) const;
  [[nodiscard]] Transport transport(Endpoint* endpoint) const;

  void register_memory(std::span<std::byte> memory, MemoryType type);
  // Whether every port can reach this registered memory. UCX calls a registration a success even if
  // no NIC has taken it.
  [[nodiscard]] bool ports_reach(Bytes memory) const;
  void unregister_memory(Bytes memory);
  // Tells UCX what kind of memory this is and how it is registered, so that it asks nobody.
  [[nodiscard]] RequestParams describe(Bytes memory) const;
  // UCX's key to the registration that holds this memory. It is empty in a session without puts.
  [[nodiscard]] std::vector<std::byte> key_to(Bytes memory) const;

  // Runs `call`, which returns a Status. Throws "UCX cannot <doing>: <why>" unless that is kOk.
  template <class Call>
  void check(std::string_view doing, Call call) const {
    const LogCapture capture;
    const Status status = call();
    if (status == Status::kOk) return;
    blame_environment("UCX cannot ", doing, ": ", api_.status_string(status), capture.as_suffix());
  }

 private:
  struct Region {
    Bytes bytes;
    MemoryType type;
    Memory* memory;
  };

  const Library& api_;
  bool puts_;
  std::unique_ptr<Context, void (*)(Context*)> context_;
  std::unique_ptr<Worker, void (*)(Worker*)> worker_;
  std::vector<Region> regions_;
};

}  // namespace ferry::net::ucx
