/* A Spin model of the epochs and credits between a rank and a neighbour. Rows go one way.
 *
 * The sender and the receiver are the internode kernels of src/engine/kernels. Each operation takes
 * a buffer, whose ring its chunks go round. It may be rejected while its early chunks are in
 * flight. Once in a run either side may halt at any wait, after which both recover at a barrier.
 *
 * The link may start, land and report payloads in any order. Only the rules of
 * src/engine/proxy/ordered_link.cpp hold it back. Signals that go back have no payload, so those
 * rules make a queue of them.
 *
 * Each #ifdef breaks one rule. scripts/model-check requires Spin to find the fault.
 */
#define BUFFERS 2
#define STAGES 2
#define OPERATIONS 4
#define LONG (STAGES + 1)  /* Tiles of a large batch. A small one has one, sent before its post. */
#define TILES(op) (batch[(op) % BUFFERS] == large -> LONG : batch[(op) % BUFFERS] == small)

/* A region is where one payload lands. A buffer has one for each stage, and one for its post. */
#define REGIONS (STAGES + 1)
#define STAGE(op, tile) ((op) % BUFFERS * REGIONS + (tile) % STAGES)
#define POST(op) ((op) % BUFFERS * REGIONS + STAGES)
#define NOWHERE (BUFFERS * REGIONS)
#define EPOCH(op, tile) ((op) * LONG + (tile))
#define GARBAGE 255
#define QUEUE (BUFFERS * REGIONS * 2 + 1)

#ifdef CLEARED_EPOCHS
#define DRAINED(op, tile) ((tile) + 1)
#else
#define DRAINED(op, tile) EPOCH(op, tile)
#endif

mtype = { small, rejected, large, stage_credit, buffer_credit, barrier };

/* The sender's side. The outbox is left out: a stage holds what was last sent from it. */
byte drained[BUFFERS * REGIONS];
byte credit[BUFFERS];
byte receiver_halted;  /* The operation in which the receiver halted. */
mtype batch[BUFFERS];

/* The receiver's side. A region holds the epoch of the payload that last landed there. */
byte inbox[BUFFERS * REGIONS];
byte filled[BUFFERS * REGIONS];
byte reading = NOWHERE;
byte sender_halted;

bool may_give_up = true;

/* ---- The link ---- */

#define SENT 0
#define LANDING 1
#define LANDED 2
typedef Message {
  byte region;  /* NOWHERE for a barrier. */
  byte epoch;
  byte state;
  bool old  /* Its sender has recovered since, and no longer keeps its payload. */
};
Message queue[QUEUE + 1];  /* In the order of sending. */
byte length;
chan back = [QUEUE] of { mtype, byte, byte };

/* These are used within a d_step, and left as they were found, so they add no states. */
byte j = QUEUE;
bool vacant = true, allowed = true, idle = true, fresh = true;

inline raise(flag, to) {
  flag = (to > flag -> to : flag)
}

inline send(where, what) {
  d_step {
    for (j : 0 .. QUEUE - 1) {
      vacant = vacant &&
               (j >= length || queue[j].region != where || queue[j].state == LANDED || queue[j].old)
    }
    assert(vacant);  /* Or the outbox is overwritten while the link reads it. */
    queue[length].region = where;
    queue[length].epoch = what;
    queue[length].state = (where == NOWHERE -> LANDED : SENT);
    length++
  }
}

inline start(i) {
  for (j : 0 .. QUEUE - 1) {
#ifndef NO_ORDER
    allowed = allowed && !(j < i && queue[j].state == SENT);
#endif
#ifndef NO_OVERLAP_RULE
    allowed = allowed && !(j < i && queue[j].region == queue[i].region);
#endif
  }
  if
  :: allowed ->
     idle = reading != queue[i].region;
     assert(idle);  /* Or the inbox is overwritten while a kernel reads it. */
     inbox[queue[i].region] = GARBAGE;
     queue[i].state = LANDING
  :: else -> allowed = true
  fi
}

inline land(i) {
  inbox[queue[i].region] = (queue[i].old -> GARBAGE : queue[i].epoch);
  queue[i].state = LANDED
}

inline deliver(i) {
  if
  :: queue[i].region == NOWHERE -> sender_halted = queue[i].epoch
  :: else -> raise(filled[queue[i].region], queue[i].epoch)
  fi;
  for (j : i .. QUEUE - 1) {
    queue[j].region = queue[j + 1].region;
    queue[j].epoch = queue[j + 1].epoch;
    queue[j].state = queue[j + 1].state;
    queue[j].old = queue[j + 1].old
  }
  length--
}

#if defined(SIGNAL_BEFORE_DATA)
#define MAY_DELIVER(i) (i == 0 && queue[i].state != SENT)
#elif defined(NO_ORDER)
#define MAY_DELIVER(i) (queue[i].state == LANDED)
#else
#define MAY_DELIVER(i) (i == 0 && queue[i].state == LANDED)
#endif

/* One for each position in the queue, so that any message may move next. */
active [QUEUE] proctype carrier() {
end:
  do
  :: d_step { _pid < length && queue[_pid].state == SENT -> start(_pid) }
  :: d_step { _pid < length && queue[_pid].state == LANDING -> land(_pid) }
  :: d_step { _pid < length && MAY_DELIVER(_pid) -> deliver(_pid) }
  od
}

active proctype return_path() {
  byte index, value;
end:
  do
  :: d_step {
       back?stage_credit, index, value -> raise(drained[index], value); index = 0; value = 0
     }
  :: d_step {
       back?buffer_credit, index, value -> raise(credit[index], value); index = 0; value = 0
     }
  :: back?barrier, _, receiver_halted
  od
}

/* ---- The kernels ---- */

/* A rank that waits halts if its neighbour has, and may at any time for a reason of its own.
 * What it does between two waits is atomic here: nobody could tell that from its waking later. */
inline await(condition, neighbour_halted) {
  if
  :: condition
  :: neighbour_halted != 0 -> goto recover
  :: may_give_up -> may_give_up = false; goto recover
  fi
}

inline end_sending() {
#ifdef CLEARED_EPOCHS
  d_step { drained[STAGE(op, 0)] = 0; drained[STAGE(op, 1)] = 0 };
#endif
  tile = 0
}

active proctype sender() {
  byte op = 1, tile;
  if
  :: may_give_up = false  /* Or a recovery would get every run out of its first deadlock. */
  :: skip
  fi;
next:
  do
  :: atomic {
       op <= OPERATIONS && tile == 0 ->
#ifndef NO_BUFFER_CREDIT
       await(credit[op % BUFFERS] + BUFFERS >= op, receiver_halted);
#endif
       if
       :: batch[op % BUFFERS] = small
       :: batch[op % BUFFERS] = rejected
       :: batch[op % BUFFERS] = large
       fi;
       if
       :: batch[op % BUFFERS] == large ->
          send(POST(op), op);
          send(STAGE(op, 0), EPOCH(op, 0));
          tile = 1
       :: else ->
          send(STAGE(op, 0), EPOCH(op, 0));
          send(POST(op), op);
          end_sending();
          op++
       fi
     }
  :: atomic {
       tile > 0 ->
       await(tile < STAGES || drained[STAGE(op, tile)] >= DRAINED(op, tile - STAGES),
             receiver_halted);
       send(STAGE(op, tile), EPOCH(op, tile));
       tile++;
       if
       :: tile == LONG -> end_sending(); op++
       :: else
       fi
     }
  :: op > OPERATIONS -> break
  od;
end:
  receiver_halted != 0;
recover:
  atomic { end_sending(); send(NOWHERE, op) }
  d_step {
    receiver_halted != 0 ->
    raise(op, receiver_halted);
    for (j : 0 .. BUFFERS - 1) { raise(credit[j], op) }
    for (j : 0 .. QUEUE - 1) { queue[j].old = j < length }
    receiver_halted = 0;
    op++
  }
  goto next
}

/* The link may move while the region is being read. */
inline read(from, expected) {
  atomic { await(filled[from] >= expected, sender_halted); reading = from }
  d_step {
    fresh = inbox[from] == expected;
    assert(fresh);  /* Or what a kernel accepts is stale, or has not all landed. */
    reading = NOWHERE
  }
}

active proctype receiver() {
  byte op = 1, tile;
next:
  do
  :: op <= OPERATIONS ->
     read(POST(op), op);
     do
     :: tile < TILES(op) ->
        read(STAGE(op, tile), EPOCH(op, tile));
        atomic {
          if
          :: tile + STAGES < TILES(op) -> back!stage_credit, STAGE(op, tile), DRAINED(op, tile)
          :: else
          fi;
          tile++
        }
     :: atomic {
          tile >= TILES(op) ->
          if
#ifdef NO_CREDIT_ON_REJECTION
          :: tile == 0
#endif
          :: back!buffer_credit, op % BUFFERS, op
          fi;
          tile = 0;
          op++;
          break
        }
     od
  :: else -> break
  od;
end:
  sender_halted != 0;
recover:
  atomic { tile = 0; back!barrier, 0, op }
  d_step { sender_halted != 0 -> raise(op, sender_halted); sender_halted = 0; op++ }
  goto next
}
