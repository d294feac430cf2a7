/* The epochs and credits between a rank and one neighbour, for rows that go one way.
 *
 * The sender and the receiver are the kernels of src/engine/schedule/across. Each operation takes a
 * slot, whose ring its chunks go round. It may be rejected while its early chunks are in flight,
 * and once in a run either side may give up at any wait, after which both recover.
 *
 * The link may start, land and report payloads in any order. What holds it back are the rules of
 * src/engine/proxy/ordered_link.cpp. Signals that go back have no payload, so those rules make a
 * queue of them.
 *
 * Each #ifdef breaks one rule. scripts/model-check requires Spin to find the fault.
 */
#define SLOTS 2
#define STAGES 2
#define OPERATIONS 4
#define LONG (STAGES + 1)  /* Tiles of a large batch. A small one has one, sent before its post. */
#define TILES(op) (batch[(op) % SLOTS] == large -> LONG : batch[(op) % SLOTS] == small)

/* A slot's places are its stages, and then its manifest. */
#define PLACES (STAGES + 1)
#define STAGE(op, tile) ((op) % SLOTS * PLACES + (tile) % STAGES)
#define MANIFEST(op) ((op) % SLOTS * PLACES + STAGES)
#define NOWHERE (SLOTS * PLACES)
#define EPOCH(op, tile) ((op) * LONG + (tile))
#define GARBAGE 255
#define QUEUE (SLOTS * PLACES * 2 + 1)

#ifdef CLEARED_EPOCHS
#define DRAINED(op, tile) ((tile) + 1)
#else
#define DRAINED(op, tile) EPOCH(op, tile)
#endif

mtype = { small, rejected, large, stage_credit, slot_credit, meeting };

/* The sender's side. Its outbox is left out: a stage holds what was last sent from it. */
byte drained[SLOTS * PLACES];
byte credit[SLOTS];
byte receiver_met;  /* The operation in which the receiver gave up. */
mtype batch[SLOTS];

/* The receiver's side. A place holds the epoch of the payload that last landed there. */
byte inbox[SLOTS * PLACES];
byte filled[SLOTS * PLACES];
byte reading = NOWHERE;
byte sender_met;

bool may_give_up = true;

/* ---- The link ---- */

#define SENT 0
#define LANDING 1
#define LANDED 2
typedef Message {
  byte place;  /* NOWHERE for a meeting. */
  byte epoch;
  byte phase;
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
               (j >= length || queue[j].place != where || queue[j].phase == LANDED || queue[j].old)
    }
    assert(vacant);  /* Or the outbox is overwritten while the link reads it. */
    queue[length].place = where;
    queue[length].epoch = what;
    queue[length].phase = (where == NOWHERE -> LANDED : SENT);
    length++
  }
}

inline start(i) {
  for (j : 0 .. QUEUE - 1) {
#ifndef NO_ORDER
    allowed = allowed && !(j < i && queue[j].phase == SENT);
#endif
#ifndef NO_OVERLAP_RULE
    allowed = allowed && !(j < i && queue[j].place == queue[i].place);
#endif
  }
  if
  :: allowed ->
     idle = reading != queue[i].place;
     assert(idle);  /* Or the inbox is overwritten while a kernel reads it. */
     inbox[queue[i].place] = GARBAGE;
     queue[i].phase = LANDING
  :: else -> allowed = true
  fi
}

inline land(i) {
  inbox[queue[i].place] = (queue[i].old -> GARBAGE : queue[i].epoch);
  queue[i].phase = LANDED
}

inline deliver(i) {
  if
  :: queue[i].place == NOWHERE -> sender_met = queue[i].epoch
  :: else -> raise(filled[queue[i].place], queue[i].epoch)
  fi;
  for (j : i .. QUEUE - 1) {
    queue[j].place = queue[j + 1].place;
    queue[j].epoch = queue[j + 1].epoch;
    queue[j].phase = queue[j + 1].phase;
    queue[j].old = queue[j + 1].old
  }
  length--
}

#if defined(SIGNAL_BEFORE_DATA)
#define MAY_DELIVER(i) (i == 0 && queue[i].phase != SENT)
#elif defined(NO_ORDER)
#define MAY_DELIVER(i) (queue[i].phase == LANDED)
#else
#define MAY_DELIVER(i) (i == 0 && queue[i].phase == LANDED)
#endif

/* One for each position in the queue, so that any message may move next. */
active [QUEUE] proctype carrier() {
end:
  do
  :: d_step { _pid < length && queue[_pid].phase == SENT -> start(_pid) }
  :: d_step { _pid < length && queue[_pid].phase == LANDING -> land(_pid) }
  :: d_step { _pid < length && MAY_DELIVER(_pid) -> deliver(_pid) }
  od
}

active proctype return_path() {
  byte index, value;
end:
  do
  :: d_step { back?stage_credit, index, value -> raise(drained[index], value); index = 0; value = 0 }
  :: d_step { back?slot_credit, index, value -> raise(credit[index], value); index = 0; value = 0 }
  :: back?meeting, _, receiver_met
  od
}

/* ---- The kernels ---- */

/* A rank that waits gives up if its neighbour has, and may at any time for a reason of its own.
 * What it does between two waits is atomic here: nobody could tell that from its waking later. */
inline await(condition, neighbour_met) {
  if
  :: condition
  :: neighbour_met != 0 -> goto recover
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
#ifndef NO_SLOT_CREDIT
       await(credit[op % SLOTS] + SLOTS >= op, receiver_met);
#endif
       if
       :: batch[op % SLOTS] = small
       :: batch[op % SLOTS] = rejected
       :: batch[op % SLOTS] = large
       fi;
       if
       :: batch[op % SLOTS] == large ->
          send(MANIFEST(op), op);
          send(STAGE(op, 0), EPOCH(op, 0));
          tile = 1
       :: else ->
          send(STAGE(op, 0), EPOCH(op, 0));
          send(MANIFEST(op), op);
          end_sending();
          op++
       fi
     }
  :: atomic {
       tile > 0 ->
       await(tile < STAGES || drained[STAGE(op, tile)] >= DRAINED(op, tile - STAGES), receiver_met);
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
  receiver_met != 0;
recover:
  atomic { end_sending(); send(NOWHERE, op) }
  d_step {
    receiver_met != 0 ->
    raise(op, receiver_met);
    for (j : 0 .. SLOTS - 1) { raise(credit[j], op) }
    for (j : 0 .. QUEUE - 1) { queue[j].old = j < length }
    receiver_met = 0;
    op++
  }
  goto next
}

/* The link may move while the place is being read. */
inline read(from, expected) {
  atomic { await(filled[from] >= expected, sender_met); reading = from }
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
     read(MANIFEST(op), op);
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
          :: back!slot_credit, op % SLOTS, op
          fi;
          tile = 0;
          op++;
          break
        }
     od
  :: else -> break
  od;
end:
  sender_met != 0;
recover:
  atomic { tile = 0; back!meeting, 0, op }
  d_step { sender_met != 0 -> raise(op, sender_met); sender_met = 0; op++ }
  goto next
}
