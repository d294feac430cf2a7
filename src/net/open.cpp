#include "net/open.h"

#include "net/choice.h"
#include "net/ucx_library.h"
#include "net/ucx_open.h"

namespace ferry::net {

std::unique_ptr<Link> open_link(const LinkNeeds& needs) {
  ucx::load_verbs_of_ucx(!needs.gpu_bus_id.empty());
  return ucx::open(needs, choose(needs));
}

}  // namespace ferry::net
