// The link on UCX. A message is an active message, and its envelope is the header.
#pragma once

#include "net/ucx/session.h"

namespace ferry::net::ucx {

std::unique_ptr<Link> make_link(std::unique_ptr<Session> session, LinkTraits traits);

}  // namespace ferry::net::ucx
