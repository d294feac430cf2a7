// Ferry's C++17 API: the C API of ferry.h, with ownership and exceptions.
//
// It takes the C API's structs, and fills in their `size` and `allocator` itself.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "ferry/ferry.h"

namespace ferry {
// Keeps these names apart from the library's own when both are linked into one program.
inline namespace api {

class Error : public std::runtime_error {
 public:
  Error(ferry_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  [[nodiscard]] ferry_status status() const { return status_; }

 private:
  ferry_status status_;
};

// For the result of any call to the C API.
inline void throw_if_failed(ferry_status status) {
  if (status != FERRY_OK) throw Error(status, ferry_last_error());
}

// A view of a contiguous [rows, columns] array. Ferry never writes to an input.
inline ferry_tensor matrix(const void* data, int32_t dtype, int64_t rows, int64_t columns) {
  const int64_t element = (dtype & 0xffff) / 8;
  return {const_cast<void*>(data), dtype, 2, {rows, columns, 0}, {columns * element, element, 0}};
}

// A piece of the heap. It may outlive its communicator.
class Block {
 public:
  Block() = default;
  explicit Block(ferry_block* owned) : block_(owned) {}

  explicit operator bool() const { return block_ != nullptr; }
  [[nodiscard]] void* data() const { return ferry_block_data(block_.get()); }

 private:
  struct Free {
    void operator()(ferry_block* block) const { ferry_block_free(block); }
  };
  std::unique_ptr<ferry_block, Free> block_;
};

// An output. `ndim` is 0 where the operation has no such output.
struct Tensor : ferry_tensor {
  Block block;                   // Holds the memory if that is in the heap.
  std::shared_ptr<void> memory;  // Holds the memory if it came from the allocator.

  // For passing it on as an input.
  [[nodiscard]] const ferry_tensor& view() const { return *this; }
  template <class T>
  [[nodiscard]] T* as() const {
    return static_cast<T*>(data);
  }
};

// Where every row of one dispatch went. Copies share its two tables.
struct Plan : ferry_plan {
  std::shared_ptr<void> sent_memory;
  std::shared_ptr<void> received_memory;
};

// See ferry_dispatch_result.
struct Dispatched {
  Tensor x;
  Tensor scales;
  Tensor counts;
  Tensor weights;
  Tensor topk_idx;
  Plan plan;
};

// What the backward pass of a layer needs. See ferry_experts_result.
struct Kept {
  Tensor rows;
  Tensor gate_and_up;
  Plan plan;
};

// Gives memory on the communicator's device, 16-byte aligned and usable on `stream`. It fails by
// throwing or by returning null, and must not call the communicator.
using Allocator = std::function<std::shared_ptr<void>(size_t bytes, ferry_stream stream)>;

inline std::shared_ptr<void> allocate_on_host(size_t bytes, ferry_stream /*stream*/) {
  static constexpr std::align_val_t kCacheLine{64};
  return {::operator new(bytes, kCacheLine),
          [](void* data) { ::operator delete(data, kCacheLine); }};
}

namespace detail {

// Serves one operation's ferry_allocator, and holds the memory until a result takes it.
struct Outputs {
  Allocator allocator;
  ferry_stream stream;
  std::array<std::shared_ptr<void>, FERRY_OUTPUT_KINDS> memory;
  std::vector<std::shared_ptr<void>> scratch{};

  static int allocate(void* context, int32_t output, size_t bytes, ferry_tensor* tensor) noexcept {
    auto& self = *static_cast<Outputs*>(context);
    try {
      self.memory.at(output) = self.allocator(bytes, self.stream);
      if (output == FERRY_OUTPUT_SCRATCH) self.scratch.push_back(self.memory[output]);
    } catch (...) {
      return 1;  // The library tells every rank, and the call then throws.
    }
    tensor->data = self.memory[output].get();
    return 0;
  }

  template <class Args>
  void serve(Args& args) {
    args.size = sizeof args;
    args.allocator = {allocate, this};
  }

  void share_tables(const Plan& plan) {
    memory[FERRY_OUTPUT_PLAN_SENT] = plan.sent_memory;
    memory[FERRY_OUTPUT_PLAN_RECEIVED] = plan.received_memory;
  }

  Tensor take(int output, const ferry_tensor& view, ferry_block* block = nullptr) {
    return {view, Block(block), std::move(memory[output])};
  }

  Dispatched take(const ferry_dispatch_result& result) {
    return {take(FERRY_OUTPUT_X, result.x, result.x_block),
            take(FERRY_OUTPUT_SCALES, result.scales, result.scales_block),
            take(FERRY_OUTPUT_COUNTS, result.counts),
            take(FERRY_OUTPUT_WEIGHTS, result.weights),
            take(FERRY_OUTPUT_TOPK_IDX, result.topk_idx),
            {result.plan, memory[FERRY_OUTPUT_PLAN_SENT], memory[FERRY_OUTPUT_PLAN_RECEIVED]}};
  }

  Kept take(const ferry_experts_result& result) {
    return {take(FERRY_OUTPUT_X, result.rows, result.rows_block),
            take(FERRY_OUTPUT_GATE_AND_UP, result.gate_and_up),
            {result.plan, memory[FERRY_OUTPUT_PLAN_SENT], memory[FERRY_OUTPUT_PLAN_RECEIVED]}};
  }

  Tensor take(const ferry_combine_result& result) {
    return take(FERRY_OUTPUT_X, result.out, result.out_block);
  }
};

template <class T>
T sized() {
  T value{};
  value.size = sizeof value;
  return value;
}

}  // namespace detail

// An operation between its two halves. Pass it to Communicator::receive.
template <class Result>
class [[nodiscard]] Pending {
  friend class Communicator;
  explicit Pending(detail::Outputs outputs)
      : outputs_(std::make_unique<detail::Outputs>(std::move(outputs))) {}

  std::unique_ptr<detail::Outputs> outputs_;  // The library keeps its address.
  ferry_ticket ticket_ = 0;
};

class Communicator {
 public:
  // Collective. On the CPU `allocator` may be left out.
  explicit Communicator(ferry_config config, Allocator allocator = nullptr)
      : allocator_(std::move(allocator)) {
    config.size = sizeof config;
    if (!allocator_ && config.device == FERRY_DEVICE_CUDA && config.refusal == nullptr) {
      config.refusal = "a CUDA communicator needs an allocator for its outputs";
    }
    if (!allocator_) allocator_ = allocate_on_host;
    ferry_comm* comm = nullptr;
    throw_if_failed(ferry_create(&config, &comm));
    comm_.reset(comm);
  }

  // For the calls of ferry.h that own nothing, and so have no wrapper here.
  [[nodiscard]] ferry_comm* get() const { return comm_.get(); }

  [[nodiscard]] ferry_info info() const {
    auto info = detail::sized<ferry_info>();
    throw_if_failed(ferry_get_info(get(), &info));
    return info;
  }

  Dispatched dispatch(const ferry_dispatch_args& args, ferry_stream stream = nullptr) {
    return run<ferry_dispatch_result>(ferry_dispatch, args, nullptr, stream);
  }
  // Repeats an earlier dispatch's routing with new rows.
  Dispatched dispatch(const ferry_dispatch_args& args, const Plan& plan,
                      ferry_stream stream = nullptr) {
    return run<ferry_dispatch_result>(ferry_dispatch, args, &plan, stream);
  }
  Tensor combine(const ferry_combine_args& args, const Plan& plan, ferry_stream stream = nullptr) {
    return run<ferry_combine_result>(ferry_combine, args, &plan, stream);
  }

  // The whole layer. Its scratch is freed on return, so on a GPU the allocator must free in the
  // stream's order. The result is empty without `args.keep`.
  Kept experts(ferry_experts_args args, ferry_stream stream = nullptr) {
    detail::Outputs outputs{allocator_, stream, {}};
    outputs.serve(args);
    auto result = detail::sized<ferry_experts_result>();
    throw_if_failed(ferry_experts(get(), &args, stream, &result));
    return args.keep != 0 ? outputs.take(result) : Kept{};
  }
  void experts_backward(ferry_experts_backward_args args, const Kept& kept,
                        ferry_stream stream = nullptr) {
    detail::Outputs outputs{allocator_, stream, {}};
    prepare(args, &kept.plan, outputs);
    args.rows = kept.rows.view();
    args.gate_and_up = kept.gate_and_up.view();
    throw_if_failed(ferry_experts_backward(get(), &args, stream));
  }

  // Dispatch and combine in two halves. The inputs must stay alive and unchanged until `receive`.
  Pending<Dispatched> send(const ferry_dispatch_args& args, ferry_stream stream = nullptr) {
    return begin<Dispatched>(ferry_dispatch_send, args, nullptr, stream);
  }
  Pending<Dispatched> send(const ferry_dispatch_args& args, const Plan& plan,
                           ferry_stream stream = nullptr) {
    return begin<Dispatched>(ferry_dispatch_send, args, &plan, stream);
  }
  Pending<Tensor> send(const ferry_combine_args& args, const Plan& plan,
                       ferry_stream stream = nullptr) {
    return begin<Tensor>(ferry_combine_send, args, &plan, stream);
  }
  Dispatched receive(Pending<Dispatched> pending, ferry_stream stream = nullptr) {
    detail::Outputs& outputs = resume(pending, stream);
    auto result = detail::sized<ferry_dispatch_result>();
    throw_if_failed(ferry_dispatch_receive(get(), pending.ticket_, stream, &result));
    return outputs.take(result);
  }
  Tensor receive(Pending<Tensor> pending, ferry_stream stream = nullptr) {
    detail::Outputs& outputs = resume(pending, stream);
    auto result = detail::sized<ferry_combine_result>();
    throw_if_failed(ferry_combine_receive(get(), pending.ticket_, 0, stream, &result));
    return outputs.take(result);
  }

  // Memory that peers read in place when it is combine's input. Empty when the heap has no room.
  [[nodiscard]] Block allocate(size_t bytes, ferry_stream stream = nullptr) {
    ferry_block* block = nullptr;
    throw_if_failed(ferry_block_alloc(get(), bytes, stream, &block));
    return Block(block);
  }

  // Collective. Throws the error that has stuck, if any, and makes the communicator usable again.
  void check(ferry_stream stream = nullptr) { throw_if_failed(ferry_check(get(), stream)); }
  // Returns the step that every rank must resume from.
  [[nodiscard]] int64_t recover(int64_t at, ferry_stream stream = nullptr) {
    throw_if_failed(ferry_recover(get(), at, stream, &at));
    return at;
  }
  void mask(int32_t rank, ferry_stream stream = nullptr) {
    throw_if_failed(ferry_mask(get(), rank, stream));
  }
  void unmask(int32_t rank, ferry_stream stream = nullptr) {
    throw_if_failed(ferry_unmask(get(), &rank, 1, stream));
  }
  void masked_ranks(const ferry_tensor& out, ferry_stream stream = nullptr) {
    throw_if_failed(ferry_masked_ranks(get(), &out, stream));
  }
  void sleep(ferry_stream stream = nullptr) { throw_if_failed(ferry_sleep(get(), stream)); }
  void wake(ferry_stream stream = nullptr) { throw_if_failed(ferry_wake(get(), stream)); }
  // The destructor closes too, but cannot report a failure.
  void close() { throw_if_failed(ferry_close(get())); }

 private:
  struct Destroy {
    void operator()(ferry_comm* comm) const { ferry_destroy(comm); }
  };

  template <class Args>
  static void prepare(Args& args, const Plan* plan, detail::Outputs& outputs) {
    outputs.serve(args);
    if (plan == nullptr) return;
    args.plan = plan;
    outputs.share_tables(*plan);
  }

  template <class Result, class Call, class Args>
  auto run(Call call, Args args, const Plan* plan, ferry_stream stream)
      -> decltype(std::declval<detail::Outputs>().take(Result{})) {
    detail::Outputs outputs{allocator_, stream, {}};
    prepare(args, plan, outputs);
    auto result = detail::sized<Result>();
    throw_if_failed(call(get(), &args, stream, &result));
    return outputs.take(result);
  }

  template <class Result, class Call, class Args>
  Pending<Result> begin(Call call, Args args, const Plan* plan, ferry_stream stream) {
    Pending<Result> pending({allocator_, stream, {}});
    prepare(args, plan, *pending.outputs_);
    throw_if_failed(call(get(), &args, stream, &pending.ticket_));
    return pending;
  }

  template <class Result>
  static detail::Outputs& resume(Pending<Result>& pending, ferry_stream stream) {
    if (!pending.outputs_) throw Error(FERRY_ERROR_USAGE, "receive: it has been received already");
    pending.outputs_->stream = stream;
    return *pending.outputs_;
  }

  Allocator allocator_;
  std::unique_ptr<ferry_comm, Destroy> comm_;
};

}  // namespace api
}  // namespace ferry
