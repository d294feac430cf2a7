// The header with which every rank opens an operation, and the faults that it can carry.
#pragma once

#include <cstdint>

namespace ferry {

// Why an operation failed. The comment beside a code lists what `value` holds, and
// ops/fault_text.cpp turns that into the message.
struct Fault {
  enum Code : int64_t {
    kNone,
    kRefused,         // index of the rank's error text
    kBadExpert,       // token, slot, id, number of experts
    kMismatch,        // field, the rank's value, another rank, that rank's value
    kCapacity,        // rows, capacity, local expert or -1
    kTooManyRows,     // rows
    kDeadPlan,        //
    kPlacementWidth,  // the operation's, the table's
    kLate,            // the rank that waited
    kLostTicket,      //
    kInterrupted,     //
    kClosed,          //
    kAbandoned,       // index of the rank's error text
    kOutOfBounds,     // value, limit
    kCorrupt,         // token, its owner, the rank that checked it, the sequence number
    kLost,            //
    kOutOfStep,       // its operation, another rank, that rank's operation, the sequence number
    kTooManyRanks,    // token, limit
    kNotDispatched,   // token, slot, id
    kUnflaggedDrop,   // token, slot, id
    kRecovering,      //
    // No error: a dispatch overflowed and flags that, or all ranks have passed the plan of one.
    kOverflowed,
    kNoSignal,          // local expert or -1, block, its counter, the threshold
    kLeftOut,           //
    kMasked,            // The rank is -1 if it is not known which.
    kStoppedInCall,     //
    kPlanBeforeReturn,  //
  };
  int64_t code;
  int64_t rank;  // The culprit.
  int64_t value[4];
  int64_t op;  // The kind of operation, filled in when a rank halts.
};

// What must be equal on all ranks for an operation to go ahead.
struct Shape {
  enum Field : int {
    kOp,
    kLayout,
    kRules,  // Rules::code(), with kFlagsOverflow, and ferry_rules::max_tokens from bit 32.
    kTopk,
    kExperts,
    kDtype,
    kHidden,
    kScaleDtype,
    kScales,
    kQuantize,
    kScaleLayout,
    kAlignment,
    kWeighted,
    kPlan,       // The id of the plan that is being reused, or 0 for new routing.
    kPlacement,  // The placement table's hash.
    kExpertsPerRank,
    kFields
  };
  static constexpr int64_t kFlagsOverflow = 8;
  int64_t field[kFields];
};

// Rows in a rank's heap. The offset is negative when they lie elsewhere.
struct HeapRows {
  int64_t offset;
  int64_t pitch;
  int64_t rows;
};

// What a rank tells every other at the start of an operation.
struct Header {
  Shape shape;
  int64_t tokens;
  int64_t capacity;  // Negative for none.
  int64_t small;     // Dispatch: the batch is small, and its rows were sent with this header.
  // This rank's host is waiting for the result. An error halts the group unless that holds on all
  // ranks.
  int64_t host_waits;
  int64_t channels;  // How many CTAs this rank offers for rounds. The fewest in a node decides.
  // Dispatch of a small batch between nodes: the most rows that this rank's tokens have on one
  // node.
  int64_t most_on_a_node;
  HeapRows zero_copy;  // Where the input lies, if peers may read it there.
  Fault fault;
};
inline constexpr int kHeaderWords = sizeof(Header) / sizeof(int64_t);

}  // namespace ferry
