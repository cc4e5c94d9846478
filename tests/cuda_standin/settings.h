// The clock, and the settings that README.md lists.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace standin {

using Nanoseconds = int64_t;
constexpr Nanoseconds MICROSECOND = 1000, MILLISECOND = 1000 * MICROSECOND;
constexpr Nanoseconds SECOND = 1000 * MILLISECOND;
constexpr size_t MIB = 1 << 20;
constexpr int MAX_GPUS = 16;

// All processes of a machine share this clock, so ranks can compare their times.
Nanoseconds now();
// May oversleep. It is for polling.
void nap(Nanoseconds duration);
// Returns within some tens of microseconds of the time, if a core is free.
void wait_until(Nanoseconds time);

struct Settings {
    int gpus;
    // CUDA numbers only the visible GPUs, as "devices". This gives each device's index in NVML.
    std::vector<int> gpu_of_device;
    size_t memory_bytes;
    size_t others_bytes;  // what another process holds of each GPU
    Nanoseconds kernel_ns;
    double flop_per_ns;
    size_t queue_depth;
    bool spin;
    bool copies_idle;
};
const Settings& settings();

}  // namespace standin
