// Makes a CPU build of torch accept the device "cuda", whose tensors are host memory under another label.
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

using namespace c10;
using at::Tensor;

static const Device GPU(kCUDA, 0);
static std::atomic<int64_t> allocated_bytes{0};
static std::atomic<int64_t> peak_bytes{0};

// There is one device with one stream, and all work is done by the time a call returns.
struct SimulatedGuard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, GPU); }
  Stream getDefaultStream(Device) const override { return getStream(GPU); }
  Stream getNewStream(Device, int) const override { return getStream(GPU); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(GPU); }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, SimulatedGuard);

namespace at {
// Autograd asks these hooks whether there is an accelerator.
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks)
}  // namespace at

// A device storage owns one of these, which keeps the host memory alive.
struct Allocation {
  Storage host;
  int64_t bytes;
};

static void free_allocation(void* context) {
  auto* allocation = static_cast<Allocation*>(context);
  allocated_bytes -= allocation->bytes;
  delete allocation;
}

static Storage device_storage(const Storage& host) {
  auto* allocation = new Allocation{host, static_cast<int64_t>(host.nbytes())};
  allocated_bytes += allocation->bytes;
  peak_bytes = std::max<int64_t>(peak_bytes, allocated_bytes);
  DataPtr data(const_cast<void*>(host.data()), allocation, free_allocation, GPU);
  return Storage(Storage::use_byte_size_t(), host.nbytes(), std::move(data), nullptr, false);
}

static Tensor tensor_over(Storage storage, DispatchKey key, const Tensor& layout) {
  auto tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), layout.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes(), layout.strides(), layout.storage_offset());
  return tensor;
}

static Tensor on_device(const Tensor& host) {
  return tensor_over(device_storage(host.storage()), DispatchKey::CUDA, host);
}

static Tensor on_host(const Tensor& tensor) {
  auto* allocation = static_cast<Allocation*>(tensor.storage().data_ptr().get_context());
  return tensor_over(allocation->host, DispatchKey::CPU, tensor);
}

static Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  if (strides.size() == sizes.size()) {
    impl->set_sizes_and_strides(sizes, strides, offset);
  } else {
    impl->set_sizes_contiguous(sizes);
    impl->set_storage_offset(offset);
  }
  return tensor;
}

static Tensor& set_whole_storage(Tensor& tensor, Storage storage) {
  int64_t elements = storage.nbytes() / tensor.element_size();
  return set_storage(tensor, std::move(storage), 0, {elements}, {1});
}

// For an output that a kernel has resized.
static void rebind(Tensor tensor, const Tensor& host) {
  set_storage(tensor, device_storage(host.storage()), host.storage_offset(), host.sizes(), host.strides());
}

TORCH_LIBRARY(cuda_sim, m) {
  m.def("on_device(Tensor host) -> Tensor");
  m.def("on_host(Tensor tensor) -> Tensor");
  m.def("rebind(Tensor tensor, Tensor host) -> ()");
  m.def("allocated_bytes", []() -> int64_t { return allocated_bytes; });
  m.def("peak_bytes", []() -> int64_t { return peak_bytes; });
  m.def("reset_peak", []() { peak_bytes = allocated_bytes.load(); });
}

TORCH_LIBRARY_IMPL(cuda_sim, CompositeExplicitAutograd, m) {
  m.impl("on_device", on_device);
  m.impl("on_host", on_host);
  m.impl("rebind", rebind);
}

TORCH_LIBRARY_IMPL(cuda_sim, Autograd, m) {
  for (auto name : {"on_device", "on_host", "rebind"}) m.impl(name, torch::CppFunction::makeFallthrough());
}

// Views touch no memory, so the CPU's code serves.
TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("set_.source_Storage", set_whole_storage);
  m.impl("set_.source_Storage_storage_offset", set_storage);
}
