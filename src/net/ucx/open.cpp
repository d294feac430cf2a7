// Starts a UCX session on RDMA, falls back to TCP where that is allowed, and says why.
#include "net/ucx/open.h"

#include "core/system.h"
#include "net/ucx/link.h"

namespace ferry::net::ucx {
namespace {

bool wants_gpu_memory(const LinkNeeds& needs, const Choice& choice) {
  const std::string wanted = env_var("FERRY_GPUDIRECT");
  require(wanted.empty() || wanted == "auto" || wanted == "0" || wanted == "1",
          "FERRY_GPUDIRECT is '", wanted, "', but must be auto, 1 or 0");
  if (needs.gpu_bus_id.empty() || wanted == "0") return false;
  return wanted == "1" || (!choice.rdma_port.empty() && choice.gpu_direct);
}

std::string why_no_rdma(const Library& ucx, const std::string& port) {
  if (!has_module(ucx.file, "ib")) {
    return text(ucx.version.name(), " in ", ucx.file.parent_path().string(),
                " was built without RDMA, so it cannot use ", port,
                ". Install the system's UCX (libucx0, or ucx and ucx-ib) or conda-forge's, and ",
                "set FERRY_UCX to its folder if Ferry does not find it");
  }
  if (const std::string overrides = path_overrides(); !overrides.empty()) {
    return text("with ", overrides, ", UCX has no RDMA transport. Unset that to use ", port);
  }
  return text(ucx.version.name(), " finds no RDMA transport on ", port,
              ". `ucx_info -d` lists what it can use, and UCX_LOG_LEVEL=debug says why");
}

// Throws the reason, with its remedy, unless the session has RDMA.
std::unique_ptr<Session> start_rdma(const Library& ucx, const Choice& choice, bool cuda) {
  std::unique_ptr<Session> session;
  try {
    session =
        std::make_unique<Session>(ucx, settings_for(choice, cuda, ucx.version), /*puts=*/true);
  } catch (const Error& error) {
    blame_environment(error.what(), "; ", why_no_rdma(ucx, choice.rdma_port));
  }
  if (!session->has_rdma()) blame_environment(why_no_rdma(ucx, choice.rdma_port));
  return session;
}

std::unique_ptr<Session> start_tcp(const Library& ucx, const Choice& choice, bool cuda) {
  try {
    return std::make_unique<Session>(ucx, settings_for(choice, cuda, ucx.version), /*puts=*/false);
  } catch (const Error& error) {
    const std::string overrides = path_overrides();
    blame_environment(error.what(), ". Check ", overrides.empty() ? "" : text(overrides, ", "),
                      "any other UCX_* variables, ",
                      "`ulimit -n`, and that FERRY_INTERFACE or Ferry's choice, ", choice.interface,
                      ", is listed by `ucx_info -d`");
  }
}

}  // namespace

std::unique_ptr<Link> open(const LinkNeeds& needs, Choice choice) {
  bool cuda = wants_gpu_memory(needs, choice);
  const Library& ucx = library({.rdma = !choice.rdma_port.empty(), .cuda = cuda});
  const bool rdma_required = choice.interface.empty();
  std::unique_ptr<Session> session;
  if (!choice.rdma_port.empty()) {
    try {
      session = start_rdma(ucx, choice, cuda);
    } catch (const Error& error) {
      if (rdma_required) {
        blame_environment("RDMA is required, by FERRY_TRANSPORT=rdma or ",
                          "for want of an IP interface, but ", error.what());
      }
      choice.fallback = error.what();
      choice.rdma_port.clear();
      cuda = wants_gpu_memory(needs, choice);
    }
  }
  if (session == nullptr) session = start_tcp(ucx, choice, cuda);
  LinkTraits traits{.library = ucx.version.name(),
                    .fallback = choice.fallback,
                    .rdma_required = rdma_required,
                    .gpu_memory = cuda && session->has_cuda()};
  if (cuda && !traits.gpu_memory) {
    log_info(text("GPU memory will not go to UCX directly: ", ucx.file.string(),
                  " has no working CUDA module, or UCX_TLS leaves out cuda_copy"));
  }
  return make_link(std::move(session), std::move(traits));
}

}  // namespace ferry::net::ucx
