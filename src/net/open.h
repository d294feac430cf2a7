// The way into the link between nodes. Nothing is probed or loaded before one of these is called.
#pragma once

#include "core/link.h"
#include "net/probe/choice.h"

namespace ferry::net {

// Chooses a path, loads UCX and starts it on that path.
std::unique_ptr<Link> open_link(const LinkNeeds& needs);

// What came of the steps of `open_link`.
struct DryRun {
  Choice choice;             // As it stands once UCX has started.
  std::string refused_port;  // Was chosen, but UCX cannot use it.
  std::filesystem::path ucx;
  bool gpu_memory = false;  // As in LinkTraits.
  // What `open_link` would throw, and at what: "settings", "choice" or "ucx".
  std::string failure;
  const char* failed_at = "";
};

// Takes those steps, and closes the link. Away from the real root it only chooses.
DryRun dry_run_link(const LinkNeeds& needs, const std::filesystem::path& root,
                    std::chrono::milliseconds timeout);

// Loads the libibverbs that `open_link` would, so that a probe of the devices sees what it would.
void prepare_verbs();

}  // namespace ferry::net
