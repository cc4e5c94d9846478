// Allocation on the device and of pinned memory.
#include <sys/mman.h>

#include "runtime.h"
#include "values.h"

namespace standin {

static auto& regions = *new std::map<uintptr_t, Region>;

Region region_of(const void* address) {
    auto next = regions.upper_bound(uintptr_t(address));
    if (next == regions.begin()) return {};
    auto& [start, region] = *std::prev(next);
    return uintptr_t(address) < start + region.size ? region : Region{};
}

static size_t free_bytes(const Device& device) {
    return settings().memory_bytes - settings().others_bytes - device.used_bytes;
}

// Device memory is only a range of addresses. It takes no RAM, and the host cannot read it.
static cudaError_t allocate(void** address, size_t size, Memory memory) {
    return device_call([&](Lock&) {
        if (cudaError_t error = check_unsafe_call()) return error;
        Device& device = use_device();
        bool is_on_device = memory == Memory::DEVICE;
        *address = nullptr;
        if (size == 0) return cudaSuccess;
        if (is_on_device && size > free_bytes(device)) return cudaErrorMemoryAllocation;
        void* mapped = mmap(nullptr, size, is_on_device ? PROT_NONE : PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (mapped == MAP_FAILED) return cudaErrorMemoryAllocation;
        if (is_on_device) device.used_bytes += size;
        regions[uintptr_t(mapped)] = {memory, size, current_device, true};
        *address = mapped;
        return cudaSuccess;
    });
}

// Freeing waits for the device, which is why torch.cuda.empty_cache() is slow in a loop.
static cudaError_t release(void* address, Memory memory) {
    return device_call([&](Lock& lock) {
        use_device();
        if (!address) return cudaSuccess;
        if (cudaError_t error = check_unsafe_call()) return error;
        Region region = region_of(address);
        if (region.memory != memory || !regions.erase(uintptr_t(address)))
            return cudaErrorInvalidValue;
        wait_for_device(lock, region.device);
        if (memory == Memory::DEVICE) devices[region.device].used_bytes -= region.size;
        forget_values(address, region.size);
        if (region.is_ours) munmap(address, region.size);
        return cudaSuccess;
    });
}

}  // namespace standin

using namespace standin;

cudaError_t cudaMalloc(void** address, size_t size) {
    return allocate(address, size, Memory::DEVICE);
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
    return allocate(address, size, Memory::PINNED);
}

cudaError_t cudaHostRegister(void* address, size_t size, unsigned) {
    return device_call([&](Lock&) {
        use_device();
        if (region_of(address).memory != Memory::PAGEABLE)
            return cudaErrorHostMemoryAlreadyRegistered;
        regions[uintptr_t(address)] = {Memory::PINNED, size, current_device, false};
        return cudaSuccess;
    });
}

cudaError_t cudaFree(void* address) { return release(address, Memory::DEVICE); }
cudaError_t cudaFreeHost(void* address) { return release(address, Memory::PINNED); }
cudaError_t cudaHostUnregister(void* address) { return release(address, Memory::PINNED); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    return device_call([&](Lock&) {
        *total = settings().memory_bytes;
        *free = free_bytes(use_device());
        return cudaSuccess;
    });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
    Lock lock = lock_state();
    Region region = region_of(address);
    *attributes = {};
    attributes->type = region.memory == Memory::DEVICE   ? cudaMemoryTypeDevice
                       : region.memory == Memory::PINNED ? cudaMemoryTypeHost
                                                         : cudaMemoryTypeUnregistered;
    attributes->device = region.device;
    if (region.memory != Memory::PAGEABLE) attributes->devicePointer = const_cast<void*>(address);
    if (region.memory != Memory::DEVICE) attributes->hostPointer = const_cast<void*>(address);
    return cudaSuccess;
}
