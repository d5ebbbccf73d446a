// Times an asynchronous collective by the rules of device_timing.py, which gives the reasons.
#pragma once

#include <c10/core/StreamGuard.h>

#include <mutex>
#include <unordered_map>

#include "known.h"
#include "pending.h"

namespace rankwatch {

using Buffers = std::vector<at::Tensor>;

inline Buffers buffers_of(c10::ArrayRef<c10::IValue> arguments, const std::vector<int>& places) {
  Buffers buffers;
  for (int at : places) {
    const c10::IValue& argument = arguments[at];
    for (const c10::IValue& each : argument.isList() ? argument.toListRef() : c10::ArrayRef(argument)) {
      buffers.push_back(each.toTensor());
    }
  }
  return buffers;
}

// Freeing a tensor or a storage can take the GIL, so they leave the lock first.
class AsynchronousEnds {
 public:
  bool are_long_lived(const Buffers& buffers) {
    std::vector<decltype(seen_)::node_type> forgotten;
    std::lock_guard lock(mutex_);
    bool known = std::all_of(buffers.begin(), buffers.end(), [this](const at::Tensor& each) {
      return each.has_storage() && seen_.count(each.storage().unsafeGetStorageImpl());
    });
    if (seen_.size() > RANKWATCH_MAX_STORAGES) {
      size_t kept = 0;
      for (auto next = seen_.begin(); next != seen_.end();) {
        auto each = next++;
        if (each->second.expired() || ++kept > RANKWATCH_MAX_STORAGES / 2) forgotten.push_back(seen_.extract(each));
      }
    }
    for (const at::Tensor& each : buffers) {
      if (!each.has_storage()) continue;
      seen_.try_emplace(each.storage().unsafeGetStorageImpl(), each.storage().getWeakStorageImpl());
    }
    return known;
  }

  // Has the side stream wait for the Work, and stops the watch there.
  void stop_aside(const Call& call, int watch, const c10::IValue& result, Buffers buffers) noexcept {
    const Marking& marking = call.known.marking;
    Markers& markers = *marking.markers;
    uint64_t key = Markers::key_of(call.known.lane, call.sequence);
    try {
      WorkPtr work = result.toCustomClass<c10d::Work>();
      if (!work) return void(markers.stop(watch));
      FuturePtr future = marking.by_future ? work->getFuture() : FuturePtr();
      if (future && !future->completed()) return markers.drop(watch);
      hold(key, buffers);
      c10::StreamGuard guard(c10::Stream::unpack3(*marking.side_stream, markers.device, c10::kCUDA));
      future ? future->wait() : void(work->wait());
      if (markers.stop(watch, Markers::kStoppedAside)) return;
    } catch (const std::exception&) {
      markers.drop(watch);
    }
    let_go(key);
  }

  void let_go(uint64_t key) {
    decltype(held_)::node_type freed;
    std::lock_guard lock(mutex_);
    freed = held_.extract(key);
  }

  void let_go_of_all() {
    decltype(held_) freed;
    decltype(seen_) forgotten;
    std::lock_guard lock(mutex_);
    freed.swap(held_), forgotten.swap(seen_);
  }

 private:
  void hold(uint64_t key, Buffers& buffers) {
    std::lock_guard lock(mutex_);
    held_[key].swap(buffers);
  }

  std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> seen_;
  std::unordered_map<uint64_t, Buffers> held_;
};

}  // namespace rankwatch
