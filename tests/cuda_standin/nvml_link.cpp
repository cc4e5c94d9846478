// Tells the NVML stand-in how busy and how full each GPU is, through its state file.
//
// Several processes may use the GPUs. Each keeps its own row in a table beside the state file, and
// writes the sum of all rows to the state file.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <string>

#include "runtime.h"

namespace standin {
namespace {

// NVML documents a sample period of between a sixth of a second and one second.
constexpr Nanoseconds SAMPLE_PERIOD = 200 * MILLISECOND;
// A process that was killed leaves its row behind.
constexpr Nanoseconds ROW_LIFETIME = 10 * SAMPLE_PERIOD;
constexpr const char* OTHER_PID = "4000000";

struct Usage {
    bool has_context;
    int percent;
    size_t mib;
};

struct Row {
    pid_t pid;
    Nanoseconds written;
    Usage gpus[MAX_GPUS];
};

struct Feeder {
    std::string state_path;
    pid_t pid = 0;
    std::mutex mutex;  // the table's file lock keeps out only other processes
    bool has_stopped = false;
    Nanoseconds sampled_at = 0, busy_before[MAX_GPUS] = {};
};
Feeder& feeder = *new Feeder;

Row sample_usage() {
    Lock lock = lock_state();
    Row row{feeder.pid, now(), {}};
    double period = row.written - feeder.sampled_at;
    for (int device = 0; device < device_count(); device++) {
        BusyTime time = busy_time(device);
        Nanoseconds busy = time.total - (settings().copies_idle ? time.host_copies : 0);
        double share = (busy - feeder.busy_before[device]) / period;
        row.gpus[settings().gpu_of_device[device]] = {devices[device].has_context,
                                                      std::clamp<int>(lround(100 * share), 0, 100),
                                                      devices[device].used_bytes / MIB};
        feeder.busy_before[device] = busy;
    }
    feeder.sampled_at = row.written;
    return row;
}

std::string state_lines(const std::vector<Row>& rows) {
    using std::to_string;
    std::string percents, memory, processes;
    for (int gpu = 0; gpu < settings().gpus; gpu++) {
        Usage sum{false, 0, settings().others_bytes / MIB};
        if (sum.mib)
            processes += to_string(gpu) + ":" + OTHER_PID + ":" + to_string(sum.mib) + ":0,";
        for (const Row& row : rows) {
            const Usage& usage = row.gpus[gpu];
            if (!usage.has_context) continue;
            sum.percent += usage.percent, sum.mib += usage.mib;
            processes += to_string(gpu) + ":" + to_string(row.pid) + ":" + to_string(usage.mib) +
                         ":" + to_string(usage.percent) + ",";
        }
        percents += (gpu ? "," : "") + to_string(std::min(sum.percent, 100));
        memory += (gpu ? "," : "") + to_string(sum.mib);
    }
    return "UTIL=" + percents + "\nMEM_USED_MIB=" + memory + "\nPROCS=" + processes +
           "\nMEM_TOTAL_MIB=" + to_string(settings().memory_bytes / MIB) + "\n";
}

// Lines with other names are a test's own, and stay.
void write_state(std::string text) {
    std::string own_lines = "\n" + text, draft = feeder.state_path + ".draft";
    std::ifstream before(feeder.state_path);
    for (std::string line; getline(before, line);)
        if (own_lines.find("\n" + line.substr(0, line.find('=')) + "=") == std::string::npos)
            text += line + "\n";
    std::ofstream(draft) << text;
    rename(draft.c_str(), feeder.state_path.c_str());
}

void publish_usage(const Row& own, bool is_last) {
    std::lock_guard<std::mutex> guard(feeder.mutex);
    if (feeder.has_stopped) return;
    feeder.has_stopped = is_last;
    int table = open((feeder.state_path + ".table").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (table < 0) return;
    if (lockf(table, F_LOCK, 0) == 0) {
        std::vector<Row> rows{own};
        for (Row row; read(table, &row, sizeof row) == sizeof row;)
            if (row.pid != own.pid && now() - row.written < ROW_LIFETIME) rows.push_back(row);
        ssize_t size = rows.size() * sizeof(Row);
        if (pwrite(table, rows.data(), size, 0) == size && ftruncate(table, size) == 0)
            write_state(state_lines(rows));
    }
    close(table);
}

// It runs even with no state file, since busy_time() is also what lets go of old intervals.
void keep_feeding() {
    while (true) {
        nap(SAMPLE_PERIOD);
        Row row = sample_usage();
        if (!feeder.state_path.empty()) publish_usage(row, false);
    }
}

void withdraw_usage() {
    if (getpid() == feeder.pid) publish_usage({feeder.pid, now(), {}}, true);  // not in a fork
}

}  // namespace

void start_feeding_nvml() {
    if (feeder.pid) return;
    feeder.pid = getpid();
    feeder.sampled_at = now();
    if (const char* path = getenv("NVML_STANDIN_STATE")) {
        feeder.state_path = path;
        atexit(withdraw_usage);
    }
    start_thread(keep_feeding);
}

}  // namespace standin
