// The few parts of ONNX Runtime's C API that the operators use.
//
// The API is an append-only table of function pointers, so a position never changes.
// tests/kernels/native/api_positions.cpp checks everything here against the real header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace seqserve::ort {

constexpr uint32_t kApiVersion = 24;
constexpr uint32_t kOperatorVersion = 16;  // the first whose callbacks can return an error

struct Status;
struct Value;
struct Info;
struct Context;
struct Domain;
struct SessionOptions;

enum Type : int {
  kAny = 0,
  kFloat = 1,
  kInt8 = 3,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kDouble = 11
};
enum Presence : int { kRequired = 0, kOptional = 1 };
constexpr int kInvalidArgument = 2;

struct ApiBase {
  void* const* (*GetApi)(uint32_t version);
};

struct Operator {
  uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const Operator*);
  const char* (*GetExecutionProviderType)(const Operator*);
  Type (*GetInputType)(const Operator*, size_t);
  size_t (*GetInputTypeCount)(const Operator*);
  Type (*GetOutputType)(const Operator*, size_t);
  size_t (*GetOutputTypeCount)(const Operator*);
  void* KernelCompute;
  void (*KernelDestroy)(void* kernel);
  Presence (*GetInputCharacteristic)(const Operator*, size_t);
  Presence (*GetOutputCharacteristic)(const Operator*, size_t);
  int (*GetInputMemoryType)(const Operator*, size_t);
  void* variadic[4];
  Status* (*CreateKernelV2)(const Operator*, const void* api, const Info*, void** kernel);
  Status* (*KernelComputeV2)(void* kernel, Context*);
  void* later[8];  // null, for callbacks of later versions
};

// X(position, result, name, parameters)
#define SEQSERVE_ORT_FUNCTIONS(X)                                                                \
  X(0, Status*, CreateStatus, (int code, const char* message))                                   \
  X(2, const char*, GetErrorMessage, (const Status*))                                            \
  X(26, Status*, CreateCustomOpDomain, (const char* name, Domain**))                             \
  X(27, Status*, CustomOpDomain_Add, (Domain*, const Operator*))                                 \
  X(28, Status*, AddCustomOpDomain, (SessionOptions*, Domain*))                                  \
  X(51, Status*, GetTensorMutableData, (const Value*, void** data))                              \
  X(85, Status*, KernelInfoGetAttribute_float, (const Info*, const char*, float*))               \
  X(86, Status*, KernelInfoGetAttribute_int64, (const Info*, const char*, int64_t*))             \
  X(87, Status*, KernelInfoGetAttribute_string, (const Info*, const char*, char*, size_t*))      \
  X(90, Status*, KernelContext_GetInput, (const Context*, size_t, const Value**))                \
  X(91, Status*, KernelContext_GetOutput, (Context*, size_t, const int64_t*, size_t, Value**))   \
  X(93, void, ReleaseStatus, (Status*))                                                          \
  X(230, Status*, KernelInfo_GetInputCount, (const Info*, size_t*))                              \
  X(232, Status*, KernelInfo_GetInputName, (const Info*, size_t, char*, size_t*))                \
  X(249, Status*, KernelInfoGetConstantInput_tensor, (const Info*, size_t, int*, const Value**)) \
  X(274, Status*, KernelContext_ParallelFor,                                                     \
    (const Context*, void (*)(void*, size_t), size_t total, size_t batches, void* data))         \
  X(414, Status*, GetTensorElementTypeAndShapeDataReference,                                     \
    (const Value*, Type*, const int64_t** sizes, size_t* rank))

struct Api {
#define SEQSERVE_MEMBER(position, result, name, parameters) result(*name) parameters;
  SEQSERVE_ORT_FUNCTIONS(SEQSERVE_MEMBER)
#undef SEQSERVE_MEMBER

  void bind(void* const* table) {
#define SEQSERVE_BIND(position, result, name, parameters) \
  name = reinterpret_cast<decltype(name)>(table[position]);
    SEQSERVE_ORT_FUNCTIONS(SEQSERVE_BIND)
#undef SEQSERVE_BIND
  }
};

inline Api api;  // bound when the library is first registered

}  // namespace seqserve::ort
