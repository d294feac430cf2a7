// Compares Ferry's declarations of UCX's interface with UCX's own. Built for each set of headers.
#include "net/ucx/abi.h"

#include <ucp/api/ucp.h>
#include <ucs/debug/log_def.h>

#include <type_traits>
#include <vector>

namespace {

using namespace ferry::net::ucx;

int failures = 0;

void expect(bool holds, const char* what) {
  if (holds) return;
  std::printf("%s differs in UCX %d.%d\n", what, UCP_API_MAJOR, UCP_API_MINOR);
  ++failures;
}

// What a calling convention sees of a type. A function's is those of its result and arguments.
template <class T>
struct Shape {
  static std::vector<size_t> of() {
    if constexpr (std::is_void_v<T>) {
      return {0, 0};
    } else {
      return {sizeof(T), std::is_pointer_v<T>};  // NOLINT(bugprone-sizeof-expression)
    }
  }
};

template <class Result, class... Arguments>
struct Shape<Result (*)(Arguments...)> {
  static std::vector<size_t> of() {
    std::vector<size_t> shape;
    for (const auto& part : {Shape<Result>::of(), Shape<Arguments>::of()...}) {
      shape.insert(shape.end(), part.begin(), part.end());
    }
    return shape;
  }
};

#define SAME_SHAPE(ours, theirs) expect(Shape<ours>::of() == Shape<theirs>::of(), #ours)
#define VALUE(ours, theirs) expect(static_cast<int64_t>(ours) == (theirs), #ours)
#define FUNCTION(name) SAME_SHAPE(decltype(Api::name), decltype(&ucp_##name))
#define FIELD(ours, theirs)                                        \
  expect(offsetof(Ours, ours) == offsetof(Theirs, theirs), #ours); \
  SAME_SHAPE(decltype(Ours::ours), decltype(Theirs::theirs))
#define WHOLE(name) expect(sizeof(Ours) >= sizeof(Theirs), "the size of " name)

void compare_values() {
  SAME_SHAPE(Status, ucs_status_t);
  VALUE(Status::kOk, UCS_OK);
  VALUE(Status::kInProgress, UCS_INPROGRESS);
  VALUE(Status::kBusy, UCS_ERR_BUSY);
  VALUE(Status::kLast, UCS_ERR_LAST);
  VALUE(status_of(nullptr), UCS_OK);
  VALUE(status_of(UCS_STATUS_PTR(UCS_ERR_CANCELED)), UCS_ERR_CANCELED);
  VALUE(status_of(&failures), UCS_INPROGRESS);
  VALUE(MemoryType::kHost, UCS_MEMORY_TYPE_HOST);
  VALUE(MemoryType::kCuda, UCS_MEMORY_TYPE_CUDA);
  VALUE(LogLevel::kError, UCS_LOG_LEVEL_ERROR);
  VALUE(LogLevel::kWarning, UCS_LOG_LEVEL_WARN);
  VALUE(LogAction::kStop, UCS_LOG_FUNC_RC_STOP);
  VALUE(LogAction::kPassOn, UCS_LOG_FUNC_RC_CONTINUE);
}

void compare_setup() {
  {
    using Ours = ContextParams;
    using Theirs = ucp_params_t;
    WHOLE("ContextParams");
    FIELD(mask, field_mask);
    FIELD(features, features);
    VALUE(Ours::kFeatures, UCP_PARAM_FIELD_FEATURES);
    VALUE(Ours::kFeaturePuts, UCP_FEATURE_RMA);
    VALUE(Ours::kFeatureWakeup, UCP_FEATURE_WAKEUP);
    VALUE(Ours::kFeatureMessages, UCP_FEATURE_AM);
  }
  {
    using Ours = ContextAttributes;
    using Theirs = ucp_context_attr_t;
    FIELD(mask, field_mask);
    FIELD(memory_types, memory_types);
    VALUE(Ours::kMemoryTypes, UCP_ATTR_FIELD_MEMORY_TYPES);
  }
  {
    using Ours = WorkerParams;
    using Theirs = ucp_worker_params_t;
    WHOLE("WorkerParams");
    FIELD(mask, field_mask);
    FIELD(thread_mode, thread_mode);
    VALUE(Ours::kThreadMode, UCP_WORKER_PARAM_FIELD_THREAD_MODE);
    VALUE(Ours::kOneThreadAtATime, UCS_THREAD_MODE_SERIALIZED);
  }
  {
    using Ours = EndpointParams;
    using Theirs = ucp_ep_params_t;
    WHOLE("EndpointParams");
    FIELD(mask, field_mask);
    FIELD(address, address);
    FIELD(error_mode, err_mode);
    FIELD(on_error, err_handler.cb);
    FIELD(argument, err_handler.arg);
    VALUE(Ours::kAddress, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS);
    VALUE(Ours::kErrorMode, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE);
    VALUE(Ours::kErrorHandler, UCP_EP_PARAM_FIELD_ERR_HANDLER);
    VALUE(Ours::kReportPeerFailure, UCP_ERR_HANDLING_MODE_PEER);
  }
  {
    using Ours = MapParams;
    using Theirs = ucp_mem_map_params_t;
    WHOLE("MapParams");
    FIELD(mask, field_mask);
    FIELD(address, address);
    FIELD(length, length);
    FIELD(memory_type, memory_type);
    VALUE(Ours::kAddress, UCP_MEM_MAP_PARAM_FIELD_ADDRESS);
    VALUE(Ours::kLength, UCP_MEM_MAP_PARAM_FIELD_LENGTH);
    VALUE(Ours::kMemoryType, UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE);
  }
}

void compare_messages() {
  {
    using Ours = ArrivalParams;
    using Theirs = ucp_am_recv_param_t;
    FIELD(attributes, recv_attr);
    VALUE(Ours::kRendezvous, UCP_AM_RECV_ATTR_FLAG_RNDV);
  }
  {
    using Ours = HandlerParams;
    using Theirs = ucp_am_handler_param_t;
    FIELD(mask, field_mask);
    FIELD(id, id);
    FIELD(flags, flags);
    FIELD(callback, cb);
    FIELD(argument, arg);
    VALUE(Ours::kId, UCP_AM_HANDLER_PARAM_FIELD_ID);
    VALUE(Ours::kFlags, UCP_AM_HANDLER_PARAM_FIELD_FLAGS);
    VALUE(Ours::kCallback, UCP_AM_HANDLER_PARAM_FIELD_CB);
    VALUE(Ours::kArgument, UCP_AM_HANDLER_PARAM_FIELD_ARG);
    VALUE(Ours::kWholeMessages, UCP_AM_FLAG_WHOLE_MSG);
    VALUE(Ours::kKeepableData, UCP_AM_FLAG_PERSISTENT_DATA);
  }
  {
    using Ours = RequestParams;
    using Theirs = ucp_request_param_t;
    WHOLE("RequestParams");
    FIELD(mask, op_attr_mask);
    FIELD(flags, flags);
    FIELD(on_sent, cb.send);
    FIELD(argument, user_data);
    FIELD(memory_type, memory_type);
    FIELD(memory, memh);
    VALUE(Ours::kCallback, UCP_OP_ATTR_FIELD_CALLBACK);
    VALUE(Ours::kArgument, UCP_OP_ATTR_FIELD_USER_DATA);
    VALUE(Ours::kFlags, UCP_OP_ATTR_FIELD_FLAGS);
    VALUE(Ours::kMemoryType, UCP_OP_ATTR_FIELD_MEMORY_TYPE);
    VALUE(Ours::kMemory, UCP_OP_ATTR_FIELD_MEMH);
    VALUE(Ours::kSendEagerly, UCP_AM_SEND_FLAG_EAGER);
    VALUE(Ours::kSendByRendezvous, UCP_AM_SEND_FLAG_RNDV);
    VALUE(Ours::kCloseByForce, UCP_EP_CLOSE_FLAG_FORCE);
  }
}

void compare_functions() {
  FUNCTION(get_version);
  FUNCTION(config_read);
  FUNCTION(config_modify);
  FUNCTION(config_release);
  FUNCTION(init_version);
  FUNCTION(cleanup);
  FUNCTION(context_query);
  FUNCTION(context_print_info);
  FUNCTION(mem_map);
  FUNCTION(mem_unmap);
  FUNCTION(worker_create);
  FUNCTION(worker_destroy);
  FUNCTION(worker_get_address);
  FUNCTION(worker_release_address);
  FUNCTION(worker_set_am_recv_handler);
  FUNCTION(worker_progress);
  FUNCTION(worker_get_efd);
  FUNCTION(worker_arm);
  FUNCTION(ep_create);
  FUNCTION(ep_flush_nbx);
  FUNCTION(ep_close_nbx);
  FUNCTION(ep_print_info);
  FUNCTION(rkey_pack);
  FUNCTION(rkey_buffer_release);
  FUNCTION(ep_rkey_unpack);
  FUNCTION(rkey_destroy);
  FUNCTION(put_nbx);
  FUNCTION(am_send_nbx);
  FUNCTION(am_recv_data_nbx);
  FUNCTION(am_data_release);
  FUNCTION(request_check_status);
  FUNCTION(request_free);
  SAME_SHAPE(decltype(Api::status_string), decltype(&ucs_status_string));
  SAME_SHAPE(decltype(Api::log_push_handler), decltype(&ucs_log_push_handler));
}

}  // namespace

int main() {
  compare_values();
  compare_setup();
  compare_messages();
  compare_functions();
  return failures == 0 ? 0 : 1;
}
