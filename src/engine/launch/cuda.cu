// CUDA's executor: sizes a launch's shared memory, chooses its attributes, and enqueues it.
#include "cuda/cta.cuh"
#include "cuda/device.h"
#include "engine/gemm/hopper.h"
#include "engine/launch/executor.h"
#include "engine/launch/kernels.h"
#include "engine/protocol/scratch.h"

namespace ferry {
namespace {

// The work area follows the scratch, and these say how much of it a call needs, bulk copies aside.
int work_bytes(const DispatchCall& call) { return cuda::stable_rank_work_bytes(call.plan.bins()); }
int work_bytes(const CombineCall& /*call*/) { return cuda::kGatherWorkBytes; }
// A combine also ranks its tokens, by node.
static_assert(cuda::stable_rank_work_bytes(kMaxRanks) <= cuda::kGatherWorkBytes);

template <class Call>
int work_offset(const Context& context, const Call& call) {
  return static_cast<int>(round_up(scratch_bytes(context, call), 128));
}

class CudaExecutor final : public Executor {
 public:
  explicit CudaExecutor(int device_index)
      : device_(std::make_shared<cuda::GpuDevice>(device_index)) {
    // A lazy load could wait for a peer's kernel that waits for ours.
    const cuda::RelaxedCaptureGuard guard(device_->gpu());
    for (const Kernels& kernels :
         {intranode_kernels(), internode_kernels(), intranode_kernels_with_masks(),
          internode_kernels_with_masks()}) {
      for (const void* kernel : {kernels.dispatch, kernels.combine, kernels.control})
        device_->load_kernel(kernel, shared_bytes());
    }
    for (const void* kernel : {local_kernel(), fingerprint_kernel(), signals_kernel()})
      device_->load_kernel(kernel, shared_bytes());
    cudaFuncAttributes compiled{};
    cuda::check(cudaFuncGetAttributes(&compiled, kernels_.control), "inspect a kernel");
    if (compiled.ptxVersion < 90) device_->restrict_to_sm80();
#ifdef FERRY_WITH_WGMMA
    if (!device_->has_wgmma()) return;
    cuda::gemm::load_kernels(*device_);
    launch_gemm_ = cuda::gemm::launch;
    overlap_ = overlap_kernels();
    for (const void* kernel : {overlap_.dispatch, overlap_.combine, overlap_.lone_combine})
      device_->load_kernel(kernel, shared_bytes());
#endif
  }

  [[nodiscard]] std::shared_ptr<Device> device() const override { return device_; }
  void start(const Node& node, std::function<void()> /*idle*/) override {
    const bool masks = node.settings().masks != 0;
    if (node.network() != nullptr) {
      kernels_ = masks ? internode_kernels_with_masks() : internode_kernels();
    } else if (masks) {
      kernels_ = intranode_kernels_with_masks();
    }
    if (device_->has_clusters()) most_paired_ = node.cta_budget().most_paired;
  }
  [[nodiscard]] bool synchronous() const override { return false; }
  [[nodiscard]] const char* gemm_engine() const override {
    return launch_gemm_ != nullptr ? "wgmma" : "";
  }

  void require_scratch(const Context& context, const DispatchCall& call) const override {
    require_room(context, call);
  }
  void require_scratch(const Context& context, const CombineCall& call) const override {
    require_room(context, call);
  }
  void require_scratch(const Context& context, const SignalledCall& call) const override {
    require_room(context, call);
  }

  void launch(const Launch& how, const Context& context, const DispatchCall& call) override {
    // The TMA stages take all the shared memory that is left. A rank with a small batch most likely
    // needs none, and one with no room for a stage copies through registers.
    const bool tma =
        call.header.small == 0 && (context.phases & kReceive) != 0 && has_stages(context, call);
    enqueue(kernels_.dispatch, how, context, call, work_bytes(call), tma,
            /*large=*/call.header.small == 0);
  }
  void launch(const Launch& how, const Context& context, const CombineCall& call) override {
    enqueue(kernels_.combine, how, context, call, work_bytes(call), false,
            /*large=*/call.plan.tokens > call.small_tokens);
  }
  void launch(const Launch& how, const Context& context, const SignalledCall& call) override {
    enqueue(signals_kernel(), how, context, call, work_bytes(call), false);
  }
  void launch(const Launch& how, const Context& context, const ControlCall& call) override {
    enqueue(kernels_.control, how, context, call, 0, false);
  }
  void launch(const Launch& how, const Context& context, const FingerprintCall& call) override {
    enqueue(fingerprint_kernel(), how, context, call, 0, false);
  }

  void launch(const Launch& how, const Context& context, const LocalCall& call) override {
    enqueue(local_kernel(), how, context, call, 0, false);
  }
  void launch(const Launch& how, const Context& context, const PulledDispatchCall& call) override {
    enqueue(overlap_.dispatch, how, context, call, work_bytes(call), has_stages(context, call),
            /*large=*/true);
  }
  void launch(const Launch& how, const Context& context,
              const OverlappedCombineCall& call) override {
    enqueue(overlap_.combine, how, context, call, work_bytes(call), false, /*large=*/true);
  }
  void launch(const Launch& how, const Context& context, const LoneCombineCall& call) override {
    enqueue(overlap_.lone_combine, how, context, call, work_bytes(call), false);
  }
  void launch(const Launch& how, GemmCalls calls) override {
    launch_gemm_(*device_, calls, how.ctas, static_cast<cudaStream_t>(how.stream));
  }

 private:
  [[nodiscard]] bool has_stages(const Context& context, const DispatchCall& call) const {
    return device_->uses_tma() &&
           work_offset(context, call) + cuda::kLargestStage <= shared_bytes();
  }
  [[nodiscard]] int shared_bytes() const {
    return device_->shared_bytes() -
           static_cast<int>(
               round_up(sizeof(cuda::BlockState) + sizeof(uint64_t) * cuda::kWarps, 1024));
  }

  template <class Call>
  void require_room(const Context& context, const Call& call) const {
    const auto needed = [&](const Call& of) { return work_offset(context, of) + work_bytes(of); };
    if (needed(call) <= shared_bytes()) [[likely]]
      return;
    const char* remedy = "Use fewer experts or ranks in a group";
    Call plainer = call;
    plainer.verify = false;
    if (needed(plainer) <= shared_bytes()) {
      remedy = "Unset FERRY_VERIFY";
    } else if constexpr (requires { call.columns; }) {
      plainer.columns = 0;
      if (needed(plainer) <= shared_bytes()) {
        remedy = call.verify ? "Unset FERRY_VERIFY, and combine without extra columns"
                             : "Combine without extra columns";
      }
    }
    throw Error(FERRY_ERROR_USAGE,
                text("with this many experts and ranks the call needs ", needed(call),
                     " bytes of shared memory, but this GPU has ", shared_bytes(), ". ", remedy));
  }

  template <class Call>
  void enqueue(const void* kernel, const Launch& how, const Context& context, const Call& call,
               int work, bool tma, bool large = false) const {
    const int offset = work_offset(context, call);
    const cuda::BlockSetup setup{offset, tma ? shared_bytes() - offset : work, tma};
    std::array<cudaLaunchAttribute, 2> attributes{};
    unsigned count = 0;
    if (device_->supports_pdl() && !context.doorbell) {
      attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    // A GEMM's blocks run in clusters of two. Single blocks here would strand SMs beside them.
    if (large && how.ctas <= most_paired_ && how.ctas % 2 == 0) {
      attributes[count].id = cudaLaunchAttributeClusterDimension;
      attributes[count++].val.clusterDim = {2, 1, 1};
    }
    const cudaLaunchConfig_t config{
        .gridDim = dim3(how.ctas),
        .blockDim = dim3(cuda::kThreads),
        .dynamicSmemBytes = static_cast<size_t>(offset + setup.work_bytes),
        .stream = static_cast<cudaStream_t>(how.stream),
        .attrs = attributes.data(),
        .numAttrs = count};
    const cuda::ContextGuard guard(device_->gpu());
    std::array<const void*, 3> arguments{&context, &call, &setup};
    cuda::check(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(arguments.data())),
                "launch a kernel");
  }

  std::shared_ptr<cuda::GpuDevice> device_;
  Kernels kernels_ = intranode_kernels();
  int most_paired_ = 0;
  // These are null without the fused layer.
  OverlapKernels overlap_{};
  decltype(&cuda::gemm::launch) launch_gemm_ = nullptr;
};

}  // namespace

std::unique_ptr<Executor> make_cuda_executor(int device_index) {
  return std::make_unique<CudaExecutor>(device_index);
}

}  // namespace ferry
