// How ranks meet: each posts in shared memory when its stream arrives, with its small input. The
// meeting ends a fixed time after the latest arrival. Nothing tells a rank that another has died.
#pragma once

#include <atomic>
#include <functional>
#include <string>

#include "timeline.h"
#include "values.h"

namespace standin {

struct Post {
    std::atomic<uint64_t> number;  // of the meeting, from 1. It is written last.
    Nanoseconds arrival;
    size_t signature;
    char input[MAX_MOVED_BYTES];
};

// One member's view of a series of meetings that all members attend in the same order.
struct Channel {
    // Two for each member, used in turn. A member can be only one meeting ahead of the slowest, so
    // it never overwrites a post that another has yet to read.
    Post* posts = nullptr;
    int members = 0, own_place = 0;
    uint64_t planned = 0, finished = 0;
    Nanoseconds last_end = 0;

    Post& post(int member, uint64_t meeting) const { return posts[2 * member + meeting % 2]; }
};

// The memory that the ranks of one communicator share, as one rank sees it.
struct Board {
    Board(const std::string& name, int ranks, int rank);
    ~Board();
    Board(const Board&) = delete;
    bool is_open() const { return memory != nullptr; }
    // Blocks the host until every rank has opened the board.
    void wait_for_all_ranks();

    const std::string name;
    const int ranks, rank;
    Channel collectives, splits;
    std::vector<Channel> sends, receives;  // by peer
    bool is_aborted = false;

private:
    void* memory = nullptr;
    size_t size = 0;
};

// Every member's input, in the order of their places.
using Inputs = std::vector<const char*>;

struct Meeting {
    std::shared_ptr<Board> board;
    Channel* channel;
    Nanoseconds duration;
    Contents input;
    std::function<void(const Inputs&)> deliver;  // may be empty
    size_t signature = 0;  // Members whose signatures differ never meet.
    uint64_t number = 0;
    Nanoseconds end = UNKNOWN;

    // Takes the next place in the channel's order.
    void plan() { number = ++channel->planned; }
    // Gives the end, or UNKNOWN until all have arrived. It never blocks, so callers ask again.
    Nanoseconds attend(Nanoseconds arrival);
};

}  // namespace standin
