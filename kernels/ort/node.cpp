#include "ort/node.h"

#include <cmath>
#include <cstring>
#include <memory>
#include <stdexcept>

namespace seqserve::ort {
namespace {

size_t place(const Signature& inputs, std::string_view name) {
  size_t index = 0;
  while (index < inputs.size() && inputs[index].name != name) ++index;
  return index;
}

std::string describe(const size_t* sizes, size_t rank) {
  std::string text = "[";
  for (size_t axis = 0; axis < rank; ++axis) {
    text += (axis ? ", " : "") + (sizes[axis] == kFree ? "any" : std::to_string(sizes[axis]));
  }
  return text + "]";
}

Tensor read(const Value* value, const Input& input) {
  Tensor tensor;
  tensor.name = input.name.c_str();
  if (!value && input.presence == kRequired) fail(input.name + " is missing");
  if (!value) return tensor;

  const int64_t* sizes = nullptr;
  check(api.GetTensorElementTypeAndShapeDataReference(value, &tensor.type, &sizes, &tensor.rank));
  if (input.type != kAny && input.type != tensor.type) fail(input.name + " has the wrong type");
  if (tensor.rank > Tensor::kMostAxes) fail(input.name + " has too many axes");
  for (size_t axis = 0; axis < tensor.rank; ++axis) {
    tensor.sizes[axis] = size_t(sizes[axis]);
    if (tensor.sizes[axis] > kLargest) fail(input.name + " is too large");
  }
  void* data = nullptr;
  check(api.GetTensorMutableData(value, &data));
  static const double nothing = 0;
  tensor.data = data ? data : &nothing;  // an empty tensor may have no address
  tensor.present = true;
  return tensor;
}

void parallel_for(const void* context, Machine::Task task, size_t count, void* data) {
  check(api.KernelContext_ParallelFor(static_cast<const Context*>(context), task, count, 0, data));
}

}  // namespace

void fail(const std::string& message) { throw std::invalid_argument(message); }

void check(Status* status) {
  if (!status) return;
  const std::unique_ptr<Status, void (*)(Status*)> owned(status, api.ReleaseStatus);
  fail(api.GetErrorMessage(status));
}

const Tensor& Tensor::expect(std::initializer_list<size_t> shape) const {
  const auto fits = [](size_t wanted, size_t size) { return wanted == kFree || wanted == size; };
  if (present && !std::equal(shape.begin(), shape.end(), sizes, sizes + rank, fits)) {
    fail(name + (" has shape " + describe(sizes, rank)) + ", but must have shape " +
         describe(shape.begin(), shape.size()));
  }
  return *this;
}

bool Node::has(const char* attribute) const {
  int64_t value = 0;
  Status* status = api.KernelInfoGetAttribute_int64(info_, attribute, &value);
  if (status) api.ReleaseStatus(status);
  return !status;
}

size_t Node::count(const char* attribute, size_t least) const {
  int64_t value = 0;
  check(api.KernelInfoGetAttribute_int64(info_, attribute, &value));
  if (value < int64_t(least) || value > int64_t(kLargest)) {
    fail(attribute + (" is " + std::to_string(value)) + ", but must be from " +
         std::to_string(least) + " to " + std::to_string(kLargest));
  }
  return size_t(value);
}

float Node::number(const char* attribute) const {
  float value = 0;
  check(api.KernelInfoGetAttribute_float(info_, attribute, &value));
  if (!std::isfinite(value) || value < 0) {
    fail(attribute + std::string(" must be finite and not negative"));
  }
  return value;
}

size_t Node::choice(const char* attribute, std::initializer_list<const char*> choices) const {
  char text[64] = {};
  size_t size = sizeof text;
  check(api.KernelInfoGetAttribute_string(info_, attribute, text, &size));
  for (size_t i = 0; i < choices.size(); ++i) {
    if (!std::strcmp(choices.begin()[i], text)) return i;
  }
  fail(attribute + std::string(" has the unknown value ") + text);
}

Tensor Node::constant(const std::string& input) const {
  const size_t index = place(inputs_, input);
  size_t given = 0, name_size = 0;  // with its terminator; an omitted input has an empty name
  check(api.KernelInfo_GetInputCount(info_, &given));
  if (index < given) check(api.KernelInfo_GetInputName(info_, index, nullptr, &name_size));
  const Value* value = nullptr;
  if (name_size > 1) {
    int is_constant = 0;
    check(api.KernelInfoGetConstantInput_tensor(info_, index, &is_constant, &value));
    if (!is_constant) fail(input + " must be an initializer");
  }
  return read(value, inputs_.at(index));
}

Call::Call(Context* context, const Signature& inputs, const Primitives& isa)
    : machine{isa, parallel_for, context}, context_(context), inputs_(inputs) {}

Tensor Call::input(std::string_view name) const {
  const size_t index = place(inputs_, name);
  if (index == inputs_.size()) return {};
  const Value* value = nullptr;
  check(api.KernelContext_GetInput(context_, index, &value));
  return read(value, inputs_[index]);
}

void* Call::allocate(size_t index, std::initializer_list<size_t> shape) const {
  int64_t sizes[Tensor::kMostAxes];
  std::copy(shape.begin(), shape.end(), sizes);
  Value* value = nullptr;
  check(api.KernelContext_GetOutput(context_, index, sizes, shape.size(), &value));
  if (!value) fail("the output is missing");
  void* data = nullptr;
  check(api.GetTensorMutableData(value, &data));
  return data;
}

Batch Call::batch(size_t items, size_t tokens) const {
  const int32_t* lengths = input("lengths").expect({items}).as<int32_t>();
  for (size_t item = 0; lengths && item < items; ++item) {
    if (lengths[item] < 0 || size_t(lengths[item]) > tokens) {
      fail("lengths[" + std::to_string(item) + "] is " + std::to_string(lengths[item]) +
           ", but must be from 0 to " + std::to_string(tokens));
    }
  }
  return {items, tokens, lengths, input("key_mask").expect({items, tokens}).as<uint8_t>()};
}

}  // namespace seqserve::ort
