// Tells a call from all that would be recorded differently: by op, arguments, thread and Python stack.
#pragma once

#include <ATen/core/ivalue.h>

#include <atomic>
#include <optional>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include "hash.h"

extern "C" int rankwatch_python_places(uintptr_t* places, int room);

namespace rankwatch {

struct Fingerprint {
  uint64_t family;  // equal for calls that differ only in their sizes
  uint64_t call;
};

// Stands for the phase of the checkpoint that this thread is in, which is part of a signature.
inline thread_local int64_t checkpoint_phase = 0;

inline const void* unboxed(const c10::IValue& box) { return box.toObjectRef().getSlot(0).internalToPointer(); }

// Only sizes and types are read, never values. False for an argument of a kind that is not known.
inline bool add_argument(Hash& hash, Hash& sizes, const c10::IValue& argument) {
  if (argument.isTensor()) {
    const at::Tensor& tensor = argument.toTensor();
    if (!tensor.defined()) return false;
    c10::Device device = tensor.device();
    sizes.add(tensor.numel());
    hash.add(uint64_t(tensor.scalar_type()) << 32 | uint64_t(device.type()) << 16 | uint16_t(device.index()));
    sizes.add(tensor.dim() ? tensor.size(0) : 1);  // an all-to-all's splits count rows
  } else if (argument.isInt()) {
    hash.add(argument.toInt());
  } else if (argument.isBool()) {
    hash.add(argument.toBool());
  } else if (argument.isList()) {
    auto items = argument.toListRef();
    bool are_splits = items.empty() || items[0].isInt();
    hash.add(are_splits ? 0 : items.size());
    sizes.add(items.size());
    for (const c10::IValue& item : items) {
      if (!add_argument(are_splits ? sizes : hash, sizes, item)) return false;
    }
  } else if (argument.isObject()) {
    hash.add(unboxed(argument));  // the group, which is forgotten before its address can be used again
  } else {
    return argument.isNone();
  }
  return true;
}

inline std::optional<Fingerprint> fingerprint(size_t op, size_t reduce_op_at,
                                              c10::ArrayRef<c10::IValue> arguments) noexcept {
  // Not the thread's id, which a later thread of another name may get.
  static std::atomic<uint64_t> threads{0};
  thread_local const uint64_t thread = ++threads;
  Hash hash, sizes;
  hash.add(thread << 8 | op);
  hash.add(uint64_t(checkpoint_phase));
  try {
    for (size_t at = 0; at < arguments.size(); at++) {
      if (at == reduce_op_at) {
        hash.add(static_cast<const c10d::ReduceOp*>(unboxed(arguments[at]))->op_);
      } else if (!add_argument(hash, sizes, arguments[at])) {
        return std::nullopt;
      }
    }
  } catch (const std::exception&) {  // symbolic sizes
    return std::nullopt;
  }
  uintptr_t places[2 * RANKWATCH_MAX_DEPTH];
  for (int at = rankwatch_python_places(places, std::size(places)); at-- > 0;) hash.add(places[at]);
  sizes.add(hash.value());
  return Fingerprint{hash.value(), sizes.value()};
}

}  // namespace rankwatch
