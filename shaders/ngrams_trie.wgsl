// Advances a sequence's n-gram context by one token. Mirrors `advance_context` in
// src/ops/ngrams.rs.
//
// A sequence has KEYS_PER_TOKEN cursors, one per thread. One follows the current word. Each of the
// others follows one n-gram as it grows by a token per time step, and restarts at the root after
// MAX_NGRAM_LENGTH. A node's parent is thus always the same cursor's previous node, so the threads
// never synchronize.
//
// trie        [table_rows + 1][token, first child] scalar
// contexts    [batch_size][KEYS_PER_TOKEN] scalar

struct TrieCursor {
    key: u32,
    node: u32,
}

fn get_node_token(node: u32) -> u32 {
    return trie[NODE_WORDS * node];
}

fn get_first_child(node: u32) -> u32 {
    return trie[NODE_WORDS * node + 1u];
}

// Returns the child of `parent` for `token`, or NULL_NODE, by binary search.
fn find_child(parent: u32, token: u32) -> u32 {
    var low = get_first_child(parent);
    var high = get_first_child(parent + 1u);
    while low < high {
        let middle = (low + high) / 2u;
        let middle_token = get_node_token(middle);
        if middle_token == token {
            return middle;
        }
        if middle_token < token {
            low = middle + 1u;
        } else {
            high = middle;
        }
    }
    return NULL_NODE;
}

// Returns the key of a cursor one time step after it had `key`.
fn get_next_key(key: u32) -> u32 {
    return select((key + 1u) % MAX_NGRAM_LENGTH, WORD_KEY, key == WORD_KEY);
}

fn get_parent(key: u32, prev_node: u32) -> u32 {
    if key == 0u {
        return NGRAM_ROOT;
    }
    if key == WORD_KEY && prev_node == NULL_NODE {
        return WORD_ROOT;
    }
    return prev_node;
}

fn advance_cursor(cursor: TrieCursor, token: u32) -> TrieCursor {
    let key = get_next_key(cursor.key);
    let prev_node = select(cursor.node, NULL_NODE, has_reset_flag(token));
    return TrieCursor(key, find_child(get_parent(key, prev_node), token & ~RESET));
}

fn load_cursor(batch_index: u32, key: u32) -> TrieCursor {
    let node = contexts[batch_index * KEYS_PER_TOKEN + key];
    return TrieCursor(key, clamp_index(node, args.table_rows));
}

// The cursor's key has changed, so a barrier must separate this from the sequence's `load_cursor`s.
fn store_cursor(batch_index: u32, cursor: TrieCursor) {
    contexts[batch_index * KEYS_PER_TOKEN + cursor.key] = cursor.node;
}
