// Creates and destroys UCX's context and worker, and registers memory with them.
#include "net/ucx/session.h"

#include <sys/eventfd.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "core/system.h"
#include "core/thread.h"

namespace ferry::net::ucx {
namespace {

// Contexts share tables of modules, settings and devices, which UCX does not always lock.
std::mutex lifetimes;

template <class Subject>
std::string printed(void (*print)(Subject*, FILE*), Subject* subject) {
  char* buffer = nullptr;
  size_t bytes = 0;
  FILE* stream = ::open_memstream(&buffer, &bytes);
  if (stream == nullptr) throw std::bad_alloc();
  print(subject, stream);
  std::fclose(stream);
  const std::unique_ptr<char, void (*)(void*)> owner(buffer, std::free);
  return {buffer, bytes};
}

// Each socket that UCX opens may soon be met by one from the peer, and when UCX cannot accept that
// it retries for ever. So once half of the descriptors are in use, the soft limit is lifted.
void make_room_for_sockets() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur == limit.rlim_max) return;
  const Descriptor lowest_free(::eventfd(0, EFD_CLOEXEC));
  if (lowest_free.get() >= 0 && 2 * static_cast<rlim_t>(lowest_free.get()) < limit.rlim_cur) return;
  limit.rlim_cur = limit.rlim_max;
  if (::setrlimit(RLIMIT_NOFILE, &limit) == 0) {
    log_info(text("raised the limit on open files to ", limit.rlim_cur));
  }
}

}  // namespace

Session::Session(const Library& library, const std::vector<Setting>& settings, bool puts)
    : api_(library),
      puts_(puts),
      context_(nullptr, api_.cleanup),
      worker_(nullptr, api_.worker_destroy) {
  // UCX aborts the process if it cannot start its own thread, where this throws.
  start_thread([] {}).join();
  const std::scoped_lock lock(lifetimes);
  Config* config = nullptr;
  check("read its UCX_* variables", [&] { return api_.config_read(nullptr, nullptr, &config); });
  const std::unique_ptr<Config, void (*)(Config*)> owner(config, api_.config_release);
  for (const Setting& setting : settings) {
    check(text("set ", setting.name, " to ", setting.value),
          [&] { return api_.config_modify(config, setting.name.c_str(), setting.value.c_str()); });
  }

  const ContextParams features{.mask = ContextParams::kFeatures,
                               .features = ContextParams::kFeatureMessages |
                                           ContextParams::kFeatureWakeup |
                                           (puts ? ContextParams::kFeaturePuts : 0)};
  Context* context = nullptr;
  check("start", [&] {
    return api_.init_version(kOldest.major, kOldest.minor, &features, config, &context);
  });
  context_.reset(context);

  const WorkerParams threads{.mask = WorkerParams::kThreadMode,
                             .thread_mode = WorkerParams::kOneThreadAtATime};
  Worker* worker = nullptr;
  check("open its devices", [&] { return api_.worker_create(context, &threads, &worker); });
  worker_.reset(worker);
}

Session::~Session() {
  const std::scoped_lock lock(lifetimes);
  const LogCapture capture;
  worker_.reset();
  for (const Region& region : regions_) api_.mem_unmap(context_.get(), region.memory);
  context_.reset();
}

std::map<std::string, OpenPort> Session::ports() const {
  return open_ports(printed(api_.context_print_info, context_.get()));
}

bool Session::has_cuda() const {
  ContextAttributes attributes{.mask = ContextAttributes::kMemoryTypes};
  check("list its kinds of memory",
        [&] { return api_.context_query(context_.get(), &attributes); });
  return (attributes.memory_types >> static_cast<int>(MemoryType::kCuda) & 1) != 0;
}

std::vector<std::byte> Session::address() const {
  Address* address = nullptr;
  size_t bytes = 0;
  check("tell its address", [&] { return api_.worker_get_address(worker(), &address, &bytes); });
  const auto* start = reinterpret_cast<const std::byte*>(address);
  std::vector<std::byte> copy(start, start + bytes);
  api_.worker_release_address(worker(), address);
  return copy;
}

Endpoint* Session::connect(int peer, const EndpointParams& params) const {
  make_room_for_sockets();
  Endpoint* endpoint = nullptr;
  check(text("connect to rank ", peer),
        [&] { return api_.ep_create(worker(), &params, &endpoint); });
  return endpoint;
}

Transport Session::transport(Endpoint* endpoint) const {
  return data_lanes(printed(api_.ep_print_info, endpoint));
}

void Session::register_memory(std::span<std::byte> memory, MemoryType type) {
  if (memory.empty()) return;
  const MapParams params{.mask = MapParams::kAddress | MapParams::kLength | MapParams::kMemoryType,
                         .address = memory.data(),
                         .length = memory.size(),
                         .memory_type = type};
  Memory* handle = nullptr;
  check(text("register ", memory.size(), " bytes of memory"),
        [&] { return api_.mem_map(context_.get(), &params, &handle); });
  regions_.push_back({memory, type, handle});
}

// A key starts with a bit for each memory domain that holds the registration.
bool Session::ports_reach(Bytes memory) const {
  const std::vector<std::byte> key = key_to(memory);
  uint64_t domains = 0;
  if (key.size() < sizeof domains) return false;
  std::memcpy(&domains, key.data(), sizeof domains);
  return std::ranges::all_of(ports(),
                             [&](const auto& port) { return domains >> port.second.domain & 1; });
}

void Session::unregister_memory(Bytes memory) {
  std::erase_if(regions_, [&](const Region& region) {
    if (region.bytes.data() != memory.data()) return false;
    api_.mem_unmap(context_.get(), region.memory);
    return true;
  });
}

RequestParams Session::describe(Bytes memory) const {
  const auto start = reinterpret_cast<uintptr_t>(memory.data());
  for (const Region& region : regions_) {
    const uintptr_t offset = start - reinterpret_cast<uintptr_t>(region.bytes.data());
    if (offset >= region.bytes.size() || memory.size() > region.bytes.size() - offset) continue;
    return {.mask = RequestParams::kMemoryType | RequestParams::kMemory,
            .memory_type = region.type,
            .memory = region.memory};
  }
  return {.mask = RequestParams::kMemoryType, .memory_type = MemoryType::kHost};
}

std::vector<std::byte> Session::key_to(Bytes memory) const {
  Memory* registration = describe(memory).memory;
  if (!puts_ || registration == nullptr) return {};
  void* key = nullptr;
  size_t bytes = 0;
  check("publish memory",
        [&] { return api_.rkey_pack(context_.get(), registration, &key, &bytes); });
  const std::unique_ptr<void, void (*)(void*)> owner(key, api_.rkey_buffer_release);
  const auto* start = static_cast<const std::byte*>(key);
  return {start, start + bytes};
}

}  // namespace ferry::net::ucx
