// A communicator's construction, callbacks, errors and end. operations.cpp has dispatch and
// combine.
#include "communicator.h"

#include <algorithm>
#include <cstring>

#include "config.h"
#include "values.h"

namespace ferry::binding {

Communicator::Communicator(int rank, int ranks, nb::object all_gather, nb::object poll,
                           const nb::dict& settings, nb::object frameworks)
    : ranks_(ranks),
      all_gather_(std::move(all_gather)),
      poll_(std::move(poll)),
      frameworks_(std::move(frameworks)) {
  ferry_config config{.size = sizeof config,
                      .rank = rank,
                      .ranks = ranks,
                      .all_gather = &gather,
                      .interrupted = &poll_signals,
                      .context = this};
  std::string refusal;
  try {
    read_settings(settings, config);
  } catch (const BadInput& error) {
    refusal = error.what();
    config.refusal = refusal.c_str();
  }
  num_experts_ = config.num_experts;
  try {
    invoke([&] { return ferry_create(&config, &handle_); });
    all_gather_.reset();
    poll_ = nb::none();
    ferry_info info{.size = sizeof info};
    raise_unless_ok(ferry_get_info(handle_, &info));
    device_index_ = info.device_index;
    current_stream_ = frameworks_.attr("bind")(device_index_);
  } catch (...) {
    ferry_destroy(handle_);
    throw;
  }
}

Communicator::~Communicator() {
  const nb::error_scope unwinding;
  try {
    close();
  } catch (const std::exception&) {
    // A destructor has nobody to tell.
  }
  ferry_destroy(handle_);
}

ferry_stream Communicator::stream() const {
  if (current_stream_.is_none()) return nullptr;
  return reinterpret_cast<ferry_stream>(
      nb::cast<uintptr_t>(current_stream_()));  // NOLINT(*-to-ptr)
}

int Communicator::gather(void* self, const void* mine, void* all, size_t bytes) noexcept {
  auto& ep = *static_cast<Communicator*>(self);
  const nb::gil_scoped_acquire gil;
  try {
    const nb::list parts(ep.all_gather_(nb::bytes(mine, bytes)));
    if (parts.size() != static_cast<size_t>(ep.ranks_)) return 1;
    for (size_t p = 0; p < parts.size(); ++p) {
      // A peer with another version of Ferry may send more or fewer bytes. They begin with its
      // version, from which the engine makes the error.
      const nb::bytes part{nb::handle(parts[p])};
      std::memcpy(static_cast<char*>(all) + p * bytes, part.data(), std::min(bytes, part.size()));
    }
    return 0;
  } catch (nb::python_error& error) {
    ep.interruption_.hold(std::move(error));
    return 1;
  }
}

int Communicator::poll_signals(void* self) noexcept {
  auto& ep = *static_cast<Communicator*>(self);
  const nb::gil_scoped_acquire gil;
  ep.interruption_.poll();
  try {
    if (!ep.poll_.is_none() && !ep.interruption_.held()) ep.poll_();
  } catch (nb::python_error& error) {
    ep.interruption_.hold(std::move(error));
  }
  return ep.interruption_.held() ? 1 : 0;
}

void Communicator::fail(ferry_status status, const Tensors* tensors) {
  interruption_.raise_if_held();
  std::string message = ferry_last_error();
  if (tensors != nullptr && tensors->failure) {
    message += ". The framework said: " + text_of(tensors->failure->value());
  }
  raise(status, message);
}

// The C API refuses such a call too, but by then the binding would have dropped the tensors of an
// operation that is still running.
void Communicator::require_no_signal_handler() const {
  if (!interruption_.inside_handler()) return;
  raise(FERRY_ERROR_USAGE,
        "a signal handler called the communicator during another call; raise an exception instead");
}

// Finishes, oldest first, the operations that nobody will wait for. A large batch moves in its
// receive half, so the peers may depend on that half running.
void Communicator::finish_all_but(const std::vector<ferry_ticket>& held) {
  require_no_signal_handler();
  for (auto it = pending_.begin(); it != pending_.end();) {
    const ferry_ticket ticket = it->first;
    try {
      if (std::ranges::find(held, ticket) != held.end()) {
        // Its holder will wait for it.
      } else if (it->second.op == FERRY_OP_DISPATCH) {
        dispatch_receive(ticket);
      } else if (it->second.received) {
        combine_release(ticket);
      } else {
        combine_receive(ticket, false);
      }
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;  // Nobody asked for its result.
    }
    it = pending_.upper_bound(ticket);
  }
}

void Communicator::check(const std::vector<ferry_ticket>& held) {
  finish_all_but(held);
  ferry_stream current = stream();
  invoke([&] { return ferry_check(handle_, current); });
}

void Communicator::sleep(const std::vector<ferry_ticket>& held) {
  finish_all_but(held);
  ferry_stream current = stream();
  invoke([&] { return ferry_sleep(handle_, current); });
}

void Communicator::wake() {
  ferry_stream current = stream();
  invoke([&] { return ferry_wake(handle_, current); });
}

int64_t Communicator::recover(int64_t at) {
  require_no_signal_handler();
  ferry_stream current = stream();
  invoke([&] { return ferry_recover(handle_, at, current, &at); });
  pending_.clear();
  return at;
}

// Neither torch nor Paddle tracks which streams use memory that it does not own. So the heap must
// assume that any stream may use a block that the caller gets.
Block Communicator::expose(ferry_block* block) const {
  if (block != nullptr && device_index_ >= 0) {
    ferry_record_stream(handle_, ferry_block_data(block), FERRY_ANY_STREAM);
  }
  return Block(block);
}

std::optional<Block> Communicator::allocate(size_t bytes, bool exposed) {
  ferry_stream current = stream();
  ferry_block* block = nullptr;
  invoke([&] { return ferry_block_alloc(handle_, bytes, current, &block); });
  if (block == nullptr) return std::nullopt;
  return exposed ? expose(block) : Block(block);
}

void Communicator::set_placement(const std::optional<std::vector<int32_t>>& table, int width,
                                 bool partial) {
  static constexpr int32_t kEmpty = 0;
  const int32_t* experts = !table ? nullptr : table->empty() ? &kEmpty : table->data();
  ferry_stream current = stream();
  const auto set = partial ? ferry_set_partial_placement : ferry_set_placement;
  invoke([&] { return set(handle_, experts, width, current); });
  partial_ = partial;
}

void Communicator::close() {
  // A forked child shares the window, but the operations in flight are its parent's to finish.
  if (owner_ != ::getpid()) return;
  finish_all_but({});
  invoke([&] { return ferry_close(handle_); });
}

void Communicator::close_if_idle() {
  if (running_calls_ == 0) close();
}

}  // namespace ferry::binding
