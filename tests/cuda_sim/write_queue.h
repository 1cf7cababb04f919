// Writes between blocks that are in flight, and the mbarriers that count them.
#pragma once
#include <cstring>

#include "cluster.h"

// A phase completes when its one arrival has occurred and no bytes are pending.
struct Mbarrier {
    int32_t pending_bytes;
    uint8_t has_arrived;
    uint8_t parity;
    uint8_t has_completed_phase;

    void add_pending_bytes(int byte_count) {
        pending_bytes += byte_count;
        if (pending_bytes != 0 || !has_arrived) return;
        has_arrived = false;
        parity ^= 1;
        has_completed_phase = true;
    }
};
static_assert(sizeof(Mbarrier) == 8);

struct Write {
    void* target;
    char bytes[16];
    int byte_count;
    // Both are null for a write to global memory.
    Mbarrier* mbarrier;
    const Block* receiver;
};

class WriteQueue {
public:
    // Changes which addresses have which delay. The queue must be empty.
    void reseed(uint64_t new_seed) {
        seed = new_seed;
    }

    // The delay is a hash of the address, so writes to one address stay in order.
    void push(Write write, const void* bytes) {
        cluster.has_progressed = true;
        if (cluster.launch->drops_writes) return;
        memcpy(write.bytes, bytes, write.byte_count);
        unsigned delay = mix_bits(seed ^ uint64_t(write.target)) % DELAY_COUNT;
        buckets[(time + delay) % DELAY_COUNT].push_back(write);
    }

    // Delivers the writes that are due after one more scheduler pass.
    void advance() {
        std::vector<Write>& bucket = buckets[time++ % DELAY_COUNT];
        for (const Write& write : bucket) {
            cluster.has_progressed = true;
            memcpy(write.target, write.bytes, write.byte_count);
            if (!write.mbarrier) continue;
            write.mbarrier->add_pending_bytes(-write.byte_count);
            if (write.receiver->live_thread_count == 0) {
                cluster.error = "st.async wrote to a block that has exited";
            }
        }
        bucket.clear();
    }

    void flush() {
        for (unsigned delay = 0; delay < DELAY_COUNT; delay++) {
            advance();
        }
    }

private:
    // A write is delayed by 0 to DELAY_COUNT - 1 scheduler passes.
    static constexpr unsigned DELAY_COUNT = 4;

    std::vector<Write> buckets[DELAY_COUNT];
    unsigned time = 0;
    uint64_t seed = 0;
};

inline WriteQueue write_queue;
