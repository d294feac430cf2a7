// Builds a communicator's parts in order, chooses the back end, and answers the queries of its
// state.
#include "engine/communicator.h"

#include "net/open.h"

namespace ferry {
namespace {

// Back ends are registered here. A new one also needs its FERRY_DEVICE_* constant, with a row of
// kDeviceKinds in core/device.h.
std::unique_ptr<Executor> make_executor(int device, [[maybe_unused]] int device_index) {
  if (device == FERRY_DEVICE_CPU) return make_cpu_executor();
#ifdef FERRY_WITH_CUDA
  return make_cuda_executor(device_index);
#else
  blame_environment(
      "this build of Ferry has no CUDA back end, because no CUDA toolkit was found. "
      "Reinstall it with nvcc on PATH, or use device=\"cpu\"");
#endif
}

int default_local_experts(const Node& node) {
  const Settings& settings = node.settings();
  return ExpertCounts::by_default(settings.num_experts, settings.ranks, node.rank()).local_experts;
}

}  // namespace

Communicator::Parts Communicator::Parts::real() { return {ferry::make_executor, net::open_link}; }

bool Communicator::has_cuda() {
#ifdef FERRY_WITH_CUDA
  return true;
#else
  return false;
#endif
}

ferry_memory Communicator::memory_needed(const Settings& settings) {
  return {sizeof(ferry_memory), settings.window_segment_bytes(), settings.first_heap_pages().bytes,
          Node::host_bytes(settings.ranks)};
}

int64_t Communicator::link_memory_needed(const Settings& settings, int nodes) {
  const int fewest = ceil_div(settings.ranks, kMaxPeers);
  require(nodes >= fewest && nodes <= settings.ranks, "nodes is ", nodes, ", but for ",
          settings.ranks, " ranks it must be from ", fewest, " to ", settings.ranks);
  return nodes == 1 ? 0 : LinkSizes::of(settings, nodes - 1, nodes - 1).total();
}

Communicator::Communicator(const ferry_config& config, const Parts& parts)
    : node_(
          config,
          [&](const Settings& settings) {
            executor_ = parts.make_executor(settings.device, config.device_index);
            trace_ = TraceSetup::from_environment(*executor_);
            return executor_->device();
          },
          parts.open_link),
      memory_(node_),
      heap_(std::make_shared<Heap>(node_.device(), node_.heap(node_.rank()), &memory_)),
      sequencer_(node_, *executor_, *heap_, trace_),
      dispatcher_(node_, *executor_, sequencer_, *heap_),
      combiner_(node_, *executor_, sequencer_, *heap_),
      sleeper_(node_, memory_, *heap_, sequencer_),
      local_experts_(default_local_experts(node_)) {
  log_info(text("rank ", node_.rank(), " moves rows with ", node_.device()->traits().copy_engine,
                " on ", node_.cta_budget().channels.expert_layout, " SMs or threads, ",
                node_.cta_budget().channels.rank_layout, " in the rank layout, or ",
                node_.cta_budget().small_batch_ctas, " for a small batch"));
}

void Communicator::close() {
  sleeper_.open_gate();
  sequencer_.close();
}

State& Communicator::state() const {
  return reinterpret_cast<Control*>(node_.window(node_.rank())->data())->state;
}

ferry_info Communicator::info() const {
  const std::shared_ptr<Segment>& heap = node_.heap(node_.rank());
  const auto slow = [&](SlowPath path) {
    uint64_t& calls = sequencer_.context().report->slow_calls[path];
    return static_cast<int64_t>(std::atomic_ref(calls).load(std::memory_order_relaxed));
  };
  return {.size = sizeof(ferry_info),
          .rank = node_.rank(),
          .ranks = node_.settings().ranks,
          .device_index = node_.device()->traits().index,
          .local_experts = local_experts_,
          .num_sms = node_.cta_budget().channels.expert_layout,
          .small_batch_sms = node_.cta_budget().small_batch_ctas,
          .window_bytes = node_.window(node_.rank())->bytes(),
          .heap_bytes = heap ? heap->bytes() : 0,
          .heap_used = heap_->used(),
          .host_bytes = memory_needed(node_.settings()).host_bytes,
          .copy_engine = node_.device()->traits().copy_engine,
          .identity = node_.identity(),
          .refused = node_.refused(),
          .stuck = sequencer_.stuck() ? 1 : 0,
          .position = sequencer_.stopped_at(),
          .rank_layout_sms = node_.cta_budget().channels.rank_layout,
          .link_gb_per_s = node_.device()->traits().link_gb_per_s,
          .slow_calls = {slow(kMissedWindow), slow(kMissedSchedule), slow(kMissedHeap)},
          .heap_committed = memory_.heap_committed(),
          .asleep = sleeper_.awake() ? 0 : 1,
          .timeout = node_.settings().timeout,
          .gemm_engine = executor_->gemm_engine()};
}

void Communicator::set_placement(const int32_t* table, int experts_per_rank, bool partial,
                                 ferry_stream stream) {
  const Settings& settings = node_.settings();
  require(sequencer_.idle(), "an operation is in flight; wait for it first");
  const auto placement = std::make_unique<Placement>();
  if (table != nullptr) {
    require(experts_per_rank >= 1 && experts_per_rank <= kMaxPhysicalExperts / settings.ranks,
            "the table has ", experts_per_rank, " places a rank, but must have from 1 to ",
            kMaxPhysicalExperts / settings.ranks);
    index_placement({table, static_cast<size_t>(settings.ranks) * experts_per_rank},
                    experts_per_rank, settings.num_experts, partial, *placement);
  }
  sequencer_.synchronize(stream);
  node_.device()->write(&state().placement, placement.get(), sizeof(Placement));
  dispatcher_.set_table_width(table != nullptr ? experts_per_rank : 0);
  local_experts_ = table != nullptr ? experts_per_rank : default_local_experts(node_);
}

void Communicator::expert_load(int64_t* load, bool reset, ferry_stream stream) {
  sequencer_.synchronize(stream);
  node_.device()->read(load, state().load, node_.settings().num_experts * sizeof(int64_t));
  if (reset) node_.device()->zero(state().load, sizeof(State::load));
}

void Communicator::link_bytes(int64_t* written, int64_t* read, ferry_stream stream) {
  sequencer_.synchronize(stream);
  std::array<std::array<int64_t, kMaxPeers>, 2> by_peer{};
  node_.device()->read(by_peer.data(), state().link_bytes, sizeof by_peer);
  std::fill_n(written, node_.settings().ranks, 0);
  std::fill_n(read, node_.settings().ranks, 0);
  for (const int rank : node_.members()) {
    written[rank] = by_peer[0].at(node_.topology().peer_of(rank));
    read[rank] = by_peer[1].at(node_.topology().peer_of(rank));
  }
  if (node_.network() != nullptr) node_.network()->count_bytes_sent(written);
}

}  // namespace ferry
