/* A Spin model of a small layer's three launches, each of which may start beside the one before.
 *
 * The GEMMs are those of src/engine/gemm/loader.cuh, and the combine is that of
 * src/engine/kernels/combine/low_latency.h. Two layers use the same memory, on a GPU that holds
 * SMS blocks at once. Each GEMM has one tile for each expert. A block here finishes a tile before it
 * takes the next. A real loader runs ahead, but a tile that it has loaded ends without it.
 *
 * Each #ifdef breaks one rule. scripts/model-check requires Spin to find the fault.
 */
#define BLOCKS 2 /* Of each launch. */
#define EXPERTS 2
#define LAUNCHES 6
#define LAYER (launch / 3 + 1)

byte free_sms = SMS;
byte triggered[LAUNCHES], ended[LAUNCHES];
byte plan[BLOCKS], inner[EXPERTS], results[EXPERTS]; /* The layer whose values each holds. */
byte finished_tiles[EXPERTS];
byte next, out_of_tiles; /* The GEMMs' counter. */

#define PDL_WAIT (launch == 0 || ended[launch - 1] == BLOCKS)
#define PDL_TRIGGER triggered[launch]++
#define TAKE atomic { tile = next; next++ }
#define EXPERT (tile % EXPERTS)
#ifdef DOWN_TILES_FIRST
#define OF_GATES (tile >= EXPERTS)
#else
#define OF_GATES (tile < EXPERTS)
#endif

inline require(condition) { atomic { fresh = condition; assert(fresh); fresh = false } }

inline gemms() {
  TAKE;
#ifdef TRIGGER_BEFORE_WAIT
  PDL_TRIGGER; PDL_WAIT;
#else
  PDL_WAIT; PDL_TRIGGER;
#endif
  do
  :: tile >= 2 * EXPERTS -> break
  :: tile < 2 * EXPERTS && OF_GATES ->
#ifdef COUNT_BEFORE_ROWS
    finished_tiles[EXPERT]++; inner[EXPERT] = LAYER;
#else
    inner[EXPERT] = LAYER; finished_tiles[EXPERT]++;
#endif
    TAKE
  :: else ->
    finished_tiles[EXPERT] == 1;
    require(inner[EXPERT] == LAYER);
    results[EXPERT] = LAYER;
    TAKE
  od;
  atomic { out_of_tiles++; last = out_of_tiles == BLOCKS; tile = 0 }
  if
  :: last -> atomic { next = 0; out_of_tiles = 0 }
  :: else
  fi;
  if
#ifdef ZEROED_BY_ANY_BLOCK
  :: true ->
#else
  :: last ->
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
  :: launch % 3 == 0 -> PDL_WAIT; PDL_TRIGGER; plan[_pid % BLOCKS] = LAYER
  :: launch % 3 == 1 -> gemms()
  :: launch % 3 == 2 -> combine()
  fi;
  atomic { ended[launch]++; free_sms++; last = false }
}
