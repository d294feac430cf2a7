/* Ferry's C API: dispatch and combine for mixture-of-experts layers.
 *
 * Every rank of a group makes the same calls in the same order. On CUDA a call enqueues work on
 * `stream` and returns; only a dispatch without a capacity waits, for its row count.
 */
#ifndef FERRY_FERRY_H_
#define FERRY_FERRY_H_

#include "ferry/types.h"

#define FERRY_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*): this is C. */
FERRY_API const char* ferry_version(void);
/* Whether this build has the CUDA back end. Touches no driver. */
FERRY_API int ferry_has_cuda(void);
/* The message of the last call that failed on this thread. */
FERRY_API const char* ferry_last_error(void);

/* ---- Sizes. These need no device. ---- */

/* Exactly what a communicator with this configuration allocates on each rank. */
FERRY_API ferry_status ferry_memory_needed(const ferry_config* config, ferry_memory* memory);
/* What a communicator allocates besides, if its ranks are spread evenly over `nodes` nodes. */
FERRY_API ferry_status ferry_link_memory_needed(const ferry_config* config, int32_t nodes,
                                                int64_t* bytes);
/* A `window_bytes` in which `tokens` rows of `row_bytes`, scales included, take the
 * small-batch schedule in both directions. */
FERRY_API ferry_status ferry_window_needed(const ferry_config* config, int64_t tokens,
                                           int64_t row_bytes, int32_t topk, int64_t* window_bytes);

/* The bytes of a plan's two tables. Reads its tokens, arrivals, ranks, topk, experts_per_rank and
 * layout. */
FERRY_API ferry_status ferry_plan_bytes(const ferry_plan* plan, int64_t* sent, int64_t* received);

/* ---- A communicator's life. In a forked child, its calls fail and closing does nothing. ---- */

FERRY_API ferry_status ferry_create(const ferry_config* config, ferry_comm** comm);
/* Local. Waits for the work enqueued so far, then tells the peers that this rank has left. Finish
 * the operations in flight first: a large batch moves in its receive half, so peers need it. */
FERRY_API ferry_status ferry_close(ferry_comm* comm);
/* Collective, with no operation in flight. Waits for the whole device, and frees the window, the
 * heap and the link's buffers there, but keeps their addresses. Heap blocks that are live, or that
 * a graph uses, move to host memory and stay valid. Until ferry_wake, operations fail, and a
 * replayed graph gives zero counts and NaN. Ranks that are lost or closed are skipped. */
FERRY_API ferry_status ferry_sleep(ferry_comm* comm, ferry_stream stream);
/* Collective. Takes the memory again, after which old plans and graphs work as before. If any rank
 * finds no memory, all fail and stay asleep. Neither call does anything a second time. */
FERRY_API ferry_status ferry_wake(ferry_comm* comm, ferry_stream stream);
/* Closes, if need be, and frees the handle. */
FERRY_API void ferry_destroy(ferry_comm* comm);
FERRY_API ferry_status ferry_get_info(ferry_comm* comm, ferry_info* info);
FERRY_API ferry_status ferry_get_path(ferry_comm* comm, int32_t rank, ferry_path* path);
FERRY_API ferry_status ferry_get_network(ferry_comm* comm, ferry_network* network);

/* ---- Operations. ---- */

FERRY_API ferry_status ferry_dispatch(ferry_comm* comm, const ferry_dispatch_args* args,
                                      ferry_stream stream, ferry_dispatch_result* result);
FERRY_API ferry_status ferry_combine(ferry_comm* comm, const ferry_combine_args* args,
                                     ferry_stream stream, ferry_combine_result* result);

/* The same in two halves, with no SM held between them. The inputs must stay unchanged, and the
 * allocator valid, until the receive half. Every rank receives in the same order. */
FERRY_API ferry_status ferry_dispatch_send(ferry_comm* comm, const ferry_dispatch_args* args,
                                           ferry_stream stream, ferry_ticket* ticket);
/* Local. Sets `*reads` to 0 if the send half of this dispatch would read all of its inputs, so that
 * they may change at once, and to 1 if the receive half may read `x` and `scales`. */
FERRY_API ferry_status ferry_dispatch_reads_late(ferry_comm* comm, const ferry_dispatch_args* args,
                                                 int* reads);
FERRY_API ferry_status ferry_dispatch_receive(ferry_comm* comm, ferry_ticket ticket,
                                              ferry_stream stream, ferry_dispatch_result* result);
/* Gives, before the receive half, the outputs that it will fill. Needs a capacity or a plan. Blocks
 * are handed over only once, and must be kept until that half. Before it, the plan is like that
 * of a dispatch that has failed. */
FERRY_API ferry_status ferry_dispatch_reserve(ferry_comm* comm, ferry_ticket ticket,
                                              ferry_stream stream, ferry_dispatch_result* result);
FERRY_API ferry_status ferry_combine_send(ferry_comm* comm, const ferry_combine_args* args,
                                          ferry_stream stream, ferry_ticket* ticket);
/* Peers read an input in the heap where it lies, so this half ends by waiting until they have.
 * With `keep_input` it does not: the input must then stay unchanged, and the operation stays in
 * flight, until ferry_combine_release. */
FERRY_API ferry_status ferry_combine_receive(ferry_comm* comm, ferry_ticket ticket, int keep_input,
                                             ferry_stream stream, ferry_combine_result* result);
FERRY_API ferry_status ferry_combine_release(ferry_comm* comm, ferry_ticket ticket,
                                             ferry_stream stream);

/* The whole layer: a dispatch, this rank's experts, and a combine. It needs a `gemm_engine` in
 * ferry_info. `result` may be NULL without `args->keep`. */
FERRY_API ferry_status ferry_experts(ferry_comm* comm, const ferry_experts_args* args,
                                     ferry_stream stream, ferry_experts_result* result);
FERRY_API ferry_status ferry_experts_backward(ferry_comm* comm,
                                              const ferry_experts_backward_args* args,
                                              ferry_stream stream);

/* ---- Tables. Each call is one launch that involves no other rank. ---- */

/* Counts where a routing's tokens would go, under the default placement. */
FERRY_API ferry_status ferry_count_routing(ferry_comm* comm, const ferry_routing_tables* tables,
                                           ferry_stream stream);
/* Reads a plan out into tables. Call it after the receive half of the plan's dispatch. */
FERRY_API ferry_status ferry_describe_plan(ferry_comm* comm, const ferry_plan_tables* tables,
                                           ferry_stream stream);
/* Fills `out`, fp32 [rows, topk], so that its unweighted combine returns each slot's value. There
 * is one value for each row, or in the rank layout one for each entry of the dispatch's `topk_idx`.
 */
FERRY_API ferry_status ferry_keep_own_slots(ferry_comm* comm, const ferry_plan* plan,
                                            const ferry_tensor* values,
                                            const ferry_tensor* topk_idx, const ferry_tensor* out,
                                            ferry_stream stream);
FERRY_API ferry_status ferry_gather_slots(ferry_comm* comm, const ferry_slot_gather* args,
                                          ferry_stream stream);
/* These three serve a routing that has a column for each expert. */
FERRY_API ferry_status ferry_list_routes(ferry_comm* comm, const ferry_route_lists* lists,
                                         ferry_stream stream);
/* Fills `out`, fp32 [tokens, experts], with each slot's value in its expert's column, and zero in
 * the others. `topk_idx` is from ferry_list_routes, and `values` is fp32 of its shape. */
FERRY_API ferry_status ferry_spread_routes(ferry_comm* comm, const ferry_tensor* topk_idx,
                                           const ferry_tensor* values, const ferry_tensor* out,
                                           ferry_stream stream);
FERRY_API ferry_status ferry_map_arrivals(ferry_comm* comm, const ferry_arrival_map* tables,
                                          ferry_stream stream);
/* Copies those rows of `x`, which is in the plan's layout, that a combine would read. */
FERRY_API ferry_status ferry_copy_rows(ferry_comm* comm, const ferry_plan* plan,
                                       const ferry_tensor* x, const ferry_tensor* out,
                                       ferry_stream stream);
/* For the used rows of a masked bf16 `x`: 127 x its expert's scale x each value, within +-127 and
 * with ties away from zero. NaN gives 0. */
FERRY_API ferry_status ferry_to_int8(ferry_comm* comm, const ferry_tensor* x,
                                     const ferry_tensor* counts, const ferry_tensor* scales,
                                     const ferry_tensor* out, ferry_stream stream);

/* Gives each row of `x` its weight, and perhaps its dot product with another: see ferry_weighing.
 */
FERRY_API ferry_status ferry_weigh_rows(ferry_comm* comm, const ferry_weighing* args,
                                        ferry_stream stream);
/* Clears the rows that a capacity left unused in `x`, which is in the plan's layout. */
FERRY_API ferry_status ferry_zero_unused_rows(ferry_comm* comm, const ferry_plan* plan,
                                              const ferry_tensor* counts, const ferry_tensor* x,
                                              ferry_stream stream);
/* The same for scales that arrived as FERRY_SCALES_SWIZZLED. */
FERRY_API ferry_status ferry_zero_unused_swizzled(ferry_comm* comm, const ferry_plan* plan,
                                                  const ferry_tensor* counts,
                                                  const ferry_tensor* scales, ferry_stream stream);

/* ---- Errors. ---- */

/* Takes this rank's part in an operation (a FERRY_OP_*) whose input the caller has found bad, so
 * that every rank fails with `reason`. `host_waits` says whether that operation would have waited
 * for its row count. Always returns an error. */
FERRY_API ferry_status ferry_refuse(ferry_comm* comm, int32_t op, int host_waits,
                                    const char* reason, ferry_stream stream);
/* Collective. Waits for this rank's operations, returns the error that has stuck, if any, and
 * makes the communicator usable again, unless the error stopped the ranks in different operations.
 */
FERRY_API ferry_status ferry_check(ferry_comm* comm, ferry_stream stream);
/* Collective. Ends whatever is under way, makes the communicator usable again wherever the ranks
 * stopped, and gives the lowest `at` of any rank: the step that all must resume from. */
FERRY_API ferry_status ferry_recover(ferry_comm* comm, int64_t at, ferry_stream stream,
                                     int64_t* resume_at);
/* Gives up in an operation that has begun, as when its input has been overwritten, so that every
 * rank fails with `reason`. `ticket` is 0 for a whole call. Always returns an error, which sticks.
 */
FERRY_API ferry_status ferry_abandon(ferry_comm* comm, int32_t op, ferry_ticket ticket,
                                     const char* reason, ferry_stream stream);

/* Sets `lost`, a host array [ranks], to 1 for each rank that is known to have died, closed or gone
 * out of reach, and to 0 for the others. Local, and waits for nothing. */
FERRY_API ferry_status ferry_lost_ranks(ferry_comm* comm, uint8_t* lost);

/* ---- Masks, in a communicator that was made with them. ---- */

/* Operations from now on pass over `rank`, on every rank. They do so by themselves for one that
 * dies or is late. Waits for this rank's work so far, and for the other hosts' threads to agree. */
FERRY_API ferry_status ferry_mask(ferry_comm* comm, int32_t rank, ferry_stream stream);
/* Takes back those of `ranks` that are masked and alive. Every rank calls it between the same two
 * operations, the returning ones included. Waits for this rank's work so far. */
FERRY_API ferry_status ferry_unmask(ferry_comm* comm, const int32_t* ranks, int32_t count,
                                    ferry_stream stream);
/* Enqueues the filling of `out`, int32 [ranks], with 1 for each masked rank. If this rank is left
 * out, or an error has stuck, every entry is 1. */
FERRY_API ferry_status ferry_masked_ranks(ferry_comm* comm, const ferry_tensor* out,
                                          ferry_stream stream);

/* ---- The heap. ---- */

/* `*block` is NULL when the heap has no room. Every stream that uses a block must outlive it. */
FERRY_API ferry_status ferry_block_alloc(ferry_comm* comm, size_t bytes, ferry_stream stream,
                                         ferry_block** block);
FERRY_API void* ferry_block_data(const ferry_block* block);
/* Says that `stream` uses the block that holds `address`, if one does. Ferry's own operations need
 * not be declared. After FERRY_ANY_STREAM none need be, but once the block is freed its memory
 * comes back only when the whole device has caught up. */
FERRY_API ferry_status ferry_record_stream(ferry_comm* comm, const void* address,
                                           ferry_stream stream);
/* The memory is reused after the work enqueued so far on every stream that used it. */
FERRY_API void ferry_block_free(ferry_block* block);
FERRY_API int ferry_in_heap(ferry_comm* comm, const void* address);

/* ---- Placement and load. ---- */

/* `table` is a host array [ranks, experts_per_rank] of expert ids, with -1 for an empty place;
 * NULL restores the default. Every rank sets the same table between the same two operations. */
FERRY_API ferry_status ferry_set_placement(ferry_comm* comm, const int32_t* table,
                                           int32_t experts_per_rank, ferry_stream stream);
/* The same, but experts may have no place, as when their ranks are lost. Their slots go nowhere. */
FERRY_API ferry_status ferry_set_partial_placement(ferry_comm* comm, const int32_t* table,
                                                   int32_t experts_per_rank, ferry_stream stream);
/* Rows that the whole group has routed to each expert: a host array [num_experts]. Waits. */
FERRY_API ferry_status ferry_expert_load(ferry_comm* comm, int64_t* load, int reset,
                                         ferry_stream stream);
/* Bytes of rows that this rank has written to, and read from, each peer's memory: two host arrays
 * [ranks]. For a rank of another node, all the bytes sent to it count as written. Waits. */
FERRY_API ferry_status ferry_link_bytes(ferry_comm* comm, int64_t* written, int64_t* read,
                                        ferry_stream stream);
/* NOLINTEND(modernize-*) */

#ifdef __cplusplus
}
#endif

#endif /* FERRY_FERRY_H_ */
