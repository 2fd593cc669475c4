// Checked access to a node's attributes and tensors. Whatever does not fit throws.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "blocks/batch.h"
#include "blocks/machine.h"
#include "ort/api.h"

namespace seqserve::ort {

constexpr size_t kFree = SIZE_MAX;            // any size will do
constexpr size_t kLargest = size_t{1} << 28;  // no size is larger, so positions fit in an int32

[[noreturn]] void fail(const std::string& message);
void check(Status*);

struct Input {
  std::string name;
  Type type;
  Presence presence = kRequired;
};
using Signature = std::vector<Input>;

struct Tensor {
  static constexpr size_t kMostAxes = 5;
  const char* name = "";
  bool present = false;
  Type type = kAny;
  size_t rank = 0, sizes[kMostAxes] = {};
  const void* data = nullptr;  // null only where the tensor is absent

  // An absent tensor has any shape.
  const Tensor& expect(std::initializer_list<size_t> shape) const;

  template <class Item>
  const Item* as() const {
    return static_cast<const Item*>(data);
  }
};

// A node while its session loads.
class Node {
 public:
  Node(const Info* info, const Signature& inputs) : info_(info), inputs_(inputs) {}

  bool has(const char* attribute) const;  // of a whole number
  size_t count(const char* attribute, size_t least = 1) const;
  bool flag(const char* attribute) const { return count(attribute, 0) != 0; }
  float number(const char* attribute) const;
  // The place of a text attribute among the choices.
  size_t choice(const char* attribute, std::initializer_list<const char*> choices) const;
  // An initializer, which lives as long as the session.
  Tensor constant(const std::string& input) const;

 private:
  const Info* info_;
  const Signature& inputs_;
};

// A node while it runs.
class Call {
 public:
  Call(Context* context, const Signature& inputs, const Primitives& isa);

  Tensor input(std::string_view name) const;
  // The output at `index`, uninitialised. `Item` must be the type that the definition gives it.
  template <class Item>
  Item* output(size_t index, std::initializer_list<size_t> shape) const {
    return static_cast<Item*>(allocate(index, shape));
  }
  float* output(std::initializer_list<size_t> shape) const { return output<float>(0, shape); }
  // The `lengths` input, checked, with `key_mask` if the operator has one.
  Batch batch(size_t items, size_t tokens) const;

  const Machine machine;

 private:
  void* allocate(size_t index, std::initializer_list<size_t> shape) const;

  Context* context_;
  const Signature& inputs_;
};

}  // namespace seqserve::ort
