// Chooses the transport between nodes, and opens it. This is where transports are registered.
#include "net/open.h"

#include <utility>

#include "core/error.h"
#include "net/ucx/library.h"
#include "net/ucx/open.h"

namespace ferry::net {

std::unique_ptr<Link> open_link(const LinkNeeds& needs) {
  ucx::load_verbs_of_ucx(!needs.gpu_bus_id.empty());
  return ucx::open(needs, choose(needs));
}

DryRun dry_run_link(const LinkNeeds& needs, const std::filesystem::path& root,
                    std::chrono::milliseconds timeout) {
  DryRun done;
  const char* step = "ucx";
  try {
    if (root == "/") ucx::load_verbs_of_ucx(!needs.gpu_bus_id.empty());
    step = "choice";
    done.choice = choose(needs, root, timeout);
    if (root != "/") return done;
    step = "ucx";
    const LinkTraits traits = ucx::open(needs, done.choice)->traits();
    done.ucx = ucx::library({}).file;
    done.gpu_memory = traits.gpu_memory;
    done.choice.fallback = traits.fallback;
    if (!traits.fallback.empty()) done.refused_port = std::exchange(done.choice.rdma_port, "");
  } catch (const Error& error) {
    done.choice = {};
    done.failure = error.what();
    done.failed_at = error.status() == FERRY_ERROR_USAGE ? "settings" : step;
  }
  return done;
}

void prepare_verbs() {
  try {
    ucx::load_verbs_of_ucx(/*cuda=*/false);
  } catch (const Error&) {
    // FERRY_UCX is bad, which a dry run reports. The system's library still shows the devices.
  }
}

}  // namespace ferry::net
