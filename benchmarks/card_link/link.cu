// A stand-in for a NIC, between processes that share one GPU. It takes UCX's place in a build of
// libferry that is only for measuring Ferry's own cost. Envelopes go through shared host memory,
// and a small kernel copies each batch of payloads: the receiver's for a chunk, and the sender's
// for a put.
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <thread>

#include "core/error.h"
#include "core/segment.h"
#include "cuda/memory.h"
#include "engine/group/fd_exchange.h"
#include "engine/protocol/network.h"
#include "net/open.h"

namespace ferry::net {
namespace {

using cuda::check;

struct Copy {
  const std::byte* from;
  std::byte* to;
  size_t bytes;  // Whole vectors, as chunks are.
};
struct Batch {
  static constexpr int kMost = 64;
  static constexpr int kBlocks = 16;
  static constexpr int kThreads = 256;
  Copy copies[kMost];
  int count;
};

// `done` counts the copies that have landed.
__global__ void copy_batch(const __grid_constant__ Batch batch, unsigned* blocks, uint64_t* done,
                           uint64_t total) {
  constexpr int kLoads = 8;
  constexpr size_t kStride = Batch::kBlocks * Batch::kThreads;
  for (int i = 0; i < batch.count; ++i) {
    const auto* from = reinterpret_cast<const uint4*>(batch.copies[i].from);
    auto* to = reinterpret_cast<uint4*>(batch.copies[i].to);
    const size_t end = batch.copies[i].bytes / sizeof(uint4);
    for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < end; at += kLoads * kStride) {
      uint4 values[kLoads] = {};
      for (int k = 0; k < kLoads; ++k) {
        if (at + k * kStride < end) values[k] = __ldcv(from + at + k * kStride);
      }
      for (int k = 0; k < kLoads; ++k) {
        if (at + k * kStride < end) to[at + k * kStride] = values[k];
      }
    }
  }
  __threadfence();
  __syncthreads();
  if (threadIdx.x != 0 || atomicInc(blocks, Batch::kBlocks - 1) != Batch::kBlocks - 1) return;
  __threadfence_system();
  *static_cast<volatile uint64_t*>(done) = total;
}

struct Address {
  pid_t pid;
  int descriptor;
  Nonce fd_exchange;
};

// Any process may add a letter to it.
struct Postbox {
  static constexpr size_t kLetters = 1024;
  struct Letter {
    std::atomic<uint64_t> number;
    pid_t sender;
    size_t envelope_bytes;
    size_t payload_bytes;
    ptrdiff_t offset;  // In the sender's GPU memory, or -1 if the payload is in the letter.
    std::array<std::byte, Link::kLargestEnvelope> envelope;
    std::array<std::byte, Link::kLargestKey> payload;
  };
  alignas(64) std::atomic<uint64_t> written;
  alignas(64) std::atomic<uint64_t> read;
  std::array<Letter, kLetters> letters;

  static Postbox& in(const Segment& segment) { return *reinterpret_cast<Postbox*>(segment.data()); }
  // Page faults would otherwise be most of the cost of the first thousand letters.
  static std::shared_ptr<Segment> touched(std::shared_ptr<Segment> segment) {
    ::madvise(segment->data(), segment->bytes(), MADV_POPULATE_WRITE);
    return segment;
  }
};

class Copier {
 public:
  Copier() {
    int least = 0;
    int most = 0;
    check(cudaDeviceGetStreamPriorityRange(&least, &most), "find the stream priorities");
    check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, most), "create a stream");
    check(cudaHostAlloc(&done_, sizeof *done_, cudaHostAllocMapped), "allocate pinned memory");
    check(cudaMalloc(&blocks_, sizeof *blocks_), "allocate GPU memory");
    check(cudaMemsetAsync(blocks_, 0, sizeof *blocks_, stream_), "zero GPU memory");
    launch();  // Loading the kernel later could wait for one of Ferry's.
    check(cudaStreamSynchronize(stream_), "load a kernel");
  }
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;
  ~Copier() {
    cudaStreamSynchronize(stream_);
    cudaStreamDestroy(stream_);
    cudaFree(blocks_);
    cudaFreeHost(done_);
  }

  // Returns the copy's number.
  uint64_t add(const Copy& copy) {
    if (batch_.count == Batch::kMost) launch();
    batch_.copies[batch_.count++] = copy;
    return ++added_;
  }
  [[nodiscard]] uint64_t done() const { return std::atomic_ref(*done_).load(); }
  // A batch grows while the one before it runs, which keeps the launches few.
  bool progress() {
    if (batch_.count == 0 || done() + batch_.count < added_) return false;
    launch();
    return true;
  }

 private:
  void launch() {
    const cudaLaunchConfig_t config{
        .gridDim = Batch::kBlocks, .blockDim = Batch::kThreads, .stream = stream_};
    check(cudaLaunchKernelEx(&config, copy_batch, batch_, blocks_, done_, added_), "launch a copy");
    batch_.count = 0;
  }

  cudaStream_t stream_ = nullptr;
  uint64_t* done_ = nullptr;
  unsigned* blocks_ = nullptr;
  uint64_t added_ = 0;
  Batch batch_{};
};

class HostPayload final : public Payload {
 public:
  explicit HostPayload(Bytes bytes) : bytes_(bytes.begin(), bytes.end()) {}
  [[nodiscard]] size_t bytes() const override { return bytes_.size(); }
  void fetch(std::byte* to) override { std::ranges::copy(bytes_, to); }
  State state() override { return State::kLanded; }

 private:
  std::vector<std::byte> bytes_;
};

class GpuPayload final : public Payload {
 public:
  GpuPayload(Copier& copier, Bytes from) : copier_(copier), from_(from) {}
  [[nodiscard]] size_t bytes() const override { return from_.size(); }
  void fetch(std::byte* to) override { number_ = copier_.add({from_.data(), to, from_.size()}); }
  State state() override { return copier_.done() >= number_ ? State::kLanded : State::kMoving; }

 private:
  Copier& copier_;
  Bytes from_;
  uint64_t number_ = 0;
};

// Registered GPU memory, which a link knows only by its address, in the form that FdExchange sends.
class Registered final : public Segment {
 public:
  explicit Registered(std::span<std::byte> memory) {
    data_ = memory.data();
    bytes_ = static_cast<int64_t>(memory.size());
  }

  [[nodiscard]] Descriptor share(Range /*range*/) const override {
    static const auto retain = reinterpret_cast<decltype(&cuMemRetainAllocationHandle)>(
        ::dlsym(::dlopen("libcuda.so.1", RTLD_NOW), "cuMemRetainAllocationHandle"));
    const cuda::RelaxedCaptureGuard guard(cuda::Gpu::open(-1));
    CUmemGenericAllocationHandle handle = 0;
    int fd = -1;
    check(retain(&handle, data_), "find the boxes' memory");
    check(cuda::driver().export_handle(&fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
          "share GPU memory");
    cuda::driver().release(handle);
    return Descriptor(fd);
  }
};

class CardLink final : public Link {
 public:
  [[nodiscard]] const LinkTraits& traits() const override { return traits_; }
  bool register_memory(std::span<std::byte> memory, bool on_gpu) override {
    require(on_gpu, "the test link takes only GPU memory");
    boxes_ = memory;
    return true;
  }
  void unregister_memory(std::span<std::byte> /*memory*/) override { mapped_.clear(); }
  [[nodiscard]] std::vector<std::byte> address() const override {
    const Bytes bytes = std::as_bytes(std::span(&address_, 1));
    return {bytes.begin(), bytes.end()};
  }
  void connect(int peer, Bytes address) override {
    Address other{};
    std::memcpy(&other, address.data(), sizeof other);
    const Descriptor file(
        ::open(text("/proc/", other.pid, "/fd/", other.descriptor).c_str(), O_RDWR | O_CLOEXEC));
    check_system(file.get(), "open a peer's postbox");
    fd_exchanges_[peer] = other.fd_exchange;
    postboxes_[peer] = Postbox::touched(map_host_segment(file, sizeof(Postbox)));
  }
  [[nodiscard]] Transport transport(int /*peer*/) const override { return {"copy/card"}; }

  void send(int peer, Bytes envelope, Bytes payload) override {
    Postbox& box = Postbox::in(*postboxes_.at(peer));
    const uint64_t index = box.written++;
    require(index < box.read + Postbox::kLetters, "too many nodes for this link");
    Postbox::Letter& letter = box.letters.at(index % Postbox::kLetters);
    letter.sender = address_.pid;
    letter.envelope_bytes = envelope.size();
    letter.payload_bytes = payload.size();
    const auto offset =
        reinterpret_cast<uintptr_t>(payload.data()) - reinterpret_cast<uintptr_t>(boxes_.data());
    letter.offset = offset < boxes_.size() ? static_cast<ptrdiff_t>(offset) : -1;
    std::ranges::copy(envelope, letter.envelope.begin());
    require(letter.offset >= 0 || payload.size() <= letter.payload.size(), "a payload is too long");
    if (letter.offset < 0) std::ranges::copy(payload, letter.payload.begin());
    letter.number = index + 1;
  }

  std::vector<std::byte> publish(int peer, std::span<std::byte> memory) override {
    const auto boxes = std::make_shared<Registered>(boxes_);
    const Extent all{Extent::kWindow, boxes->whole(), boxes, {}};
    FdExchange::send(fd_exchanges_.at(peer), peer, {}, address_.pid, {&all, 1}, nullptr);
    const Key key{address_.pid, memory.data() - boxes_.data()};
    const Bytes bytes = std::as_bytes(std::span(&key, 1));
    return {bytes.begin(), bytes.end()};
  }
  void attach(int peer, Bytes bytes) override {
    Key key{};
    std::memcpy(&key, bytes.data(), sizeof key);
    // The owner sent its memory before its key, and no kernel is running yet.
    for (const auto deadline = deadline_after(10); !mapped_.contains(key.owner);) {
      require(Clock::now() < deadline, "its memory did not come");
      PeerExtents from{};
      if (!fd_exchange_.receive({}, from)) continue;
      const Extent& all = from.extents.at(0);
      mapped_[from.rank] =
          cuda::reserve_segment(cuda::Gpu::open(-1), all.range.bytes, cuda::Reach::kPeers);
      mapped_[from.rank]->attach(all.range, all.descriptor);
    }
    published_[peer] = mapped_.at(key.owner)->data() + key.offset;
  }
  bool put(int peer, Bytes envelope, Bytes payload, size_t offset) override {
    const uint64_t copy =
        copier_.add({payload.data(), published_.at(peer) + offset, payload.size()});
    puts_.push_back({copy, peer, {envelope.begin(), envelope.end()}});
    return true;
  }

  bool progress(Listener& listener) override {
    Postbox& box = Postbox::in(*own_);
    bool moved = copier_.progress();
    for (; !puts_.empty() && puts_.front().copy <= copier_.done();
         puts_.pop_front(), moved = true) {
      send(puts_.front().peer, puts_.front().envelope, {});
    }
    for (;; ++box.read, moved = true) {
      const Postbox::Letter& letter = box.letters.at(box.read % Postbox::kLetters);
      if (letter.number != box.read + 1) return moved;
      listener.on_message({letter.envelope.data(), letter.envelope_bytes}, payload_of(letter));
    }
  }
  void sleep(std::chrono::microseconds longest) override {
    std::this_thread::sleep_for(std::min(longest, std::chrono::microseconds(50)));
  }
  void wake() override {}

 private:
  struct Key {
    pid_t owner;
    ptrdiff_t offset;  // In its GPU memory.
  };
  struct Put {
    uint64_t copy;
    int peer;
    std::vector<std::byte> envelope;
  };

  std::unique_ptr<Payload> payload_of(const Postbox::Letter& letter) {
    const size_t bytes = letter.payload_bytes;
    if (bytes == 0) return nullptr;
    if (letter.offset < 0)
      return std::make_unique<HostPayload>(Bytes(letter.payload.data(), bytes));

    return std::make_unique<GpuPayload>(
        copier_, Bytes(mapped_.at(letter.sender)->data() + letter.offset, bytes));
  }

  LinkTraits traits_{.library = "the test link", .gpu_memory = true, .gpu_memory_required = true};
  std::shared_ptr<Segment> own_ = Postbox::touched(allocate_host_segment(sizeof(Postbox)));
  Descriptor postbox_file_ = own_->share(own_->whole());
  FdExchange fd_exchange_;
  Address address_{::getpid(), postbox_file_.get(), fd_exchange_.address()};
  std::map<int, Nonce> fd_exchanges_;
  std::span<std::byte> boxes_;
  std::map<int, std::shared_ptr<Segment>> postboxes_;
  std::map<pid_t, std::shared_ptr<Segment>> mapped_;
  std::map<int, std::byte*> published_;
  std::deque<Put> puts_;
  Copier copier_;
};

}  // namespace

std::unique_ptr<Link> open_link(const LinkNeeds& needs) {
  require(needs.one_host && !needs.gpu_bus_id.empty(), "the test link needs ranks on one GPU");
  require(env_var("FERRY_GPUDIRECT") == "1", "the test link needs FERRY_GPUDIRECT=1");
  return std::make_unique<CardLink>();
}

}  // namespace ferry::net
