// The way into the link between nodes. Nothing is probed or loaded before one of these is called.
//
// Transports are registered in `open_link`, in net/open.cpp. UCX is the only one, and carries both
// RDMA and TCP. To add another, implement the Link of core/link.h in a folder beside net/ucx, and
// return it from `open_link` where it should be used. Give `dry_run_link` the same branch, so that
// `ferry-ep doctor` reports what a job would do. If users are to ask for it by FERRY_TRANSPORT, add
// its name to `choose`, in net/probe/choice.cpp, which reads that variable.
#pragma once

#include "core/link.h"
#include "net/probe/choice.h"

namespace ferry::net {

// Chooses a path, loads UCX and starts it on that path.
std::unique_ptr<Link> open_link(const LinkNeeds& needs);

// What came of the steps of `open_link`.
struct DryRun {
  Choice choice;             // The choice, as it stands once UCX has started.
  std::string refused_port;  // The RDMA port that was chosen, if UCX cannot use it.
  std::filesystem::path ucx;
  bool gpu_memory = false;  // As in LinkTraits.
  // The message that `open_link` would throw, and the step that failed: "settings", "choice" or
  // "ucx".
  std::string failure;
  const char* failed_at = "";
};

// Takes the steps of `open_link`, and closes the link again. Under any `root` but "/" it only
// chooses.
DryRun dry_run_link(const LinkNeeds& needs, const std::filesystem::path& root,
                    std::chrono::milliseconds timeout);

// Loads the libibverbs that `open_link` would, so that a probe of the devices sees what it would.
void prepare_verbs();

}  // namespace ferry::net
