/* A Spin model of a small layer's four launches, each of which may start beside the one before.
 *
 * The GEMMs are those of src/engine/gemm/loader.cuh, and the combine is that of
 * src/engine/kernels/combine/low_latency.h. Two layers use the same memory, on a GPU that holds
 * SMS blocks at once. Each GEMM has one tile for each expert.
 *
 * Each #ifdef breaks one rule. scripts/model-check requires Spin to find the fault.
 */
#define BLOCKS 2 /* Of each launch. */
#define EXPERTS 2
#define LAUNCHES 8
#define LAYER (launch / 4 + 1)

byte free_sms = SMS;
byte triggered[LAUNCHES], ended[LAUNCHES];
byte plan[BLOCKS], inner[EXPERTS], results[EXPERTS]; /* The layer whose values each holds. */
byte finished_tiles[EXPERTS];
byte next[2], out_of_tiles[2]; /* Each GEMM's counter. */

#define PDL_WAIT (launch == 0 || ended[launch - 1] == BLOCKS)
#define PDL_TRIGGER triggered[launch]++
#define TAKE(gemm) atomic { tile = next[gemm]; next[gemm]++ }

inline require(condition) { atomic { fresh = condition; assert(fresh); fresh = false } }

inline count_out(gemm) {
  atomic { out_of_tiles[gemm]++; last = out_of_tiles[gemm] == BLOCKS; tile = 0 }
  if
  :: last -> atomic { next[gemm] = 0; out_of_tiles[gemm] = 0 }
  :: else
  fi
}

inline gate_up() {
  TAKE(0);
#ifdef TRIGGER_BEFORE_WAIT
  PDL_TRIGGER; PDL_WAIT;
#else
  PDL_WAIT; PDL_TRIGGER;
#endif
  do
  :: tile >= EXPERTS -> break
  :: else ->
#ifdef COUNT_BEFORE_ROWS
    finished_tiles[tile]++; inner[tile] = LAYER;
#else
    inner[tile] = LAYER; finished_tiles[tile]++;
#endif
    TAKE(0)
  od;
  count_out(0)
}

inline down() {
  TAKE(1);
  PDL_TRIGGER;
  require(plan[0] == LAYER && plan[1] == LAYER);
  do
  :: tile >= EXPERTS -> break
  :: else ->
    finished_tiles[tile] == 1;
    require(inner[tile] == LAYER);
    results[tile] = LAYER;
    TAKE(1)
  od;
  count_out(1);
  if
#ifdef ZEROED_BY_ANY_BLOCK
  :: true ->
#else
  :: last ->
#endif
#ifndef ENDS_BEFORE_FIRST
    PDL_WAIT;
#endif
    finished_tiles[0] = 0;
    finished_tiles[1] = 0
  :: else
  fi
}

inline combine() {
  require(plan[0] == LAYER && plan[1] == LAYER);
#ifndef SUM_BEFORE_WAIT
  PDL_WAIT;
#endif
  require(results[0] == LAYER && results[1] == LAYER);
  PDL_TRIGGER
}

active [LAUNCHES * BLOCKS] proctype block() {
  byte launch = _pid / BLOCKS, tile;
  bool last, fresh;
  atomic { (launch == 0 || triggered[launch - 1] == BLOCKS) && free_sms > 0 -> free_sms-- }
  if
  :: launch % 4 == 0 -> PDL_WAIT; PDL_TRIGGER; plan[_pid % BLOCKS] = LAYER
  :: launch % 4 == 1 -> gate_up()
  :: launch % 4 == 2 -> down()
  :: launch % 4 == 3 -> combine()
  fi;
  atomic { ended[launch]++; free_sms++; last = false }
}
