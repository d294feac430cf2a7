/* The plain data of Ferry's C API. This header depends on nothing, and every layer shares it.
 *
 * A struct that may grow starts with `size`, which the caller sets to its sizeof. Fields are only
 * ever appended, and zero always means the default.
 */
#ifndef FERRY_TYPES_H_
#define FERRY_TYPES_H_

/* NOLINTBEGIN(modernize-*): this is C. */
#include <stddef.h>
#include <stdint.h>

typedef enum ferry_status {
  FERRY_OK = 0,
  FERRY_ERROR_USAGE = 1,       /* Bad input, on this rank or another. */
  FERRY_ERROR_PEER = 2,        /* A rank is gone, late or out of step. */
  FERRY_ERROR_CORRUPTION = 3,  /* What a peer sent cannot be right. */
  FERRY_ERROR_ENVIRONMENT = 4, /* The machine: driver, memory, permissions. */
  FERRY_ERROR_INTERRUPTED = 5, /* `ferry_config.interrupted` ended a wait. */
  FERRY_ERROR_LEFT_OUT = 6     /* The other ranks have masked this one. */
} ferry_status;

enum { FERRY_DEVICE_CPU = 0, FERRY_DEVICE_CUDA = 1 };
enum { FERRY_LAYOUT_EXPERT = 0, FERRY_LAYOUT_RANK = 1, FERRY_LAYOUT_MASKED = 2 };
enum { FERRY_REDUCTION_FAST = 0, FERRY_REDUCTION_EXACT = 1 };
enum { FERRY_ORDER_RANK = 0, FERRY_ORDER_LAST_SLOT = 1 };
enum { FERRY_OP_DISPATCH = 1, FERRY_OP_COMBINE = 2, FERRY_OP_CHECK = 3 };

/* What dispatch can convert bf16 to. The first three are E4M3 with a scale for each 128 elements.
 */
enum {
  FERRY_QUANTIZE_NONE = 0,
  FERRY_QUANTIZE_FP8 = 1,       /* fp32 scales. */
  FERRY_QUANTIZE_FP8_POW2 = 2,  /* fp32 scales that are powers of two. */
  FERRY_QUANTIZE_FP8_UE8M0 = 3, /* Their exponents, four to an int32. */
  FERRY_QUANTIZE_MXFP8 = 4,     /* E4M3, with such an exponent in a uint8 for each 32 elements. */
  FERRY_QUANTIZE_NVFP4 = 5      /* E2M1, two to a uint8, with an E4M3 scale for each 16 elements. */
};

enum {
  FERRY_SCALES_ROW_MAJOR = 0,
  FERRY_SCALES_COLUMN_MAJOR = 1, /* MXFP8's and NVFP4's scales are then four to an int32. */
  /* Tiles of 128 rows and 4 bytes, as block-scaled GEMMs read them. The tensor is contiguous, and
   * its rows (each expert's, if masked) are padded with zeros to a multiple of 128. */
  FERRY_SCALES_SWIZZLED = 2
};

/* How an expert joins its gate g and its up projection u. */
enum {
  FERRY_ACTIVATION_SWIGLU = 0,     /* silu(g) u */
  FERRY_ACTIVATION_GEGLU = 1,      /* gelu(g) u */
  FERRY_ACTIVATION_GEGLU_TANH = 2, /* The same, with gelu's approximation by tanh. */
  /* g sigmoid(alpha g) (u + 1), once g is limited from above and u from both sides. */
  FERRY_ACTIVATION_CLAMPED_SWIGLU = 3
};

/* An element type: DLPack's type code, and the bits of one element (a multiple of 8). */
#define FERRY_DTYPE(code, bits) (((code) << 16) | (bits))
enum {
  FERRY_INT8 = FERRY_DTYPE(0, 8),
  FERRY_INT32 = FERRY_DTYPE(0, 32),
  FERRY_INT64 = FERRY_DTYPE(0, 64),
  FERRY_UINT8 = FERRY_DTYPE(1, 8),
  FERRY_UINT32 = FERRY_DTYPE(1, 32),
  FERRY_FLOAT16 = FERRY_DTYPE(2, 16),
  FERRY_FLOAT32 = FERRY_DTYPE(2, 32),
  FERRY_BFLOAT16 = FERRY_DTYPE(4, 16),
  FERRY_BOOL = FERRY_DTYPE(6, 8),
  FERRY_FLOAT8_E4M3 = FERRY_DTYPE(10, 8)
};

/* A view of memory on the communicator's device. `ndim == 0` means that it is absent. */
typedef struct ferry_tensor {
  void* data;
  int32_t dtype;
  int32_t ndim;
  int64_t shape[3];
  int64_t strides[3]; /* In bytes. */
} ferry_tensor;

typedef struct ferry_comm ferry_comm;
typedef struct ferry_block ferry_block; /* A piece of the heap. It outlives its communicator. */
typedef void* ferry_stream;             /* A cudaStream_t. The CPU ignores it. */
typedef uint64_t ferry_ticket;          /* An operation between its two halves. */

/* For ferry_record_stream: any stream of the device, whether or not it is declared. */
#define FERRY_ANY_STREAM ((ferry_stream)(-1)) /* NOLINT(*-int-to-ptr, *-cast*) */

/* For `heap_bytes` and `small_batch`, where zero would mean the default. */
#define FERRY_NONE (-1)

/* Where `num_sms`, `max_in_flight`, `small_batch`, `heap_bytes`, `window_bytes` or `timeout` is
 * zero, its variable (FERRY_NUM_SMS and so on) comes before the default. */
typedef struct ferry_config {
  size_t size;
  int32_t rank;
  int32_t ranks;
  /* Called during ferry_create only: once, or several times if the group spans nodes.
   * Gives every rank's `bytes` bytes in rank order, and returns 0 on success. */
  int (*all_gather)(void* context, const void* mine, void* all, size_t bytes);
  /* Optional. Polled on the calling thread while it waits; nonzero ends the wait. */
  int (*interrupted)(void* context);
  void* context;
  int32_t num_experts;
  int32_t device;        /* FERRY_DEVICE_* */
  int32_t device_index;  /* Negative for the thread's current CUDA device. */
  int32_t reduction;     /* FERRY_REDUCTION_* */
  int32_t num_sms;       /* The SMs (or CPU threads) of a call that names none of its own. */
  int32_t max_in_flight; /* Default 3. */
  int32_t small_batch;   /* The most tokens of a small batch. Default 128, or the crossover. */
  int64_t heap_bytes;    /* Default 1 GiB on CUDA and 4 GiB on the CPU. */
  int64_t window_bytes;  /* The default holds `small_batch` tokens of 7168 bf16 elements. */
  double timeout;        /* Seconds. Default 600. */
  /* Set when this rank cannot go on: creation then fails on every rank with this reason. */
  const char* refusal;
  /* Optional, in place of FERRY_NODE_ID: ranks whose texts differ are on different nodes. */
  const char* node_id;
  /* Optional. Folders to search for UCX before the system's, with colons between them. */
  const char* ucx_path;
  /* The most memory for large batches: for the staging area, and again for the link's rings. By
   * default those follow `window_bytes`. */
  int64_t staging_bytes;
  /* Nonzero: `heap_bytes` is only a limit, and the heap takes memory as blocks need it. */
  int64_t lazy_heap;
  int64_t masks; /* The group goes on without a rank that dies or is late: see ferry_mask. */
} ferry_config;

typedef struct ferry_memory {
  size_t size;
  int64_t window_bytes; /* The window with its mailboxes, on the device. */
  int64_t heap_bytes;
  int64_t host_bytes;
} ferry_memory;

/* How many of a rank's calls have fallen off a fast path, graph replays included. The device counts
 * them, so the latest calls show once it has finished them. */
typedef struct ferry_slow_calls {
  int64_t window; /* Small batches that went in rounds, since the window could not hold them. */
  int64_t
      schedule; /* Small batches that the low-latency schedule had to leave to the general one. */
  int64_t heap; /* Large dispatches that were staged, since the heap had no room for them. */
} ferry_slow_calls;

typedef struct ferry_info {
  size_t size;
  int32_t rank;
  int32_t ranks;
  int32_t device_index;
  int32_t local_experts;
  int32_t num_sms;         /* SMs or threads that a large batch takes in the expert layout. */
  int32_t small_batch_sms; /* SMs or threads that a small batch takes. */
  int64_t window_bytes;    /* As allocated: see ferry_memory. */
  int64_t heap_bytes;
  int64_t heap_used;
  int64_t host_bytes;
  const char* copy_engine; /* "tma", "vector", "avx512", "avx2" or "portable". */
  uint64_t identity;       /* Random, and the same on every rank. */
  int64_t refused;         /* Connections and messages that were not from this group. */
  int64_t stuck;           /* An error has stuck: see ferry_check. */
  /* Equal on ranks that an error stopped in the same operation, or that have finished the same
   * operations. */
  uint64_t position;
  int32_t rank_layout_sms; /* Like `num_sms`, in the rank layout. */
  int32_t link_gb_per_s;   /* What the GPU's link to its peers carries each way. 0 on the CPU. */
  ferry_slow_calls slow_calls;
  int64_t heap_committed; /* The part of the heap that has memory: less if it is lazy or asleep. */
  int64_t asleep;         /* From the start of a ferry_sleep to the end of a ferry_wake. */
  double timeout;         /* Seconds, from the config, FERRY_TIMEOUT or the default. */
  /* What runs ferry_experts: "wgmma", "portable" (plain loops, for tests), or "" for nothing. */
  const char* gemm_engine;
} ferry_info;

/* How this rank reaches another. The text lives until the communicator is closed. */
typedef struct ferry_path {
  size_t size;
  int32_t node; /* The other rank's node. Nodes are numbered in the order of their lowest ranks. */
  int32_t via;  /* The other rank itself, or this rank's relay on that node. */
  int32_t rdma;
  const char* transport; /* "self", "shared memory", or as UCX reports it: "tcp/ib0". */
} ferry_path;

/* This rank's link between nodes, with its totals so far. All zero if the group has one node. */
typedef struct ferry_network {
  size_t size;
  const char* library;  /* "UCX 1.22.0" */
  const char* fallback; /* Why it has no RDMA, or "". */
  const char* memory;   /* What the link reads and writes: "host", "pinned" or "gpu". */
  int64_t memory_bytes;
  int64_t connections;
  int64_t bytes_sent; /* Of every kind: rows, routes, headers and signals. */
  int64_t messages_sent;
  int64_t chunks_sent;
  int64_t chunks_received;
  int64_t messages_refused; /* Those that were not from this group. */
  double proxy_seconds;     /* The time that the proxy thread has spent on work. */
  int64_t messages_put;     /* Those that went straight into a neighbour's memory, by RDMA. */
  const char* slower;       /* Why it has other ports than its own, or no GPUDirect. Or "". */
} ferry_network;

/* What a plan can dictate, so that its results match another library's to the bit. */
typedef struct ferry_rules {
  int32_t all_weights; /* In the rank layout, other ranks' slots keep their weights. */
  int32_t order;       /* FERRY_ORDER_*: of partial sums, by rank or by the highest slot in each. */
  /* Ranks' sums are first added within blocks of this many ranks, in place of within nodes. With
   * `ranks` or more there is no such level. Fewer need the rank layout and FERRY_ORDER_RANK. */
  int32_t block;
  /* If not 0: the most tokens that any rank may have. Up to 1024, this declares a decode batch,
   * which is small if the window holds it, unless `small_batch` is none. */
  int32_t max_tokens;
} ferry_rules;

/* Where every row of one dispatch went. Copy it freely; it is valid while its two tables are. */
typedef struct ferry_plan {
  void* sent;       /* FERRY_OUTPUT_PLAN_SENT */
  void* received;   /* FERRY_OUTPUT_PLAN_RECEIVED, or the rest of `sent` under a capacity. */
  int64_t tokens;   /* This rank's tokens. */
  int64_t rows;     /* The dispatched tensor's rows, gaps and unused rows included. */
  int64_t arrivals; /* The tokens that `received` has room for. */
  int64_t capacity; /* Negative when the host waited for the counts. */
  int32_t rank;
  int32_t ranks;
  int32_t topk;
  int32_t num_experts;
  int32_t experts_per_rank;
  int32_t local_experts;
  int32_t layout;
  int32_t alignment;
  int32_t index_dtype;
  int32_t has_weights;
  int64_t across_nodes;
  ferry_rules rules;
  int32_t by_mask; /* The routing came from `to_ranks`, so `topk` is the most ranks a token has. */
  int32_t columns; /* The width of topk_idx. */
  int64_t reserved[2];
} ferry_plan;

enum {
  FERRY_OUTPUT_X = 0,
  FERRY_OUTPUT_SCALES = 1,
  FERRY_OUTPUT_COUNTS = 2,
  FERRY_OUTPUT_WEIGHTS = 3,
  FERRY_OUTPUT_TOPK_IDX = 4,
  FERRY_OUTPUT_PLAN_SENT = 5,
  FERRY_OUTPUT_PLAN_RECEIVED = 6,
  FERRY_OUTPUT_SNAPSHOT = 7, /* See ferry_combine_args.snapshot. */
  FERRY_OUTPUT_GATE_AND_UP = 8,
  FERRY_OUTPUT_SCRATCH = 9, /* Asked for several times. Each must last for the call's work. */
  FERRY_OUTPUT_KINDS = 10
};

/* Supplies the outputs that do not go to the heap. The caller owns what it hands out. */
typedef struct ferry_allocator {
  /* Sets `tensor->data` to `bytes` bytes, 16-byte aligned and usable on the call's stream.
   * `output` is a FERRY_OUTPUT_*. Returns 0 on success. */
  int (*allocate)(void* context, int32_t output, size_t bytes, ferry_tensor* tensor);
  void* context;
} ferry_allocator;

typedef struct ferry_dispatch_args {
  size_t size;
  ferry_tensor x;            /* [tokens, hidden] of any type, with contiguous rows. */
  ferry_tensor scales;       /* Optional: [tokens, any], with any strides. */
  ferry_tensor topk_idx;     /* [tokens, topk], int32 or int64, with contiguous rows. */
  ferry_tensor topk_weights; /* Optional: [tokens, topk], fp32, with contiguous rows. */
  const ferry_plan* plan;    /* In place of the routing, the layout and the next five fields. */
  int32_t num_experts;       /* Overrides the communicator's for this call. */
  int32_t layout;            /* FERRY_LAYOUT_* */
  int32_t alignment;
  int32_t has_capacity;
  int64_t capacity;
  int32_t quantize;     /* FERRY_QUANTIZE_* */
  int32_t scale_layout; /* FERRY_SCALES_* */
  ferry_allocator allocator;
  ferry_rules rules;
  /* Optional, for the rank layout: bool [tokens, ranks] with contiguous rows, which decides the
   * routing. topk_idx and topk_weights are then optional, and only travel along. */
  ferry_tensor to_ranks;
  ferry_tensor counts;  /* With `to_ranks`: int32 [num_experts], this rank's part of the counts. */
  ferry_tensor waited;  /* Optional: int64 [ranks]. Gains the nanoseconds waited for each. */
  int32_t outside_heap; /* Every output comes from the allocator. */
  /* A slot whose expert has no place is an error, even in a replay under a later, partial table. */
  int64_t no_drops;
  /* The SMs (or CPU threads) that this call takes, in place of the communicator's, up to this
   * rank's share of its device. Rows that go in rounds use the fewest that any rank of the node
   * has. */
  int64_t num_sms;
  /* Optional, with a capacity, on all ranks or none: int32 [1]. If any rank's rows do not fit, that
   * is no error. This is set to 1 on every rank, and otherwise left as it is. The counts are then
   * zero, as are those of dispatches with that plan, and its combines give NaN. */
  ferry_tensor overflow;
  /* With FERRY_QUANTIZE_NVFP4: one positive fp32, or a contiguous vector of copies of it. The
   * kernel reads it when it reads `x`. If it is not such a number, all of this rank's scales are
   * NaN. */
  ferry_tensor global_scale;
} ferry_dispatch_args;

typedef struct ferry_dispatch_result {
  size_t size;
  ferry_tensor x;
  ferry_tensor scales;
  ferry_tensor counts;   /* int32 [local experts] */
  ferry_tensor weights;  /* One for each row; [rows, topk] in the rank layout. */
  ferry_tensor topk_idx; /* Local expert ids [rows, topk], in the rank layout only. */
  /* Set where `x` or `scales` lies in the heap. The caller frees them. */
  ferry_block* x_block;
  ferry_block* scales_block;
  ferry_plan plan;
  const int32_t* host_counts; /* `counts`, if the host waited. Valid until the next dispatch. */
} ferry_dispatch_result;

typedef struct ferry_combine_args {
  size_t size;
  ferry_tensor x; /* bf16, fp16 or fp32, in the plan's layout, with contiguous rows. */
  const ferry_plan* plan;
  ferry_tensor bias[2]; /* Optional: [tokens, hidden], of x's type. */
  ferry_tensor out;     /* Optional: likewise. Without it, the allocator is asked. */
  int32_t unweighted;   /* The experts have applied the weights already. */
  ferry_allocator allocator;
  /* Optional, under FERRY_REDUCTION_EXACT: [tokens, topk], with contiguous rows. These are the
   * token's experts to add, in this order. Each is one of its dispatch's, or negative for none. */
  ferry_tensor topk_idx;
  ferry_tensor topk_weights; /* Optional, likewise: in place of the dispatch's weights. */
  ferry_tensor waited;       /* As in ferry_dispatch_args. */
  int32_t outside_heap;      /* As in ferry_dispatch_args. */
  int64_t num_sms;           /* As in ferry_dispatch_args. */
  /* For ferry_combine_send: the send half reads all of `x`, which may then change. Unless
   * `rules.max_tokens` shows that the window will hold the rows, it asks the allocator for a tensor
   * like `x`, which must live until the receive half has run. That half still reads `extra`.
   * Between nodes, a declared decode batch with `out` and no bias or `extra` needs no such tensor:
   * if its rows turn out not to fit, the send half waits for the peers and runs the whole combine.
   */
  int64_t snapshot;
  /* Optional: fp32 [rows, columns] with contiguous rows, which is added up in the same launch and
   * order as `x`, but never weighted, into fp32 [tokens, columns]. Up to 256 columns. */
  ferry_tensor extra;
  ferry_tensor extra_out;
  /* Optional, for an `x` that is still being written: int32 or uint32 [blocks or more], contiguous.
   * No row is read before its block's counter has reached `signal_threshold`, which the producer
   * brings about with a release. Only the send half reads them, and only for blocks that have rows.
   */
  ferry_tensor signals;
  /* Row r is in block r / signal_rows. In the masked layout each expert has
   * ceil(capacity / signal_rows) blocks of its own, and 0 gives it one. */
  int32_t signal_rows;
  int32_t signal_threshold;
  int64_t signal_sms; /* In place of `num_sms`, for as long as the call waits for signals. */
} ferry_combine_args;

typedef struct ferry_combine_result {
  size_t size;
  ferry_tensor out;
  ferry_block* out_block; /* Set where `out` was put in the heap. The caller frees it. */
} ferry_combine_result;

/* ---- The layer. Its tensors are bf16 unless stated. ---- */

/* A rank's experts. `hidden` and `intermediate` are multiples of 64. The tensors are contiguous and
 * aligned to 16 bytes, as their gradients must be. */
typedef struct ferry_mlps {
  ferry_tensor gate_up;      /* [local experts, 2 x intermediate, hidden], with the gate first. */
  ferry_tensor down;         /* [local experts, hidden, intermediate] */
  ferry_tensor gate_up_bias; /* Optional: [local experts, 2 x intermediate]. */
  ferry_tensor down_bias;    /* Optional: [local experts, hidden]. */
  /* For inference, the two matrices may be FERRY_FLOAT8_E4M3, with `hidden` and `intermediate`
   * multiples of 128. These then have an fp32 scale for each of their 128 x 128 blocks. */
  ferry_tensor gate_up_scales;
  ferry_tensor down_scales;
  int32_t activation; /* FERRY_ACTIVATION_* */
  float alpha;        /* These two are for FERRY_ACTIVATION_CLAMPED_SWIGLU. */
  float limit;
  int32_t reserved;
} ferry_mlps;

typedef struct ferry_experts_args {
  size_t size;
  ferry_tensor x;            /* [tokens, hidden], with contiguous rows. */
  ferry_tensor topk_idx;     /* As for a dispatch. An expert that has no place is an error. */
  ferry_tensor topk_weights; /* fp32, likewise. */
  ferry_mlps mlps;
  ferry_tensor bias; /* Optional: like x. It comes first in the sum. */
  ferry_tensor out;  /* Like x. */
  int32_t keep;      /* The result is to hold what ferry_experts_backward needs. */
  int32_t has_capacity;
  int64_t capacity;
  int32_t max_tokens; /* As in ferry_rules. */
  int32_t reserved;
  ferry_allocator allocator; /* What the result does not hold is needed as long as scratch is. */
} ferry_experts_args;

typedef struct ferry_experts_result {
  size_t size;
  ferry_plan plan;
  ferry_tensor rows;        /* FERRY_OUTPUT_X. Only the gradient of gate_up needs them. */
  ferry_tensor gate_and_up; /* FERRY_OUTPUT_GATE_AND_UP */
  ferry_block* rows_block;  /* Set where `rows` lies in the heap. The caller frees it. */
} ferry_experts_result;

typedef struct ferry_experts_backward_args {
  size_t size;
  ferry_tensor gradient; /* Of `out`. */
  const ferry_plan* plan;
  ferry_tensor rows;
  ferry_tensor gate_and_up;
  ferry_mlps mlps;
  /* The gradients to write, each like what it is of. All are optional, but every rank must want
   * the same of the first two. */
  ferry_tensor of_x;
  ferry_tensor of_topk_weights;
  ferry_tensor of_gate_up;
  ferry_tensor of_down;
  ferry_tensor of_gate_up_bias;
  ferry_tensor of_down_bias;
  ferry_allocator allocator; /* All that it gives is needed as long as scratch is. */
} ferry_experts_backward_args;

/* ---- Tables. Their tensors are int32 unless stated, and may have any strides. ---- */

typedef struct ferry_routing_tables {
  size_t size;
  ferry_tensor topk_idx;   /* The input. Ids out of range are skipped. */
  ferry_tensor per_expert; /* [experts]: slots. Its length says how many experts there are. */
  ferry_tensor per_rank;   /* [ranks]: tokens. */
  ferry_tensor to_ranks;   /* bool [tokens, ranks] */
  ferry_tensor per_block;  /* Optional: tokens, for each `block` consecutive ranks. */
  int32_t block;
} ferry_routing_tables;

/* An arrival is a token that reached this rank, in the order of source and token. Every output is
 * optional. Entries past the last arrival, or for unused rows, are left as they are. */
typedef struct ferry_plan_tables {
  size_t size;
  const ferry_plan* plan;
  ferry_tensor counts;     /* The input: the dispatch's. */
  ferry_tensor tokens;     /* By arrival: its source x `tokens_per_rank` + its index there. */
  ferry_tensor sources;    /* By arrival. */
  ferry_tensor slot_rows;  /* [arrivals, topk]: each slot's row here, or -1. */
  ferry_tensor row_tokens; /* By row: its token's index. */
  /* int64 [local experts, ranks], if masked: a source's first row << 32 | its number of rows. */
  ferry_tensor runs;
  ferry_tensor source_ends; /* [n]: the running total of arrivals, by source modulo n. */
  /* [local experts]: where each would end, if each started at a multiple of `alignment`. In the
   * rank layout, that is rounded up too. */
  ferry_tensor expert_ends;
  ferry_tensor totals; /* [local experts]: is increased by `counts`. */
  int32_t tokens_per_rank;
  int32_t alignment;
} ferry_plan_tables;

/* Copies rows of `x` into the expert layout, as an edited `slot_rows` lists them, for a combine. An
 * arrival's rows take those listed under their own slots, then those under its other slots, and
 * then zeros. They get the NaN row if it lists more rows than it has, lists one past the end of
 * `x`, or is no longer in its place in `tokens`. */
typedef struct ferry_slot_gather {
  size_t size;
  const ferry_plan* plan;
  ferry_tensor x;         /* Any number of rows. */
  ferry_tensor tokens;    /* As from ferry_describe_plan. */
  ferry_tensor slot_rows; /* int32 [the length of `tokens`, topk]: a row of `x`, or -1. */
  ferry_tensor fillers;   /* Two rows of as many bytes as those of `x`: zeros, and NaN. */
  ferry_tensor out;       /* Its unused rows are left as they are. */
  int32_t tokens_per_rank;
} ferry_slot_gather;

/* Turns a routing in which a token has a set of experts into a dispatch's topk_idx and weights. */
typedef struct ferry_route_lists {
  size_t size;
  ferry_tensor routing_map; /* bool [tokens, num_experts] */
  /* In place of that: int16, int32 or int64, shaped like `ids`. A repeated expert is one route. */
  ferry_tensor topk_idx;
  ferry_tensor probs; /* Optional: fp32 [tokens, num_experts]. */
  ferry_tensor
      topk_weights; /* In place of that: fp32, like topk_idx. A repeated expert's add up. */
  /* The output, [tokens, topk]: a map's experts in order, and then -1. A token with more routes
   * than that gets an id which makes the dispatch fail, and say so. */
  ferry_tensor ids;
  ferry_tensor weights; /* The output if there are probs or topk_weights: fp32, like `ids`. */
  int32_t num_experts;
} ferry_route_lists;

/* Describes a plan of the expert layout as a dense routing. */
typedef struct ferry_arrival_map {
  size_t size;
  const ferry_plan* plan;
  ferry_tensor counts;        /* The input: the dispatch's. */
  ferry_tensor padded_counts; /* int64 [local experts]: each rounded up to the plan's alignment. */
  ferry_tensor arrivals;      /* [1]: their number. */
  /* bool [plan->arrivals, local experts]. Rows past the last arrival are left as they are. */
  ferry_tensor map;
} ferry_arrival_map;

/* The local step of a weighted combine's backward pass. Gaps and unused rows are left as they are.
 */
typedef struct ferry_weighing {
  size_t size;
  const ferry_plan* plan;
  ferry_tensor counts;  /* The dispatch's. */
  ferry_tensor x;       /* bf16, fp16 or fp32, in the plan's layout. It is scaled in place. */
  ferry_tensor weights; /* fp32 [rows], contiguous: each row's factor. */
  ferry_tensor others;  /* Optional: like x. */
  ferry_tensor dots;    /* With `others`, like `weights`: gets the dot products before scaling. */
} ferry_weighing;
/* NOLINTEND(modernize-*) */

#endif /* FERRY_TYPES_H_ */
