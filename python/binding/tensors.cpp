#include "tensors.h"

#include <algorithm>

namespace ferry::binding {
namespace {

int64_t element_bytes(const ferry_tensor& tensor) { return (tensor.dtype & 0xffff) / 8; }

std::string device_name(int index) {
  if (index < -1) return "a device that Ferry does not support";
  return index < 0 ? "the CPU" : "cuda:" + std::to_string(index);
}

nb::object interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

nb::object tuple_of(const int64_t* values, int count, int64_t unit = 1) {
  nb::object tuple = nb::steal(PyTuple_New(count));
  for (int i = 0; i < count; ++i)
    PyTuple_SetItem(tuple.ptr(), i, PyLong_FromLongLong(values[i] / unit));
  return tuple;
}

// Whether the tensor's rows are contiguous and evenly spaced, as the engine needs them.
bool has_rows(const ferry_tensor& tensor) {
  if (tensor.ndim < 2) return true;  // The engine will say what is wrong with it.
  const int last = tensor.ndim - 1;
  return (tensor.shape[last] <= 1 || tensor.strides[last] == element_bytes(tensor)) &&
         tensor.strides[0] >= 0 && tensor.strides[last - 1] >= 0 &&
         (tensor.ndim == 2 || tensor.strides[0] == tensor.shape[1] * tensor.strides[1]);
}

bool is_packed_or_repeated(const ferry_tensor& vector) {
  return vector.strides[0] == 0 || vector.strides[0] == element_bytes(vector);
}

}  // namespace

Framework::Framework(nb::handle type, const nb::object& adapter, int device_index)
    : type_(nb::borrow(type)),
      adapter_(adapter),
      allocator_(adapter.attr("allocator")),
      empty_versioned_(adapter.attr("empty_versioned")),
      mark_written_(adapter.attr("mark_written")),
      share_(adapter.attr("share_with_current_stream")),
      dtypes_(adapter.attr("dtypes")),
      forward_ad_(adapter.attr("forward_ad")),
      dtype_(interned("dtype")),
      current_level_(interned("_current_level")),
      device_index_(device_index) {
  if (nb::hasattr(type, "requires_grad")) {
    requires_grad_ = interned("requires_grad");
  }
  if (nb::hasattr(type, "is_neg")) {
    is_neg_ = interned("is_neg");
    storage_offset_ = interned("storage_offset");
  }
  if (nb::cast<bool>(adapter.attr("is_wrapper")(type))) return;
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0) {
    const auto* api = static_cast<const DLPackExchangeAPI*>(
        PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    const bool same_abi = api->header.version.major == DLPACK_MAJOR_VERSION;
    if (same_abi && api->dltensor_from_py_object_no_sync != nullptr) api_ = api;
  }
}

// Describes a tensor through DLPack's C exchange API, which costs no Python call.
std::optional<Framework::Description> Framework::exchange(nb::handle tensor) const {
  Description described{{}, -1, true};
  ferry_tensor& out = described.tensor;
  DLTensor view{.device = {kDLCPU, 0}};
  if (api_ != nullptr && api_->dltensor_from_py_object_no_sync(tensor.ptr(), &view) == 0 &&
      view.strides != nullptr) {
    out.data = static_cast<char*>(view.data) + view.byte_offset;
    out.dtype = FERRY_DTYPE(view.dtype.code, view.dtype.bits * view.dtype.lanes);
    out.ndim = view.ndim;
    for (int axis = 0; axis < std::min(view.ndim, 3); ++axis) {
      out.shape[axis] = view.shape[axis];
      out.strides[axis] = view.strides[axis] * element_bytes(out);
    }
    const auto [type, index] = view.device;
    described.device_index = type == kDLCPU || type == kDLCUDAHost ? -1
                             : type == kDLCUDA                     ? index
                                                                   : -2;
    return described;
  }
  PyErr_Clear();
  return std::nullopt;
}

// Asks the Python adapter about a tensor that the C exchange API does not describe.
Framework::Description Framework::describe(nb::handle tensor) const {
  if (const auto quick = exchange(tensor)) return *quick;
  Description described{{}, -1, true};
  ferry_tensor& out = described.tensor;
  const nb::object parts = adapter_.attr("describe")(tensor);
  out.data = reinterpret_cast<void*>(nb::cast<uintptr_t>(parts[0]));  // NOLINT(*-int-to-ptr)
  out.dtype = nb::cast<int32_t>(parts[1]);
  out.ndim = static_cast<int32_t>(nb::len(nb::handle(parts[2])));
  for (int axis = 0; axis < std::min(out.ndim, 3); ++axis) {
    out.shape[axis] = nb::cast<int64_t>(parts[2][axis]);
    out.strides[axis] = nb::cast<int64_t>(parts[3][axis]);
  }
  described.device_index = nb::cast<int>(parts[4]);
  described.writable = nb::cast<bool>(parts[5]);
  return described;
}

// Whether a torch tensor's memory does not hold its values. The C exchange API ignores the flags
// for lazy conjugation and negation, and gives a tensor that has no memory its offset as its
// address. Nor does it show a tangent, which any tensor may have within a dual level.
bool Framework::is_lazy(nb::handle tensor, const ferry_tensor& described) const {
  if (!is_neg_.is_valid()) return false;
  if (!forward_ad_.is_none() && nb::cast<int>(forward_ad_.attr(current_level_)) >= 0) return true;
  const int64_t offset =
      nb::cast<int64_t>(tensor.attr(storage_offset_)()) * element_bytes(described);
  return reinterpret_cast<intptr_t>(described.data) <= offset ||
         tensor.attr(is_neg_)().ptr() == Py_True ||
         (described.dtype >> 16 == kDLComplex && tensor.attr("is_conj")().ptr() == Py_True);
}

ferry_tensor Framework::view(nb::object& tensor, const char* name, Need need) const {
  if (requires_grad_.is_valid() && nb::getattr(tensor, requires_grad_).ptr() == Py_True &&
      nb::cast<bool>(adapter_.attr("records_gradients")())) {
    bad_input(name, " requires a gradient, but this call records none. ",
              "Use dispatch or combine, or detach it");
  }
  std::optional<Description> quick = exchange(tensor);
  if (!quick || is_lazy(tensor, quick->tensor)) {
    const nb::object given = tensor;
    tensor = adapter_.attr("plain")(given, name, need == Need::kWritable);
    if (need == Need::kSignalled && !tensor.is(given))
      bad_input(name, " would have to be copied, which cannot wait for signals");
    quick = describe(tensor);
  }
  Description& described = *quick;
  if (need == Need::kScalarOrVector && described.tensor.ndim == 0) {
    described.tensor = {described.tensor.data, described.tensor.dtype, 1, {1, 0, 0}, {}};
  }
  if (described.device_index != device_index_) {
    bad_input(name, " is on ", device_name(described.device_index), ", but the communicator is on ",
              device_name(device_index_));
  }
  if (described.tensor.ndim < 1 || described.tensor.ndim > 3) {
    bad_input(name, " has ", described.tensor.ndim, " dimensions, but must have 2");
  }
  if (need == Need::kWritable && !described.writable) bad_input(name, " is read-only");
  const bool usable = need == Need::kScalarOrVector
                          ? is_packed_or_repeated(described.tensor)
                          : need != Need::kRows || has_rows(described.tensor);
  if (usable) return described.tensor;
  tensor = adapter_.attr("contiguous")(tensor);
  return describe(tensor).tensor;
}

nb::object Framework::dtype_for(const ferry_tensor& tensor, nb::handle dtype) const {
  return dtype.is_valid() ? nb::borrow(dtype) : nb::object(dtypes_[nb::int_(tensor.dtype)]);
}

nb::object Framework::allocate(nb::handle make, ferry_tensor& wanted, nb::handle dtype) const {
  nb::object tensor =
      make(tuple_of(wanted.shape, wanted.ndim),
           tuple_of(wanted.strides, wanted.ndim, element_bytes(wanted)), dtype_for(wanted, dtype));
  wanted.data = describe(tensor).tensor.data;
  return tensor;
}

nb::object Framework::wrap(Block block, const ferry_tensor& tensor, nb::handle dtype) const {
  return adapter_.attr("wrap")(nb::cast(std::move(block)), tuple_of(tensor.shape, tensor.ndim),
                               tuple_of(tensor.strides, tensor.ndim, element_bytes(tensor)),
                               dtype_for(tensor, dtype));
}

void Tensors::will_write(const Framework& framework, nb::handle tensor) {
  written_.emplace_back(&framework, tensor);
  framework.mark_written(tensor);
}

void Tensors::mark_written() const {
  for (const auto& [framework, tensor] : written_) framework->mark_written(tensor);
}

void Tensors::inherit_dtype(int output, nb::handle input) {
  dtypes_.at(output) = framework_.dtype_of(input);
}

nb::object Tensors::output(int output) const {
  return outputs_.at(output).is_valid() ? outputs_.at(output) : nb::none();
}

void Tensors::adopt(int output, Block block, const ferry_tensor& tensor) {
  if (block.handle) supply(output, framework_.wrap(std::move(block), tensor, dtypes_.at(output)));
}

void Tensors::share_with_current_stream() const {
  for (const nb::object& input : inputs_) framework_.share_with_current_stream(input);
  for (const nb::object& output : outputs_) {
    if (output.is_valid()) framework_.share_with_current_stream(output);
  }
}

// The engine's allocator callback. Python may run a signal handler within it. Such an exception is
// no lack of memory, so it is held for later and the allocation is tried again.
int Tensors::allocate(void* self, int32_t output, size_t bytes, ferry_tensor* tensor) noexcept {
  auto& tensors = *static_cast<Tensors*>(self);
  const nb::gil_scoped_acquire gil;
  tensors.interruption_.poll();
  try {
    const Framework& framework = tensors.framework_;
    if (!tensors.make_.is_valid()) tensors.make_ = framework.allocator();
    const nb::handle make = output == FERRY_OUTPUT_WEIGHTS ? framework.versioned_allocator()
                                                           : nb::handle(tensors.make_);
    tensors.supply(output, framework.allocate(make, *tensor, tensors.dtypes_.at(output)));
    if (output == FERRY_OUTPUT_SCRATCH) tensors.keep(tensors.output(output));
    return 0;
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_Exception) && !tensors.interruption_.held()) {
      tensors.interruption_.hold(std::move(error));
      return allocate(self, output, bytes, tensor);
    }
    tensors.failure.emplace(std::move(error));
  } catch (const std::exception&) {
    // The engine reports a failed allocation either way.
  }
  return 1;
}

}  // namespace ferry::binding
