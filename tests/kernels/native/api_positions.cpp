// Compiles only if kernels/ort/api.h agrees with ONNX Runtime's own header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "ort/api.h"

namespace ours = seqserve::ort;

// The sizes of the result and of each parameter, as digits.
template <class Result, class... Parameters>
constexpr uint64_t layout(Result (*)(Parameters...)) {
  uint64_t digits = std::is_void_v<Result> ? 1 : 2;
  ((digits = digits * 10 + sizeof(Parameters)), ...);
  return digits;
}

#define CHECK_FUNCTION(position, result, name, parameters)                     \
  static_assert(offsetof(OrtApi, name) == position * sizeof(void *));          \
  static_assert(layout(decltype(OrtApi::name){}) ==                            \
                layout(decltype(ours::Api::name){}));
SEQSERVE_ORT_FUNCTIONS(CHECK_FUNCTION)

#define CHECK_CALLBACK(name)                                                   \
  static_assert(offsetof(OrtCustomOp, name) ==                                 \
                offsetof(ours::Operator, name));                               \
  static_assert(layout(decltype(OrtCustomOp::name){}) ==                       \
                layout(decltype(ours::Operator::name){}));
CHECK_CALLBACK(GetName)
CHECK_CALLBACK(GetExecutionProviderType)
CHECK_CALLBACK(GetInputType)
CHECK_CALLBACK(GetInputTypeCount)
CHECK_CALLBACK(GetOutputType)
CHECK_CALLBACK(GetOutputTypeCount)
CHECK_CALLBACK(KernelDestroy)
CHECK_CALLBACK(GetInputCharacteristic)
CHECK_CALLBACK(GetOutputCharacteristic)
CHECK_CALLBACK(GetInputMemoryType)
CHECK_CALLBACK(CreateKernelV2)
CHECK_CALLBACK(KernelComputeV2)

static_assert(sizeof(ours::Operator) >= sizeof(OrtCustomOp));
static_assert(offsetof(OrtApiBase, GetApi) == offsetof(ours::ApiBase, GetApi));
static_assert(ours::kApiVersion <= ORT_API_VERSION);
static_assert(ours::kInvalidArgument == ORT_INVALID_ARGUMENT);
static_assert(int(ours::kRequired) == INPUT_OUTPUT_REQUIRED);
static_assert(int(ours::kOptional) == INPUT_OUTPUT_OPTIONAL);
static_assert(int(ours::kAny) == ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED);
static_assert(int(ours::kFloat) == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
static_assert(int(ours::kInt8) == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8);
static_assert(int(ours::kInt32) == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32);
static_assert(int(ours::kBool) == ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL);
