// The way into the link between nodes. Nothing is probed or loaded before one of these is called.
//
// UCX is the only transport, and carries both RDMA and TCP. core/link.h says how to add another.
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
