// What Ferry changes in UCX's configuration, and why.
#pragma once

#include <string>
#include <vector>

#include "net/probe/choice.h"
#include "net/ucx/search.h"

namespace ferry::net::ucx {

struct Setting {
  std::string name;  // As ucp_config_modify takes it.
  std::string value;
};

// Leaves out every setting for which the user has set UCX's own variable.
std::vector<Setting> settings_for(const Choice& choice, bool cuda, const Version& version);

// As "UCX_TLS=tcp": those of the user's variables that decide the path in Ferry's place.
std::string path_overrides();

}  // namespace ferry::net::ucx
