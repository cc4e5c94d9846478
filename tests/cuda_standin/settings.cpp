#include "settings.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <numeric>
#include <sstream>
#include <string>

namespace standin {

Nanoseconds now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

void nap(Nanoseconds duration) {
    timespec time{duration / SECOND, duration % SECOND};
    nanosleep(&time, nullptr);
}

void wait_until(Nanoseconds time) {
    // The kernel wakes a sleeper late, so the last stretch is always spun.
    constexpr Nanoseconds SPUN = 200 * MICROSECOND;
    for (Nanoseconds left; (left = time - now()) > 0;)
        if (!settings().spin && left > SPUN) nap(left - SPUN);
}

static double read_number(const char* name, double fallback, double lowest, double highest) {
    const char* text = getenv(name);
    if (!text || !*text) return fallback;
    char* rest;
    double value = strtod(text, &rest);
    if (!*rest && value >= lowest && value <= highest) return value;
    fprintf(stderr, "CUDA stand-in: %s=%s is not a number from %g to %g\n", name, text, lowest,
            highest);
    _Exit(2);
}

// An entry is an index or the start of a UUID. As in CUDA, the first bad entry ends the list.
static std::vector<int> read_visible_gpus(int gpus) {
    const char* text = getenv("CUDA_VISIBLE_DEVICES");
    std::vector<int> visible(text ? 0 : gpus);
    std::iota(visible.begin(), visible.end(), 0);
    std::istringstream entries(text ? text : "");
    for (std::string entry; getline(entries, entry, ',');) {
        unsigned gpu;
        bool is_read = sscanf(entry.c_str(), "GPU-%2x", &gpu) == 1 ||
                       sscanf(entry.c_str(), "%u", &gpu) == 1;
        if (!is_read || gpu >= unsigned(gpus) || count(visible.begin(), visible.end(), gpu)) break;
        visible.push_back(gpu);
    }
    return visible;
}

// They are read at the first use, so a script can still set CUDA_VISIBLE_DEVICES for itself.
const Settings& settings() {
    static const Settings* const chosen = [] {
        auto* read = new Settings;
        read->gpus = read_number("CUDA_STANDIN_GPUS", 1, 0, MAX_GPUS);
        read->gpu_of_device = read_visible_gpus(read->gpus);
        read->memory_bytes = read_number("CUDA_STANDIN_MEMORY_MIB", 81920, 1, 1e6) * MIB;
        read->others_bytes =
            read_number("CUDA_STANDIN_OTHERS_MIB", 0, 0, read->memory_bytes / MIB) * MIB;
        read->kernel_ns = read_number("CUDA_STANDIN_KERNEL_NS", 2000, 0, 1e12);
        read->flop_per_ns = read_number("CUDA_STANDIN_FLOP_PER_NS", 50000, 1e-3, 1e12);
        read->queue_depth = read_number("CUDA_STANDIN_QUEUE_DEPTH", 1024, 1, 1e9);
        read->spin = read_number("CUDA_STANDIN_SPIN", 0, 0, 1);
        read->copies_idle = read_number("CUDA_STANDIN_COPIES_IDLE", 0, 0, 1);
        return read;
    }();
    return *chosen;
}

}  // namespace standin
