// What the shared library exports. No exception crosses this boundary.
#include <deque>

#include "isa.h"
#include "ort/operators.h"

#define SEQSERVE_EXPORT extern "C" __attribute__((visibility("default")))

namespace seqserve::ort {
namespace {

template <class Work>
Status* guarded(const char* name, const Work& work) {
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return api.CreateStatus(kInvalidArgument, (name + std::string(": ") + error.what()).c_str());
  }
}

struct Instance {
  const Definition& definition;
  const Primitives& isa;
  const Kernel kernel;
};

struct Registration : Operator {
  const Definition& definition;

  static const Definition& of(const Operator* self) {
    return static_cast<const Registration*>(self)->definition;
  }

  explicit Registration(const Definition& source) : Operator{}, definition(source) {
    version = kOperatorVersion;
    GetName = [](const Operator* self) { return of(self).name; };
    GetExecutionProviderType = [](const Operator*) { return "CPUExecutionProvider"; };
    GetInputTypeCount = [](const Operator* self) { return of(self).inputs.size(); };
    GetInputType = [](const Operator* self, size_t i) { return of(self).inputs[i].type; };
    GetInputCharacteristic = [](const Operator* self, size_t i) {
      return of(self).inputs[i].presence;
    };
    GetInputMemoryType = [](const Operator*, size_t) { return 0; };
    GetOutputTypeCount = [](const Operator* self) { return of(self).outputs.size(); };
    GetOutputType = [](const Operator* self, size_t i) { return of(self).outputs[i]; };
    GetOutputCharacteristic = [](const Operator*, size_t) { return kRequired; };
    CreateKernelV2 = [](const Operator* self, const void*, const Info* info, void** instance) {
      const Definition& kind = of(self);
      return guarded(kind.name, [&] {
        *instance = new Instance{kind, active_isa(), kind.create(Node(info, kind.inputs))};
      });
    };
    KernelComputeV2 = [](void* pointer, Context* context) {
      const Instance& instance = *static_cast<const Instance*>(pointer);
      [[maybe_unused]] const FlushDenormals mode;
      return guarded(instance.definition.name, [&] {
        instance.kernel(Call(context, instance.definition.inputs, instance.isa));
      });
    };
    KernelDestroy = [](void* instance) { delete static_cast<Instance*>(instance); };
  }
};

// A deque, since ONNX Runtime keeps pointers to its elements.
std::deque<Definition>& definitions() {
  static std::deque<Definition> all;
  return all;
}

// One domain serves every session, for the life of the process.
Domain* make_domain() {
  Domain* domain = nullptr;
  check(api.CreateCustomOpDomain("seqserve", &domain));
  for (const Definition& each : definitions()) {
    check(api.CustomOpDomain_Add(domain, new Registration(each)));
  }
  return domain;
}

}  // namespace

Register::Register(const std::vector<Definition>& operators) {
  definitions().insert(definitions().end(), operators.begin(), operators.end());
}

SEQSERVE_EXPORT Status* RegisterCustomOps(SessionOptions* options, const ApiBase* base) {
  void* const* table = base->GetApi(kApiVersion);
  if (!table) {
    const auto create_status = reinterpret_cast<decltype(api.CreateStatus)>(base->GetApi(1)[0]);
    return create_status(kInvalidArgument, "seqserve needs a newer ONNX Runtime");
  }
  static std::once_flag bound;
  std::call_once(bound, [&] { api.bind(table); });
  return guarded("seqserve", [&] {
    active_isa();
    static Domain* const domain = make_domain();
    check(api.AddCustomOpDomain(options, domain));
  });
}

SEQSERVE_EXPORT const char* seqserve_supported_isas() { return supported_isa_names().c_str(); }

// For benchmarks: see `Primitives::peak`. `isa` is a place among the supported sets.
SEQSERVE_EXPORT double seqserve_peak(size_t isa, bool quantized, size_t rounds) {
  return isa < supported_isas().size() ? supported_isas()[isa]->peak(quantized, rounds) : 0;
}

}  // namespace seqserve::ort
