// The message of each Fault::Code. protocol/window.h says what each code's values mean.
#include "engine/ops/fault_text.h"

#include <iomanip>

#include "core/formats.h"
#include "core/tensor.h"
#include "engine/protocol/plan.h"

namespace ferry {
namespace {

std::string one_of(int64_t index, std::initializer_list<const char*> names) {
  return index >= 0 && index < std::ssize(names) ? names.begin()[index] : text(index);
}

std::string quantize_name(int64_t quantize) {
  if (const WireFormat* wire = find_wire_format(quantize)) return wire->name;
  return quantize == FERRY_QUANTIZE_NONE ? "None" : text(quantize);
}

std::string phrase(const Rules& rules) {
  return text(
      rules.by_mask ? text("routing by a mask with top-k ", rules.columns) : "routing by ids",
      rules.all_weights ? ", all_weights" : "", rules.by_last_slot ? ", order last_slot" : "",
      rules.block != 0 ? text(", block ", rules.block) : "");
}

// A field's value as a phrase that can follow "rank N has".
std::string phrase(int64_t field, int64_t value) {
  const auto dtype = static_cast<int32_t>(value);
  switch (field) {
    case Shape::kLayout:
      return text("layout ", one_of(value, {"expert", "rank", "masked"}));
    case Shape::kRules:
      return phrase(Rules::of(value)) +
             ((value & Shape::kFlagsOverflow) != 0 ? ", an overflow flag" : "") +
             (value >> 32 != 0 ? text(", at most ", value >> 32, " tokens a rank") : "");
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
      return text(value, " scales, or extra columns, a row");
    case Shape::kQuantize:
      return text("quantize ", quantize_name(value));
    case Shape::kScaleLayout:
      return text("scale_layout ", one_of(value, {"row", "column", "swizzled"}));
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
  return {FERRY_ERROR_USAGE,
          text("rank ", fault.rank, " has ", phrase(field, value), " but rank ", other, " has ",
               phrase(field, expected), "; this must be the same on every rank")};
}

// Lists ranks in runs, as "0-3, 5".
std::string runs_of(const std::vector<int>& ranks) {
  std::string all;
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    all += text(first > 0 ? ", " : "", ranks[first], last > first ? text("-", ranks[last]) : "");
  }
  return all;
}

std::string describe_liveness(const Node& node, int64_t rank) {
  if (rank < 0 || rank >= node.settings().ranks) return "";
  if (const int silent = node.status_pages().find_silent(static_cast<int>(rank)); silent >= 0) {
    return text(silent == rank ? "It" : text("It may be waiting for rank ", silent, ", which"),
                " has given no sign of life for ", std::fixed, std::setprecision(1),
                node.status_pages().of(silent).seconds_of_silence(),
                " s, so it is stopped or cut off. ");
  }
  const auto call = [&](int64_t of) {
    const uint64_t last = node.status_pages().of(of).last_call.load();
    if (last == 0) return std::string("none");
    return text("number ", last / StatusPage::kOps, ", a ", op_name(last % StatusPage::kOps));
  };
  return text("It is alive. Its latest call is ", call(rank), ", and this rank's is ",
              call(node.rank()), ". ");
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

std::string list_operations(const Fault& fault, const Node& node) {
  if (fault.code != Fault::kOutOfStep) return "";
  const int64_t sequence = fault.value[3];
  auto& report = *reinterpret_cast<Report*>(node.report()->data());
  if (std::atomic_ref(report.ops_listed).load() != static_cast<uint64_t>(sequence)) return "";
  std::string table = text(". In operation ", sequence, ":");
  for (const int op : {FERRY_OP_DISPATCH, FERRY_OP_COMBINE, FERRY_OP_CHECK}) {
    std::vector<int> ranks;
    for (int rank = 0; rank < node.settings().ranks; ++rank) {
      if (report.ops[rank] == op) ranks.push_back(rank);
    }
    if (ranks.empty()) continue;
    table += text("\n  ", std::left, std::setw(10), op_name(op),
                  ranks.size() > 1 ? "ranks " : "rank ", runs_of(ranks));
  }
  return table;
}

Error explain(const Fault& fault, const Node& node) {
  const auto [a, b, c, d] = fault.value;
  const auto blame = [&](ferry_status status, const auto&... parts) {
    return Error(status, text("rank ", fault.rank, parts...));
  };
  switch (fault.code) {
    case Fault::kRefused:
    case Fault::kAbandoned:
      return node.status_pages().read_error_text(fault.rank, a);
    case Fault::kBadExpert:
      if (c > kTooManyRoutes && c <= kTooManyRoutes + kMaxPhysicalExperts) {
        return blame(FERRY_ERROR_USAGE, " routes token ", a, " to ", c - kTooManyRoutes,
                     " experts, but the limit is ", b + 1, ". Raise max_routes, up to ", kMaxTopk);
      }
      return blame(FERRY_ERROR_USAGE, " has expert id ", c, " at token ", a, ", slot ", b,
                   ". Ids must be from 0 to ", d - 1, ", or -1 for an unused slot");
    case Fault::kTooManyRanks:
      return blame(FERRY_ERROR_USAGE, " sends token ", a, " to more than ", b,
                   " ranks, which is the limit for a mask with this top-k");
    case Fault::kNotDispatched:
      return blame(FERRY_ERROR_USAGE, " has expert id ", c, " at token ", a, ", slot ", b,
                   ", but its dispatch has no such row. Pass the ids of that dispatch, in any ",
                   "order, with -1 for those to leave out");
    case Fault::kUnflaggedDrop:
      return blame(FERRY_ERROR_USAGE,
                   " replayed a graph that cannot flag dropped slots, and expert ", c,
                   " now has no place. Capture the graph again");
    case Fault::kRecovering:
      return blame(FERRY_ERROR_PEER, " has called recover(), which every rank must call");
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
      return blame(FERRY_ERROR_USAGE,
                   " passed the plan of a dispatch that failed, or that awaits its receive half");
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
                   node.settings().timeout, " s here). ", describe_liveness(node, fault.rank),
                   "See its log, or raise timeout");
    case Fault::kNoSignal:
      return blame(FERRY_ERROR_USAGE, " got no signal for block ", b,
                   a >= 0 ? text(" of its local expert ", a) : "",
                   " in half of its timeout: the counter is ", c, ", but must reach ", d,
                   ". Start the producer first, and leave it SMs");
    case Fault::kCorrupt:
      return blame(FERRY_ERROR_CORRUPTION, " sent a row for token ", a, " of rank ", b,
                   " that failed its checksum on rank ", c, ", in operation ", d, " of job ",
                   std::hex, node.identity(),
                   ". Its result is void. Suspect the memory or the link between the two");
    case Fault::kLost:
      return blame(FERRY_ERROR_PEER, " has died or cannot be reached. See its log");
    case Fault::kLeftOut:
      return blame(FERRY_ERROR_LEFT_OUT,
                   " has been masked by the others, or has found no majority to go on with. To ",
                   "bring it back, unmask it on every rank, this one too, before the same call");
    case Fault::kMasked:
      return {
          FERRY_ERROR_PEER,
          text(fault.rank < 0 ? "a rank" : text("rank ", fault.rank), " is masked, and this call ",
               "needs every rank. Only small batches in the expert or masked layout, dispatched ",
               "without plan=, can do without one. For a decode batch, raise small_batch or ",
               "the window")};
    case Fault::kStoppedInCall:
      return blame(FERRY_ERROR_PEER, " is to be masked, but has stopped in the middle of a call, ",
                   "and could still overwrite rows here. End its process");
    case Fault::kPlanBeforeReturn:
      return blame(FERRY_ERROR_USAGE, " passed a plan from before it was unmasked. Dispatch again");
    case Fault::kOutOfStep:
      return blame(FERRY_ERROR_PEER, " is out of step: it is in ", op_name(a), " while rank ", b,
                   " is in ", op_name(c),
                   ". Every rank must make the same calls in the same order");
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
