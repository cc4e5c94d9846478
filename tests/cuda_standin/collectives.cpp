// NCCL's collectives, sends and receives. Each holds its stream, and never the host.
#include <algorithm>
#include <cstring>
#include <string_view>
#include <utility>

#include "communicators.h"
#include "runtime.h"

namespace standin {
namespace {

constexpr Nanoseconds COLLECTIVE_LATENCY = 20 * MICROSECOND;
constexpr size_t LINK_RATE = 100;  // bytes a nanosecond

// Makes a rank's output from the inputs of all.
using Combine = std::function<void(const Inputs&, char* output)>;

struct Operation {
    std::string_view name;  // empty for a send or a receive
    ncclComm_t communicator;
    cudaStream_t stream;
    Channel* channel;
    size_t size;  // of the larger of input and output, on the rank that has most
    const void* input;
    size_t input_size;
    void* output;
    size_t output_size;
    Combine combine;
};

thread_local int group_depth = 0;
thread_local std::vector<Operation> grouped_operations;

Nanoseconds duration_of(const Operation& operation) {
    return COLLECTIVE_LATENCY + operation.size / LINK_RATE;
}

Meeting plan_meeting(const Operation& operation) {
    Nanoseconds duration = duration_of(operation);
    Meeting meeting{operation.communicator->board, operation.channel, duration, {}, {}};
    // What NCCL does with calls that differ is undefined. Here they hang, as they often do.
    if (!operation.name.empty())
        meeting.signature = std::hash<std::string_view>()(operation.name) ^ operation.size;
    meeting.plan();
    if (operation.size > MAX_MOVED_BYTES) {
        forget_values(operation.output, operation.output_size);
        return meeting;
    }
    meeting.input = read_values(operation.input, operation.input_size);
    if (operation.output_size)
        meeting.deliver = [combine = operation.combine,
                           output = new_values(operation.output, operation.output_size)](
                              const Inputs& inputs) { combine(inputs, output->data()); };
    return meeting;
}

// The operations of a group run side by side, so that two ranks can both send before they receive.
cudaError_t launch_together(Lock& lock, cudaStream_t stream, const std::vector<Operation>& group) {
    Work work(Work::KERNEL);
    if (stream->capture) {
        for (const Operation& operation : group) work.duration += duration_of(operation);
        return submit(lock, stream, work);
    }
    std::vector<Meeting> meetings;
    for (const Operation& operation : group) meetings.push_back(plan_meeting(operation));
    work.meet = [meetings](Nanoseconds start) mutable {
        Nanoseconds end = start;
        for (Meeting& meeting : meetings) end = std::max(end, meeting.attend(start));
        return end;
    };
    call_counts.launches++;
    WorkPtr queued = enqueue(lock, *stream, std::move(work));
    for (const Operation& operation : group) operation.communicator->last_work = queued;
    return cudaSuccess;
}

ncclResult_t launch_group() {
    std::vector<Operation> operations = std::exchange(grouped_operations, {});
    cudaError_t error = device_call([&](Lock& lock) {
        std::map<cudaStream_t, std::vector<Operation>> by_stream;
        for (const Operation& operation : operations) {
            cudaStream_t stream = find_stream(operation.stream, operation.communicator->device);
            by_stream[stream].push_back(operation);
        }
        for (const auto& [stream, group] : by_stream)
            if (cudaError_t error = launch_together(lock, stream, group)) return error;
        return cudaSuccess;
    });
    return error ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t start_operation(Operation operation) {
    grouped_operations.push_back(std::move(operation));
    return group_depth ? ncclSuccess : launch_group();
}

size_t bytes_of(size_t count, ncclDataType_t type) {
    switch (type) {
        case ncclFloat16: case ncclBfloat16: return 2 * count;
        case ncclInt32: case ncclUint32: case ncclFloat32: return 4 * count;
        case ncclInt64: case ncclUint64: case ncclFloat64: return 8 * count;
        default: return count;
    }
}

template <class Number>
Combine reduce_as(ncclRedOp_t reduction, size_t first, size_t count) {
    return [=](const Inputs& inputs, char* output) {
        for (size_t index = 0; index < count; index++) {
            auto value_of = [&](size_t rank) {
                return reinterpret_cast<const Number*>(inputs[rank])[first + index];
            };
            Number result = value_of(0);
            for (size_t rank = 1; rank < inputs.size(); rank++) {
                if (reduction == ncclMax) result = std::max(result, value_of(rank));
                else if (reduction == ncclMin) result = std::min(result, value_of(rank));
                else if (reduction == ncclProd) result *= value_of(rank);
                else result += value_of(rank);
            }
            if (reduction == ncclAvg) result /= Number(inputs.size());
            reinterpret_cast<Number*>(output)[index] = result;
        }
    };
}

// Reduces `count` elements, from the `first` on.
Combine reduce(ncclDataType_t type, ncclRedOp_t reduction, size_t first, size_t count) {
    switch (type) {
        case ncclInt8: return reduce_as<int8_t>(reduction, first, count);
        case ncclUint8: return reduce_as<uint8_t>(reduction, first, count);
        case ncclInt32: return reduce_as<int32_t>(reduction, first, count);
        case ncclUint32: return reduce_as<uint32_t>(reduction, first, count);
        case ncclInt64: return reduce_as<int64_t>(reduction, first, count);
        case ncclUint64: return reduce_as<uint64_t>(reduction, first, count);
        case ncclFloat32: return reduce_as<float>(reduction, first, count);
        case ncclFloat64: return reduce_as<double>(reduction, first, count);
        default: return [](const Inputs&, char*) {};  // shorter floats come out as 0
    }
}

Combine take_from(int member, size_t size) {
    return [=](const Inputs& inputs, char* output) { memcpy(output, inputs[member], size); };
}

Combine concatenate(size_t offset, size_t size) {
    return [=](const Inputs& inputs, char* output) {
        for (size_t rank = 0; rank < inputs.size(); rank++)
            memcpy(output + rank * size, inputs[rank] + offset, size);
    };
}

bool has_rank(ncclComm_t communicator, int rank) {
    return rank >= 0 && rank < communicator->board->ranks;
}

}  // namespace
}  // namespace standin

using namespace standin;

ncclResult_t ncclGroupStart() {
    group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    if (group_depth == 0) return ncclInvalidUsage;
    return --group_depth ? ncclSuccess : launch_group();
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t communicator, cudaStream_t stream) {
    size_t size = bytes_of(count, type);
    return start_operation({__func__, communicator, stream, &communicator->board->collectives, size,
                            input, size, output, size, reduce(type, reduction, 0, count)});
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                        ncclRedOp_t reduction, int root, ncclComm_t communicator,
                        cudaStream_t stream) {
    Board& board = *communicator->board;
    size_t size = bytes_of(count, type);
    return start_operation({__func__, communicator, stream, &board.collectives, size, input, size,
                            output, board.rank == root ? size : 0,
                            reduce(type, reduction, 0, count)});
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t communicator,
                               cudaStream_t stream) {
    Board& board = *communicator->board;
    size_t part = bytes_of(count, type), whole = part * board.ranks;
    return start_operation({__func__, communicator, stream, &board.collectives, whole, input, whole,
                            output, part, reduce(type, reduction, board.rank * count, count)});
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t communicator, cudaStream_t stream) {
    if (!has_rank(communicator, root)) return ncclInvalidArgument;
    Board& board = *communicator->board;
    size_t size = bytes_of(count, type);
    return start_operation({__func__, communicator, stream, &board.collectives, size, input,
                            board.rank == root ? size : 0, output, size, take_from(root, size)});
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root,
                       ncclComm_t communicator, cudaStream_t stream) {
    return ncclBroadcast(buffer, buffer, count, type, root, communicator, stream);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t communicator, cudaStream_t stream) {
    Board& board = *communicator->board;
    size_t part = bytes_of(count, type), whole = part * board.ranks;
    return start_operation({__func__, communicator, stream, &board.collectives, whole, input, part,
                            output, whole, concatenate(0, part)});
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type,
                        int root, ncclComm_t communicator, cudaStream_t stream) {
    Board& board = *communicator->board;
    size_t part = bytes_of(count, type), whole = part * board.ranks;
    return start_operation({__func__, communicator, stream, &board.collectives, whole, input, part,
                            output, board.rank == root ? whole : 0, concatenate(0, part)});
}

ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type,
                          ncclComm_t communicator, cudaStream_t stream) {
    Board& board = *communicator->board;
    size_t part = bytes_of(count, type), whole = part * board.ranks;
    return start_operation({__func__, communicator, stream, &board.collectives, whole, input, whole,
                            output, whole, concatenate(board.rank * part, part)});
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
    if (!has_rank(communicator, peer)) return ncclInvalidArgument;
    size_t size = bytes_of(count, type);
    return start_operation({"", communicator, stream, &communicator->board->sends[peer], size,
                            input, size, nullptr, 0, nullptr});
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
    if (!has_rank(communicator, peer)) return ncclInvalidArgument;
    size_t size = bytes_of(count, type);
    return start_operation({"", communicator, stream, &communicator->board->receives[peer], size,
                            nullptr, 0, output, size, take_from(0, size)});
}
