#include "rendezvous.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

namespace standin {

// The count of ranks that have opened the board comes first, and the posts after it.
constexpr size_t BOARD_HEADER_BYTES = 64;

Board::Board(const std::string& name, int ranks, int rank) : name(name), ranks(ranks), rank(rank) {
    // Two channels hold all ranks, and one holds each sender with each receiver. Pages that are
    // never written take no memory.
    size_t group_posts = 2 * ranks, pair_posts = 2 * 2;
    size = BOARD_HEADER_BYTES + (2 * group_posts + ranks * ranks * pair_posts) * sizeof(Post);
    int file = shm_open(name.c_str(), O_RDWR | O_CREAT, 0600);
    if (file < 0) return;
    void* mapped = ftruncate(file, size) == 0
                       ? mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                       : MAP_FAILED;
    close(file);
    if (mapped == MAP_FAILED) return;
    memory = mapped;

    Post* posts = reinterpret_cast<Post*>(static_cast<char*>(memory) + BOARD_HEADER_BYTES);
    collectives = {posts, ranks, rank};
    splits = {posts + group_posts, ranks, rank};
    Post* pairs = posts + 2 * group_posts;
    for (int peer = 0; peer < ranks; peer++) {  // in a pair, the sender has the first place
        sends.push_back({pairs + (rank * ranks + peer) * pair_posts, 2, 0});
        receives.push_back({pairs + (peer * ranks + rank) * pair_posts, 2, 1});
    }
    // Without its name, the memory goes with the last rank, however that ends.
    if (++*static_cast<std::atomic<int>*>(memory) == ranks) shm_unlink(name.c_str());
}

Board::~Board() {
    if (memory) munmap(memory, size);
}

void Board::wait_for_all_ranks() {
    while (*static_cast<std::atomic<int>*>(memory) < ranks) nap(MILLISECOND);
}

Nanoseconds Meeting::attend(Nanoseconds arrival) {
    if (end != UNKNOWN) return end;
    if (board->is_aborted) return end = std::max(arrival, now());
    if (channel->finished != number - 1) return UNKNOWN;

    Post& own = channel->post(channel->own_place, number);
    if (own.number != number) {
        own.arrival = std::max(arrival, channel->last_end);
        own.signature = signature;
        if (input.size) input.copy_to(own.input);
        own.number = number;
    }

    Inputs inputs;
    Nanoseconds latest = 0;
    for (int member = 0; member < channel->members; member++) {
        const Post& post = channel->post(member, number);
        if (post.number != number || post.signature != signature) return UNKNOWN;
        latest = std::max(latest, post.arrival);
        inputs.push_back(post.input);
    }
    if (deliver) deliver(inputs);
    channel->finished = number;
    return end = channel->last_end = latest + duration;
}

}  // namespace standin
