#include "engine/faults.h"

#include "core/tensor.h"

namespace ferry {
namespace {

std::string one_of(int64_t index, std::initializer_list<const char*> names) {
  return index >= 0 && index < std::ssize(names) ? names.begin()[index] : text(index);
}

// A field's value as a phrase that can follow "rank N has".
std::string phrase(int64_t field, int64_t value) {
  const auto dtype = static_cast<int32_t>(value);
  switch (field) {
    case Shape::kLayout:
      return text("layout ", one_of(value, {"expert", "rank", "masked"}));
    case Shape::kTopk:
      return text("top-k ", value);
    case Shape::kExperts:
      return text("num_experts ", value);
    case Shape::kDtype:
      return text("x of dtype ", dtype_name(dtype));
    case Shape::kHidden:
      return text("hidden size ", value);
    case Shape::kScaleDtype:
      return value == 0 ? "no scales" : text("scales of dtype ", dtype_name(dtype));
    case Shape::kScales:
      return text(value, " scales a row");
    case Shape::kQuantize:
      return text("quantize ", one_of(value, {"None", "fp8", "fp8_pow2", "fp8_ue8m0"}));
    case Shape::kScaleLayout:
      return text("scale_layout ", one_of(value, {"row", "column"}));
    case Shape::kAlignment:
      return text("alignment ", value);
    case Shape::kWeighted:
      return value != 0 ? "weights (weighted)" : "no weights (not weighted)";
    case Shape::kPlan:
      return value == 0 ? "new routing" : text("the plan of dispatch ", std::hex, value);
    case Shape::kPlacement:
      return value == 0 ? "the default placement" : text("placement table ", std::hex, value);
    default:
      return text(value, " experts a rank");
  }
}

Error explain_mismatch(const Fault& fault) {
  const auto [field, value, other, expected] = fault.value;
  if (field == Shape::kOp) {
    return {FERRY_ERROR_PEER,
            text("rank ", fault.rank, " is out of step: it is in ", op_name(value), " while rank ",
                 other, " is in ", op_name(expected),
                 ". Every rank must make the same calls in the same order")};
  }
  return {FERRY_ERROR_USAGE,
          text("rank ", fault.rank, " has ", phrase(field, value), " but rank ", other, " has ",
               phrase(field, expected), "; this must be the same on every rank")};
}

}  // namespace

const char* op_name(int64_t op) {
  switch (op) {
    case FERRY_OP_DISPATCH:
      return "dispatch";
    case FERRY_OP_COMBINE:
      return "combine";
    case FERRY_OP_CHECK:
      return "check";
    default:
      return "close";
  }
}

Error explain(const Fault& fault, const Node& node) {
  const auto [a, b, c, d] = fault.value;
  const auto blame = [&](ferry_status status, const auto&... parts) {
    return Error(status, text("rank ", fault.rank, parts...));
  };
  switch (fault.code) {
    case Fault::kRefused:
    case Fault::kAbandoned:
      return node.bulletins().read_note(fault.rank, a);
    case Fault::kBadExpert:
      return blame(FERRY_ERROR_USAGE, " has expert id ", c, " at token ", a, ", slot ", b,
                   ". Ids must be from 0 to ", d - 1, ", or -1 for an unused slot");
    case Fault::kMismatch:
      return explain_mismatch(fault);
    case Fault::kCapacity:
      return blame(FERRY_ERROR_USAGE, " needs ", a, " rows",
                   c >= 0 ? text(" for its local expert ", c) : "", ", but its capacity is ", b,
                   ". Raise capacity: no token is ever dropped");
    case Fault::kTooManyRows:
      return blame(FERRY_ERROR_USAGE, " would receive at least ", a, " rows, but the limit is ",
                   kMaxRows, ". Split the batch");
    case Fault::kDeadPlan:
      return blame(FERRY_ERROR_USAGE, " passed the plan of a dispatch that failed. Dispatch again");
    case Fault::kPlacementWidth:
      return blame(FERRY_ERROR_USAGE, " replayed a graph made for ", a,
                   " places on it, but the placement now gives it ", b,
                   ". Capture the graph again");
    case Fault::kLostTicket:
      return blame(
          FERRY_ERROR_USAGE, " ran a receive half whose send half is not the one in flight. ",
          "Capture both halves in one graph, or replay their graphs in the order of capture");
    case Fault::kLate:
      return blame(FERRY_ERROR_PEER, " is late: rank ", a, " waited for it until its timeout (",
                   node.settings().timeout, " s here). See its log, or raise timeout");
    case Fault::kUnreachable:
      return blame(FERRY_ERROR_PEER, " cannot be reached: its connection to rank ", a,
                   " broke. Its process has died, or the network has failed; see its log");
    case Fault::kInterrupted:
      return blame(fault.rank == node.rank() ? FERRY_ERROR_INTERRUPTED : FERRY_ERROR_PEER,
                   " was interrupted while it waited");
    case Fault::kClosed:
      return blame(FERRY_ERROR_PEER, " has closed its communicator. Make a new one on every rank");
    default:
      return blame(FERRY_ERROR_CORRUPTION, " supplied the index or size ", a,
                   " where the limit is ", b,
                   ". A plan's memory or the window has been overwritten");
  }
}

}  // namespace ferry
