// The part of UCX's binary interface that Ferry uses, so that building needs none of UCX.
// A struct's mask names the fields that count. `rest` stands for later ones, which stay zero.
// tests/native/net/ucx_abi_test.cpp compares all of this with UCX's own headers.
#pragma once

#include <cstdarg>
#include <cstddef>
#include <cstdint>
#include <cstdio>

namespace ferry::net::ucx {

struct Config;
struct Context;
struct Worker;
struct Endpoint;
struct Memory;
struct Address;
struct RemoteKey;

enum class Status : int8_t { kOk = 0, kInProgress = 1, kBusy = -15, kLast = -100 };
enum class MemoryType : uint32_t { kHost = 0, kCuda = 1 };

// What starting an operation returns: null if it is done, a small negative status, or a request.
using Started = void*;

inline Status status_of(Started started) {
  const auto value = reinterpret_cast<intptr_t>(started);
  const bool status = value <= 0 && value >= static_cast<intptr_t>(Status::kLast);
  return status ? static_cast<Status>(value) : Status::kInProgress;
}

struct ContextParams {
  static constexpr uint64_t kFeatures = 1 << 0;
  static constexpr uint64_t kFeaturePuts = 1 << 1, kFeatureWakeup = 1 << 4,
                            kFeatureMessages = 1 << 6;
  uint64_t mask;
  uint64_t features;
  uint64_t rest[14];
};

struct ContextAttributes {
  static constexpr uint64_t kMemoryTypes = 1 << 2;
  uint64_t mask;
  size_t request_size;
  uint32_t thread_mode;
  uint64_t memory_types;  // A bit for each MemoryType.
};

struct WorkerParams {
  static constexpr uint64_t kThreadMode = 1 << 0;
  static constexpr uint32_t kOneThreadAtATime = 1;
  uint64_t mask;
  uint32_t thread_mode;
  uint64_t rest[30];
};

struct EndpointParams {
  static constexpr uint64_t kAddress = 1 << 0, kErrorMode = 1 << 1, kErrorHandler = 1 << 2;
  static constexpr uint32_t kReportPeerFailure = 1;
  uint64_t mask;
  const Address* address;
  uint32_t error_mode;
  void (*on_error)(void* argument, Endpoint* endpoint, Status status);
  void* argument;
  uint64_t rest[11];
};

struct MapParams {
  static constexpr uint64_t kAddress = 1 << 0, kLength = 1 << 1, kMemoryType = 1 << 4;
  uint64_t mask;
  void* address;
  size_t length;
  uint32_t flags;
  uint32_t protection;
  MemoryType memory_type;
  uint64_t rest[3];
};

struct ArrivalParams {
  static constexpr uint64_t kRendezvous = 1 << 17;
  uint64_t attributes;
};

struct HandlerParams {
  static constexpr uint64_t kId = 1 << 0, kFlags = 1 << 1, kCallback = 1 << 2, kArgument = 1 << 3;
  static constexpr uint32_t kWholeMessages = 1 << 0, kKeepableData = 1 << 1;
  uint64_t mask;
  uint32_t id;
  uint32_t flags;
  // Returning kInProgress keeps `data`, until it is fetched or released.
  Status (*callback)(void* argument, const void* header, size_t header_bytes, void* data,
                     size_t bytes, const ArrivalParams* params);
  void* argument;
};

struct RequestParams {
  static constexpr uint32_t kCallback = 1 << 1, kArgument = 1 << 2, kFlags = 1 << 4;
  static constexpr uint32_t kMemoryType = 1 << 6, kMemory = 1 << 8;
  static constexpr uint32_t kSendEagerly = 1 << 1, kSendByRendezvous = 1 << 2;
  static constexpr uint32_t kCloseByForce = 1 << 0;
  uint32_t mask;
  uint32_t flags;
  void* request;
  void (*on_sent)(void* request, Status status, void* argument);
  uint64_t datatype;
  void* argument;
  void* reply_buffer;
  MemoryType memory_type;
  size_t* received_bytes;
  Memory* memory;
  uint64_t rest[7];
};

enum class LogLevel : uint32_t { kError = 1, kWarning = 2 };
enum class LogAction : uint32_t { kStop = 0, kPassOn = 1 };
using LogHandler = LogAction (*)(const char* file, unsigned line, const char* function,
                                 LogLevel level, const void* component, const char* format,
                                 va_list arguments);

// Each is UCX's function of the same name, after "ucp_" or, for the last two, "ucs_".
struct Api {
  void (*get_version)(unsigned* major, unsigned* minor, unsigned* release);
  Status (*config_read)(const char* prefix, const char* file, Config** config);
  Status (*config_modify)(Config* config, const char* name, const char* value);
  void (*config_release)(Config* config);
  Status (*init_version)(unsigned major, unsigned minor, const ContextParams* params,
                         const Config* config, Context** context);
  void (*cleanup)(Context* context);
  Status (*context_query)(Context* context, ContextAttributes* attributes);
  void (*context_print_info)(Context* context, FILE* stream);
  Status (*mem_map)(Context* context, const MapParams* params, Memory** memory);
  Status (*mem_unmap)(Context* context, Memory* memory);
  Status (*rkey_pack)(Context* context, Memory* memory, void** key, size_t* bytes);
  void (*rkey_buffer_release)(void* key);
  Status (*ep_rkey_unpack)(Endpoint* endpoint, const void* key, RemoteKey** unpacked);
  void (*rkey_destroy)(RemoteKey* key);
  Started (*put_nbx)(Endpoint* endpoint, const void* data, size_t bytes, uint64_t to,
                     RemoteKey* key, const RequestParams* params);
  Status (*worker_create)(Context* context, const WorkerParams* params, Worker** worker);
  void (*worker_destroy)(Worker* worker);
  Status (*worker_get_address)(Worker* worker, Address** address, size_t* bytes);
  void (*worker_release_address)(Worker* worker, Address* address);
  Status (*worker_set_am_recv_handler)(Worker* worker, const HandlerParams* params);
  unsigned (*worker_progress)(Worker* worker);
  Status (*worker_get_efd)(Worker* worker, int* fd);
  Status (*worker_arm)(Worker* worker);
  Status (*ep_create)(Worker* worker, const EndpointParams* params, Endpoint** endpoint);
  Started (*ep_flush_nbx)(Endpoint* endpoint, const RequestParams* params);
  Started (*ep_close_nbx)(Endpoint* endpoint, const RequestParams* params);
  void (*ep_print_info)(Endpoint* endpoint, FILE* stream);
  Started (*am_send_nbx)(Endpoint* endpoint, unsigned id, const void* header, size_t header_bytes,
                         const void* data, size_t bytes, const RequestParams* params);
  Started (*am_recv_data_nbx)(Worker* worker, void* data, void* to, size_t bytes,
                              const RequestParams* params);
  void (*am_data_release)(Worker* worker, void* data);
  Status (*request_check_status)(void* request);
  void (*request_free)(void* request);
  const char* (*status_string)(Status status);
  void (*log_push_handler)(LogHandler handler);
};

}  // namespace ferry::net::ucx
