// The native engine of a ferry_ep.Communicator. ferry_ep/engines/interface.py documents the methods
// that Python calls.
#pragma once

#include <unistd.h>

#include <list>
#include <map>

#include "records.h"
#include "tensors.h"
#include "values.h"

namespace ferry::binding {

// A plan, with the two tensors that hold its tables and so keep them alive.
struct Plan {
  ferry_plan plan;
  nb::object sent;
  nb::object received;
  int device_index;
  std::array<ferry_stream, 2> streams;  // The streams on which the tables were allocated.
  bool written = true;  // False from `dispatch_reserve` until the receive half has succeeded.
  // Only Python uses these two, which ferry_ep/plans.py describes.
  nb::object returned_weights = nb::tuple();
  nb::object zeroed = nb::bool_(false);
};

void bind_plans(nb::module_& module);

class Communicator {
 public:
  // `frameworks` is a ferry_ep.frameworks.Frameworks. `poll`, unless it is None, is called while
  // the constructor waits for its peers, and can end that wait by raising.
  Communicator(int rank, int ranks, nb::object all_gather, nb::object poll,
               const nb::dict& settings, nb::object frameworks);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  [[nodiscard]] ferry_comm* handle() const { return handle_; }
  [[nodiscard]] int device_index() const { return device_index_; }
  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] int num_experts() const { return num_experts_; }
  [[nodiscard]] ferry_stream stream() const;

  // Runs a call of the C API without the GIL, and raises its error.
  template <class Call>
  void invoke(Call call) {
    run(call, nullptr);
    interruption_.raise_if_held();
  }

  // A dispatch returns a ferry_ep.Dispatched. `options` is a named tuple from ferry_ep/options.py.
  nb::object dispatch(nb::handle x, nb::handle ids, nb::handle weights, nb::handle options);
  ferry_ticket dispatch_send(nb::handle x, nb::handle ids, nb::handle weights, nb::handle options,
                             bool copy, nb::object guard);
  nb::object dispatch_reserve(ferry_ticket ticket);
  nb::object dispatch_receive(ferry_ticket ticket);
  nb::object combine(nb::handle x, nb::handle plan, nb::handle options);
  ferry_ticket combine_send(nb::handle x, nb::handle plan, nb::handle options, nb::object guard);
  nb::object combine_receive(ferry_ticket ticket, bool keep_input);
  void combine_release(ferry_ticket ticket);
  nb::object experts(nb::handle x, nb::handle ids, nb::handle weights, nb::handle mlps,
                     nb::handle given);
  void experts_backward(nb::handle gradient, nb::handle plan, nb::handle rows,
                        nb::handle gate_and_up, nb::handle mlps, nb::handle given);
  void refuse(nb::handle operation, nb::handle reason, bool host_waits);
  void abandon(nb::handle operation, nb::handle reason);

  // The local kernels, which involve no other rank.
  void count_routing(nb::handle ids, nb::handle outputs, nb::handle block);
  void describe_plan(nb::handle plan, nb::handle counts, nb::handle outputs,
                     nb::handle tokens_per_rank, nb::handle alignment);
  void keep_own_slots(nb::handle plan, nb::handle values, nb::handle ids, nb::handle out);
  void list_routes(nb::handle routing, nb::handle num_experts, nb::handle ids, nb::handle weights);
  void spread_routes(nb::handle ids, nb::handle values, nb::handle out);
  void map_arrivals(nb::handle plan, nb::handle counts, nb::handle padded_counts,
                    nb::handle arrivals, nb::handle map);
  void gather_slots(nb::handle plan, nb::handle x, nb::handle tokens, nb::handle slot_rows,
                    nb::handle fillers, nb::handle out, nb::handle tokens_per_rank);
  void copy_rows(nb::handle plan, nb::handle x, nb::handle out);
  void masked_ranks(nb::handle out);
  void to_int8(nb::handle x, nb::handle counts, nb::handle scales, nb::handle out);
  void weigh_rows(nb::handle plan, nb::handle counts, nb::handle x, nb::handle weights,
                  nb::handle others, nb::handle dots);
  void zero_unused_rows(nb::handle plan, nb::handle counts, nb::handle x, bool swizzled);

  std::optional<Block> allocate(size_t bytes, bool exposed);
  void set_placement(const std::optional<std::vector<int32_t>>& table, int width, bool partial);
  std::optional<Plan> join_plan(const nb::bytes& bytes, nb::handle sent, nb::handle received);
  void check(const std::vector<ferry_ticket>& held);
  int64_t recover(int64_t at);
  void sleep(const std::vector<ferry_ticket>& held);
  void wake();
  void close();
  void close_if_idle();

 private:
  // The state of one call. Between the send and the receive half it is kept in `pending_`.
  struct PendingOp {
    int op;               // FERRY_OP_*, or 0 for a local kernel.
    ferry_stream stream;  // The stream of the send half.
    std::unique_ptr<Tensors> tensors;
    nb::object plan;        // The caller's plan, or the one that the dispatch has made.
    nb::object guard;       // None, or a function that says why the receive half must not run.
    nb::object reserved;    // The Dispatched that dispatch_reserve gave, if it was called.
    bool received = false;  // A combine has its result, but its input is not released yet.
  };

  static int gather(void* self, const void* mine, void* all, size_t bytes) noexcept;
  static int poll_signals(void* self) noexcept;
  [[noreturn]] void fail(ferry_status status, const Tensors* tensors);

  template <class Call>
  void run(Call call, const Tensors* tensors) {
    ferry_status status = FERRY_OK;
    ++running_calls_;
    {
      const nb::gil_scoped_release released;
      status = call();
    }
    --running_calls_;
    if (status != FERRY_OK) fail(status, tensors);
  }
  // A call may succeed although a signal handler has raised. So `take` gets the heap blocks or the
  // ticket that the call returned before that exception is raised, or nothing would free them.
  template <class Call, class Take>
  auto operate(const PendingOp& pending, Call call, Take take) {
    run(call, pending.tensors.get());
    auto taken = take();
    interruption_.raise_if_held();
    return taken;
  }

  const Framework& framework_of(nb::handle tensor, const char* name);
  ferry_tensor view(PendingOp& pending, nb::handle tensor, const char* name,
                    Framework::Need need = Framework::Need::kRows);
  ferry_tensor view_if_given(PendingOp& pending, nb::handle tensor, const char* name,
                             Framework::Need need = Framework::Need::kRows);
  void read_rules(PendingOp& pending, nb::handle given, ferry_dispatch_args& args);
  const ferry_plan* borrow_plan(PendingOp& pending, nb::handle plan) const;
  // Runs `read`, which checks this rank's arguments. If it throws, the operation fails on every
  // rank, so that no peer is left waiting.
  template <class Read>
  void read_or_refuse(const PendingOp& pending, bool host_waits, Read read) {
    std::string reason;
    try {
      return read();
    } catch (const BadInput& error) {
      reason = error.what();
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      reason = text_of(error.value());
    }
    invoke([&] {
      return ferry_refuse(handle_, pending.op, host_waits ? 1 : 0, reason.c_str(), pending.stream);
    });
  }
  ferry_mlps read_mlps(PendingOp& pending, MlpsRecord mlps);
  nb::object new_plan(const PendingOp& pending, const ferry_plan& plan, ferry_stream stream) const;
  ferry_dispatch_args dispatch_args(PendingOp& pending, nb::handle x, nb::handle ids,
                                    nb::handle weights, DispatchOptions options, bool copy = false);
  void read_signals(PendingOp& pending, nb::handle given, ferry_combine_args& args);
  ferry_combine_args combine_args(PendingOp& pending, nb::handle x, nb::handle plan,
                                  CombineOptions options, bool in_halves);
  nb::object dispatched(PendingOp& pending, const ferry_dispatch_result& result,
                        ferry_stream stream) const;
  nb::object combined(PendingOp& pending, const ferry_combine_result& result) const;
  [[nodiscard]] Block expose(ferry_block* block) const;
  ferry_ticket keep(ferry_ticket ticket, PendingOp& pending);
  void finish_all_but(const std::vector<ferry_ticket>& held);
  void require_no_signal_handler() const;
  PendingOp resume(ferry_ticket ticket, ferry_stream stream);

  ferry_comm* handle_ = nullptr;
  int ranks_;
  pid_t owner_ = ::getpid();
  int running_calls_ = 0;  // Calls of the C API that have not returned yet.
  int num_experts_ = 0;
  int device_index_ = -1;
  bool partial_ = false;   // Whether the placement leaves an expert out.
  nb::object all_gather_;  // This is used during construction only.
  nb::object poll_;        // So is this.
  nb::object dispatched_type_ = nb::module_::import_("ferry_ep.results").attr("Dispatched");
  nb::object frameworks_;
  nb::object current_stream_;
  std::list<Framework> known_frameworks_;
  std::map<ferry_ticket, PendingOp> pending_;
  Interruption interruption_;
};

}  // namespace ferry::binding
