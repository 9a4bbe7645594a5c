// What a CPU-only torch lacks to believe in CUDA, and a way to relabel a tensor's device in place.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

using namespace c10;
using Clock = std::chrono::steady_clock;

static DeviceIndex current = 0;

// Kernels finish before they return, so streams are always idle, and an event is a time.
struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return 2; }
  Device getDevice() const override { return Device(kCUDA, current); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.index() >= 0) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    auto old = getDevice();
    setDevice(device);
    return old;
  }
  void synchronizeDevice(const DeviceIndex) const override {}

  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}

  void record(void** event, const Stream&, const DeviceIndex, const EventFlag) const override {
    *event = reinterpret_cast<void*>(Clock::now().time_since_epoch().count());
  }
  double elapsedTime(void* start, void* end, const DeviceIndex) const override {
    Clock::duration ticks(reinterpret_cast<intptr_t>(end) - reinterpret_cast<intptr_t>(start));
    return std::chrono::duration<double, std::milli>(ticks).count();
  }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 2; }
  DeviceIndex getCurrentDevice() const override { return current; }
  int getNumGPUs() const override { return 2; }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
  long versionCuDNN() const override { return 0; }
  long versionRuntimeCuDNN() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return GetDefaultCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

struct OpenTensor : TensorImpl {
  using TensorImpl::device_opt_;
};

static Device device_of(int index) { return index < 0 ? Device(kCPU) : Device(kCUDA, index); }

extern "C" {
void set_current(int index) { current = index; }
int get_current() { return current; }

void move_storage(StorageImpl* storage, int index) {
  storage->_mutable_data_ptr_no_checks().unsafe_set_device(device_of(index));
}

void move(TensorImpl* tensor, int index) {
  if (tensor->has_storage()) move_storage(tensor->unsafe_storage().unsafeGetStorageImpl(), index);
  tensor->*(&OpenTensor::device_opt_) = device_of(index);
  tensor->_change_backend_component_keys(device_of(index));
}
}
