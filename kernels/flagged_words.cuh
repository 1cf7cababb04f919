// A flagged word is 32 bits of data and a 32-bit round flag in one 64-bit word, as in NCCL's LL
// protocol. It is stored atomically, so blocks that exchange it through global memory need no
// fence.
#pragma once
#include "common.cuh"

// Never zero, so that cleared memory matches no round.
DEVICE u32 flag_for_round(int round) {
    return round + 1;
}

DEVICE u64 pack_flagged(int round, u32 word) {
    return (u64)flag_for_round(round) << 32 | word;
}

DEVICE bool has_round_flags(int round, FlaggedPair flagged_words) {
    return (u32(flagged_words.first >> 32) == flag_for_round(round)) &
           (u32(flagged_words.second >> 32) == flag_for_round(round));
}

DEVICE uint2 unpack_flagged(FlaggedPair flagged_words) {
    return {u32(flagged_words.first), u32(flagged_words.second)};
}
