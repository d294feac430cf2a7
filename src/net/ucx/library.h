// UCX, loaded on first use and never unloaded. Ferry does not link to it.
#pragma once

#include "net/ucx/abi.h"
#include "net/ucx/search.h"

namespace ferry::net::ucx {

inline constexpr Version kOldest{1, 13, 0};

struct Library : Api {
  Version version;
  std::filesystem::path file;
};

// A process can hold only one UCX, so the modules that the first successful call wants decide
// which. Throws, with what was tried and what to install, if there is none.
const Library& library(WantedModules wanted);

// Some builds of UCX bring their own libibverbs, and the first one to load serves the whole
// process. This loads that of the UCX that would carry RDMA, if the machine has RDMA devices.
void load_verbs_of_ucx(bool cuda);

// What `library` does the first time.
Library load_library(const std::vector<SearchPath>& search_paths, WantedModules wanted);

}  // namespace ferry::net::ucx
