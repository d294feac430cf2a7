/* A Spin model of what shares a box between a rank and a neighbour: posts, second messages and
 * chunks, some of which are put. ring.pml has the laps of a large batch. Rows go one way.
 *
 * A box has a head, where the post lies, and a body, which is both the rest of a small batch's
 * message and the ring. The receiver's own posts come back, and carry its credits and its
 * acknowledgements. Each side runs the two halves of its operations in any order that
 * max_in_flight allows. Once in a run either may halt, after which both recover at a barrier.
 *
 * A put may land at any time after it is sent, and its envelope follows it. Only the sender's rule
 * in OrderedLink::send_to_box holds it back. The receiver starts every other payload.
 *
 * Each #ifdef breaks one rule. scripts/model-check requires Spin to find the fault.
 */

/* Two operations in flight have too many states, unless nobody halts, all is put that may be,
 * and only the first, whose box is used again, has a second payload. */
#ifndef IN_FLIGHT
#define IN_FLIGHT 1
#endif
#define EVERY_CASE (IN_FLIGHT == 1)
#define BUFFERS (IN_FLIGHT + 1)
#define OPERATIONS 4
#define QUEUE 7

/* The parts of a box, as bits. */
#define HEAD 1
#define BODY 2
#define BOX(op) ((op) % BUFFERS)
#define PART(op, part) (BOX(op) * 2 + (part) - 1)
#define GARBAGE 255

/* What follows an operation's post:
 *   whole      nothing, since the post has the rows
 *   late       a second message, from the sender's receive half
 *   large      a chunk, likewise, which is never put
 *   rejected   a second message that nobody waits for
 */
mtype = { whole, late, large, rejected };

/* The sender's side. */
mtype batch[BUFFERS];
byte credit[BUFFERS];
byte unconfirmed[BUFFERS * 2];  /* For each part, the number of its last payload, or 0. */
byte receiver_posted;
byte receiver_halted;  /* The next operation of the receiver, once it has halted. */
byte sent;             /* The last number that a message has taken. */
bool troubled;         /* There has been a rejection or a recovery. */

/* The receiver's side. A part holds the operation whose payload last landed there. */
byte inbox[BUFFERS * 2];
byte reading;  /* A bit for each part of each box. */
byte posted, filled[BUFFERS];
byte delivered;
byte sender_halted;

bool may_give_up = true;

/* ---- The link ---- */

#define SENT 0
#define LANDING 1
#define LANDED 2
typedef Message {
  byte operation;
  byte parts;  /* 0 for a barrier. */
  byte number;
  byte state;
  bool put
};
Message queue[QUEUE + 1];  /* In the order of sending. */
byte length;
/* The post, the credit, the barrier and the acknowledgement, each 0 if there is none. */
chan back = [QUEUE] of { byte, byte, byte, byte };

/* These are used within a d_step, and left as they were found, so they add no states. */
byte j;
bool allowed = true, idle = true, fresh = true, quick = true;

#define BITS(i) (queue[i].parts << (2 * BOX(queue[i].operation)))

inline raise(flag, to) {
  flag = (to > flag -> to : flag)
}

inline append(op, where, is_put) {
  assert(length < QUEUE);
  queue[length].operation = op;
  queue[length].parts = where;
  sent++;
  queue[length].number = sent;
  queue[length].state = (where == 0 -> LANDED : SENT);
  queue[length].put = is_put;
  length++
}

#define CONFIRMED(op, where, part) (((where) & (part)) == 0 || unconfirmed[PART(op, part)] == 0)
#ifdef PUT_OVER_UNCONFIRMED
#define MAY_PUT(op, where) true
#else
#define MAY_PUT(op, where) (CONFIRMED(op, where, HEAD) && CONFIRMED(op, where, BODY))
#endif

inline track(op, where) {
  unconfirmed[PART(op, HEAD)] = (where & HEAD -> sent : unconfirmed[PART(op, HEAD)]);
  unconfirmed[PART(op, BODY)] = (where & BODY -> sent : unconfirmed[PART(op, BODY)])
}

/* The link may decline to put. */
inline send(op, where) {
  quick = MAY_PUT(op, where) || troubled;
  assert(quick);  /* Or a healthy group does without puts. */
  if
  :: MAY_PUT(op, where) -> append(op, where, true)
  :: EVERY_CASE || !MAY_PUT(op, where) -> append(op, where, false)
  fi;
  track(op, where)
}

inline send_chunk(op) {
  append(op, BODY, false);
#ifndef CHUNKS_UNTRACKED
  track(op, BODY)
#endif
}

inline write(i, value) {
  for (j : HEAD .. BODY) {
    if
    :: queue[i].parts & j -> inbox[PART(queue[i].operation, j)] = value
    :: else
    fi
  }
  j = 0
}

/* The receiver starts payloads in order, and knows of a put only once that has landed. */
inline start(i) {
  for (j : 0 .. QUEUE - 1) {
    allowed = allowed && (queue[i].put || j >= i ||
                          (queue[j].state >= (queue[j].put -> LANDED : LANDING) &&
                           (BITS(j) & BITS(i)) == 0))
  }
  j = 0;
  if
  :: allowed ->
     idle = (reading & BITS(i)) == 0;
     assert(idle);  /* Or the inbox is overwritten while a kernel reads it. */
     write(i, GARBAGE);
#ifdef EARLY_ACKNOWLEDGEMENT
     raise(delivered, queue[i].number);
#endif
     queue[i].state = LANDING
  :: else -> allowed = true
  fi
}

inline land(i) {
  write(i, queue[i].operation);
  queue[i].state = LANDED
}

inline deliver() {
  if
  :: queue[0].parts == 0 -> sender_halted = queue[0].operation
  :: else ->
     raise(delivered, queue[0].number);
     if
     :: queue[0].operation > posted -> posted = queue[0].operation
     :: else -> filled[BOX(queue[0].operation)] = queue[0].operation
     fi
  fi;
  for (j : 0 .. QUEUE - 1) {
    queue[j].operation = queue[j + 1].operation;
    queue[j].parts = queue[j + 1].parts;
    queue[j].number = queue[j + 1].number;
    queue[j].state = queue[j + 1].state;
    queue[j].put = queue[j + 1].put
  }
  j = 0;
  length--
}

#ifdef ENVELOPE_BEFORE_PUT
#define MAY_DELIVER (queue[0].state == LANDED || (queue[0].put && queue[0].state == LANDING))
#else
#define MAY_DELIVER (queue[0].state == LANDED)
#endif

/* One for each position in the queue, so that any payload may move next. */
active [QUEUE] proctype carrier() {
end:
  do
  :: d_step { _pid < length && queue[_pid].state == SENT -> start(_pid) }
  :: d_step { _pid < length && queue[_pid].state == LANDING -> land(_pid) }
  :: d_step { _pid == 0 && length > 0 && MAY_DELIVER -> deliver() }
  od
}

active proctype return_path() {
  byte post, freed, barrier, acknowledged;
end:
  do
  :: d_step {
       back?post, freed, barrier, acknowledged ->
       raise(receiver_posted, post);
       raise(credit[BOX(freed)], freed);
       raise(receiver_halted, barrier);
#ifndef NO_ACKNOWLEDGEMENT
       for (j : 0 .. BUFFERS * 2 - 1) {
         unconfirmed[j] = (unconfirmed[j] <= acknowledged -> 0 : unconfirmed[j])
       }
#endif
       j = 0; post = 0; freed = 0; barrier = 0; acknowledged = 0
     }
  od
}

/* ---- The kernels ---- */

/* Each side has begun the operations up to `begun`, and finished those up to `done`. */
#define MAY_BEGIN (begun < OPERATIONS && begun < done + IN_FLIGHT)
#define NEXT (begun + 1)
#define OLDEST (done + 1)

#ifdef ROWS_OVER_POST
#define ROWS (HEAD | BODY)
#else
#define ROWS BODY
#endif

active proctype sender() {
  byte begun, done;
  bool relayed;
  if
  :: may_give_up = false  /* Or a recovery would get every run out of its first deadlock. */
  :: EVERY_CASE
  fi;
next:
  do
  :: atomic {
       MAY_BEGIN && credit[BOX(NEXT)] + BUFFERS >= NEXT ->
       begun++;
       if
       :: batch[BOX(begun)] = whole; send(begun, (HEAD | BODY))
       :: EVERY_CASE || begun == 1 ->
          if
          :: batch[BOX(begun)] = late
          :: batch[BOX(begun)] = large
          :: batch[BOX(begun)] = rejected
          fi;
          send(begun, HEAD)
       fi
     }
  :: atomic {
       /* A relay sends its second message before it waits for any neighbour. */
       done < begun && !relayed ->
       relayed = true;
       if
       :: batch[BOX(OLDEST)] == late -> send(OLDEST, ROWS)
       :: batch[BOX(OLDEST)] == rejected -> troubled = true; send(OLDEST, ROWS)
       :: else
       fi
     }
  :: atomic {
       relayed && receiver_posted >= OLDEST ->
       if
       :: batch[BOX(OLDEST)] == large -> send_chunk(OLDEST)
       :: else
       fi;
       relayed = false;
       done++
     }
  :: atomic { done < OPERATIONS && may_give_up -> may_give_up = false; goto recover }
  :: receiver_halted != 0 -> goto recover
  :: done >= OPERATIONS -> break
  od;
end:
  receiver_halted != 0;
recover:
  atomic { relayed = false; troubled = true; done = 0; append(NEXT, 0, false) }
  d_step {
    receiver_halted != 0 ->
    begun = (receiver_halted > NEXT -> receiver_halted : NEXT);
    done = begun;
    for (j : 0 .. BUFFERS - 1) { raise(credit[j], done) }
    j = 0;
    receiver_halted = 0
  }
  goto next
}

/* The link may move while a part is being read. */
inline read(part, come) {
  if
  :: atomic { come -> reading = part << (2 * BOX(OLDEST)) }
  :: sender_halted != 0 -> goto recover
  :: atomic { may_give_up -> may_give_up = false; goto recover }
  fi;
  d_step {
    fresh = inbox[PART(OLDEST, part)] == OLDEST;
    assert(fresh);  /* Or what a kernel accepts is stale, or has not all landed. */
    reading = 0
  }
}

#ifdef ROWS_NOT_AWAITED
#define ROWS_HAVE_COME (batch[BOX(OLDEST)] != large || filled[BOX(OLDEST)] >= OLDEST)
#else
#define ROWS_HAVE_COME (batch[BOX(OLDEST)] == whole || filled[BOX(OLDEST)] >= OLDEST)
#endif

#ifdef CREDIT_ALWAYS_WAITS
#define CREDIT_CAN_WAIT true
#else
#define CREDIT_CAN_WAIT (begun == done && batch[BOX(done)] != rejected)
#endif

active proctype receiver() {
  byte begun, done, owed;
next:
  do
  :: d_step {
       MAY_BEGIN ->
#ifdef CREDIT_WITH_EVERY_POST
       owed = begun;
#endif
#ifdef POST_WITHOUT_CREDIT
       owed = 0;
#endif
       begun++;
       back!begun, owed, 0, delivered;
       owed = 0
     }
  :: done < begun ->
     read(HEAD, posted >= OLDEST);
     if
     :: batch[BOX(OLDEST)] == rejected
     :: else -> read(BODY, ROWS_HAVE_COME)
     fi;
     d_step {
       done++;
       if
       :: CREDIT_CAN_WAIT -> owed = done
       :: else -> back!0, done, 0, delivered
       fi
     }
  :: done >= OPERATIONS -> break
  od;
end:
  sender_halted != 0;
recover:
  atomic { owed = 0; done = 0; back!0, 0, NEXT, delivered }
  d_step {
    sender_halted != 0 ->
    begun = (sender_halted > NEXT -> sender_halted : NEXT);
    done = begun;
    sender_halted = 0
  }
  goto next
}
