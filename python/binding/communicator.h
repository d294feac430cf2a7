// The native half of ferry_ep.Communicator.
#pragma once

#include <unistd.h>

#include <list>
#include <map>

#include "tensors.h"

namespace ferry::binding {

// Keeps a plan's tables alive.
struct Plan {
  ferry_plan plan;
  nb::object sent;
  nb::object received;
  int device_index;
  std::array<ferry_stream, 2> streams;  // On which they were allocated.
  // ferry_ep.Plan says what these two are.
  nb::object issued = nb::tuple();
  nb::object zeroed = nb::bool_(false);
};

void bind_plans(nb::module_& module);

class Communicator {
 public:
  // `frameworks` is a ferry_ep.frameworks.Frameworks. `poll`, unless it is None, is called while
  // the construction waits, and ends that by raising.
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

  nb::tuple dispatch(nb::handle x, nb::handle ids, nb::handle weights, const nb::tuple& options);
  // With `copy`, x is copied if the receive half would read it.
  ferry_ticket dispatch_send(nb::handle x, nb::handle ids, nb::handle weights,
                             const nb::tuple& options, bool copy, nb::object guard);
  nb::tuple dispatch_reserve(ferry_ticket ticket);
  nb::tuple dispatch_receive(ferry_ticket ticket);
  nb::object combine(nb::handle x, nb::handle plan, const nb::tuple& options);
  ferry_ticket combine_send(nb::handle x, nb::handle plan, const nb::tuple& options,
                            nb::object guard);
  nb::object combine_receive(ferry_ticket ticket, bool keep_input);
  void combine_release(ferry_ticket ticket);
  void refuse(nb::handle operation, nb::handle reason, bool host_waits);
  void abandon(nb::handle operation, nb::handle reason);
  // Null if the heap has no room. A block that is not `exposed` is used only by Ferry's own calls.
  std::optional<Block> allocate(size_t bytes, bool exposed);
  void set_placement(const std::optional<std::vector<int32_t>>& table, int width, bool partial);
  // ferry_ep/tables.py says what these tuples hold.
  void count_routing(const nb::tuple& tensors, nb::handle block);
  void describe_plan(nb::handle plan, const nb::tuple& tensors, nb::handle tokens_per_rank,
                     nb::handle alignment);
  void keep_own_slots(nb::handle plan, const nb::tuple& tensors);
  void copy_rows(nb::handle plan, const nb::tuple& tensors);
  void to_int8(const nb::tuple& tensors);
  void weigh_rows(nb::handle plan, const nb::tuple& tensors);
  void zero_unused_rows(nb::handle plan, const nb::tuple& tensors);
  // The inverse of Plan.parts. Nothing, if they are another route's.
  std::optional<Plan> join_plan(const nb::bytes& bytes, nb::handle sent, nb::handle received);
  // First finishes the operations in flight that nobody holds a ticket for.
  void check(const std::vector<ferry_ticket>& held);
  int64_t recover(int64_t at);
  void close();
  // At exit, when a thread that is inside a call may never come out.
  void close_if_idle();

 private:
  struct Flight {
    int op;
    ferry_stream stream;  // Of its first half.
    std::unique_ptr<Tensors> tensors;
    nb::object plan;   // The one that was passed in, if any.
    nb::object guard;  // Between the halves: gives the reason, if an input has changed, or None.
    bool received = false;
  };

  static int gather(void* self, const void* mine, void* all, size_t bytes) noexcept;
  static int poll_signals(void* self) noexcept;
  [[noreturn]] void fail(ferry_status status, const Tensors* tensors);

  template <class Call>
  void run(Call call, const Tensors* tensors) {
    ferry_status status = FERRY_OK;
    ++calls_;
    {
      const nb::gil_scoped_release released;
      status = call();
    }
    --calls_;
    if (status != FERRY_OK) fail(status, tensors);
  }
  // A call may succeed although a signal handler has raised. So `take` first gets the blocks or the
  // ticket that it gave, or nothing would ever free them.
  template <class Call, class Take>
  auto operate(const Flight& flight, Call call, Take take) {
    run(call, flight.tensors.get());
    auto taken = take();
    interruption_.raise_if_held();
    return taken;
  }

  const Framework& framework_of(nb::handle tensor, const char* name);
  ferry_tensor view(Flight& flight, nb::handle tensor, const char* name,
                    Framework::Need need = Framework::Need::kRows);
  ferry_tensor view_if_given(Flight& flight, nb::handle tensor, const char* name,
                             Framework::Need need = Framework::Need::kRows);
  void read_rules(Flight& flight, nb::handle given, ferry_dispatch_args& args);
  const ferry_plan* borrow_plan(Flight& flight, nb::handle plan) const;
  template <class Read>
  void read_or_refuse(const Flight& flight, bool host_waits, Read read);
  ferry_dispatch_args dispatch_args(Flight& flight, nb::handle x, nb::handle ids,
                                    nb::handle weights, const nb::tuple& options,
                                    bool copy = false);
  ferry_combine_args combine_args(Flight& flight, nb::handle x, nb::handle plan,
                                  const nb::tuple& options, bool in_halves);
  nb::tuple dispatched(Flight& flight, const ferry_dispatch_result& result,
                       ferry_stream stream) const;
  nb::object combined(Flight& flight, const ferry_combine_result& result) const;
  [[nodiscard]] Block expose(ferry_block* block) const;
  ferry_ticket keep(ferry_ticket ticket, Flight& flight);
  void finish_all_but(const std::vector<ferry_ticket>& held);
  void require_no_signal_handler() const;
  Flight resume(ferry_ticket ticket, ferry_stream stream);

  ferry_comm* handle_ = nullptr;
  int ranks_;
  pid_t owner_ = ::getpid();
  int calls_ = 0;  // Under way.
  int num_experts_ = 0;
  int device_index_ = -1;
  bool partial_ = false;   // Whether the placement leaves an expert out.
  nb::object all_gather_;  // These two during construction only.
  nb::object poll_;
  nb::object frameworks_;
  nb::object current_stream_;
  std::list<Framework> known_;
  std::map<ferry_ticket, Flight> flights_;
  Interruption interruption_;
};

}  // namespace ferry::binding
