/* A Spin model of how a GEMM's tiles wait for a dispatch that is still running.
 *
 * The pullers are those of src/engine/kernels/dispatch/pulled.h, and the reader is the loader of
 * src/engine/gemm/loader.cuh. Two layers use the same memory. In each, any row may be brought by an
 * earlier row's job, and a write lands at any time before its puller's complete_writes returns.
 *
 * Each #ifdef breaks one rule. scripts/model-check requires Spin to find the fault.
 */
#define PULLERS 2
#define ROWS 4
#define LAYERS 2
#define ALL 255

byte output[ROWS];  /* The layer whose row it holds. */
byte job[ROWS];     /* The row whose job writes this one. */
bool writing[ROWS];
byte rows_ready[PULLERS];
byte layer, launched, ended;

active proctype link() {
  byte row;
end:
  do
  :: atomic {
       writing[0] || writing[1] || writing[2] || writing[3];
       select(row : 0 .. ROWS - 1);
       if
       :: writing[row] -> output[row] = layer; writing[row] = false
       :: else
       fi;
       row = 0
     }
  od
}

#define PENDING(r) (writing[r] && job[r] % PULLERS == me)

proctype puller(byte me) {
  byte begin = me, row;
  do
  ::
#ifndef SIGNAL_BEFORE_WRITES
    !(PENDING(0) || PENDING(1) || PENDING(2) || PENDING(3));
#endif
    rows_ready[me] = (begin < ROWS -> begin : ALL);
    if
    :: begin >= ROWS -> break
    :: else
    fi;
    d_step {
      for (row : 0 .. ROWS - 1) { writing[row] = writing[row] || job[row] == begin }
      row = 0;
      begin = begin + PULLERS
    }
  od;
  ended++
}

/* One cluster, which may get any of the tiles. Each has one row. */
active proctype gemm() {
  byte row, done;
  do
  :: done == LAYERS -> break
  :: launched > done ->
    for (row : 0 .. ROWS - 1) {
      if
      :: skip
      :: true ->
#ifdef OWN_PULLER_ONLY
        rows_ready[row % PULLERS] > row;
#else
        rows_ready[0] > row;
        rows_ready[1] > row;
#endif
        bool fresh = output[row] == layer;
        assert(fresh)
      fi
    }
    done++;
    ended++
  od
}

init {
  byte row, from;
  for (layer : 1 .. LAYERS) {
    atomic {
      for (row : 0 .. ROWS - 1) {
#ifdef BROUGHT_BY_ANY_ROW
        select(from : 0 .. ROWS - 1);
#else
        select(from : 0 .. row);
#endif
        job[row] = from
      }
      from = 0;
      ended = 0
    }
#ifdef LAUNCH_BEFORE_CLEARING
    launched++;
#endif
    rows_ready[0] = 0;
    rows_ready[1] = 0;
#ifndef LAUNCH_BEFORE_CLEARING
    launched++;
#endif
    run puller(0);
    run puller(1);
    ended == PULLERS + 1
  }
}
