// The race detector of check-races. Only a module that has `observe` instructions includes it.
//
// Each word of memory remembers its last write and two reads. A new access races with one of those if they are from
// different threads, one writes, they are not both strong (atomic or volatile), and the thread does not know of the
// older one. What a thread knows is a graph of nodes, each of which stands for some threads' accesses up to some time,
// and for all that those threads knew. So synchronising takes constant time, and only a conflict needs a search.
//
// All of a launch's threads run on one native thread, and the host makes one checked launch at a time.
#pragma once

#include "memory.h"

namespace races {

struct Report {  // `race` in _compile/checks/table.py
    u64 launch;  // differs from the one before
    u32 found, shared;
    u64 address;
    struct {
        u32 site;
        Triple block, thread;
    } sides[2];
};

enum { reads = 1, writes = 2, strong = 4 };
constexpr u32 whole_block = ~0u, page_bytes = 4096;

struct Node {
    u32 made, until;  // it covers the accesses before `until`; neither it nor its parents cover any after `made`
    u32 block, warp, lanes;
    u32 visit;
    bool fenced;    // one of its threads has made a fence, so a strong write passes this on
    bool acquired;  // it holds what was learnt through memory, which a barrier of the block does not imply
    Node* parents[2];
};

struct Stamp {
    u32 block, time;  // time is 0 where there has been no access
    u32 site : 21, rank : 10, strong : 1;
};

struct Cell {
    Stamp write, reads[2];
    Node* released;
};

struct Page {
    Cell* cells;
    u32 cell_bytes;  // 4, until some access takes part of a word
};

// The threads that arrive at one barrier for one round.
struct Round {
    Node *arrived, *result;
    bool of_whole_block, fenced;
};

struct Knowledge {
    Node *known, *last_acquired;
    Round* round;
    u64 told;  // where it last released, if it has learnt nothing elsewhere since
    u32 fence_time;
};

struct BlockState {
    u32 number, barrier_time;
    Round* rounds[16];
    Knowledge threads[1024];
};

struct Map {
    struct Entry {
        u64 key;
        void* value;
    }* entries;
    u64 capacity, count;
};

static struct State {
    u64 launch;
    u32 time, visit;
    void** chunks;  // each begins with a pointer to the one before
    u8* spare;
    u64 spare_bytes;
    Map pages, blocks;
    Node** stack;
    u64 stack_capacity;
} state;

__attribute__((destructor)) static void forget() {
    while (void** chunk = state.chunks) state.chunks = (void**)*chunk, __builtin_free(chunk);
    state = {};
}

// Zeroed, and kept until the next launch.
static void* allocate(Thread& t, u64 size) {
    size = (size + 15) / 16 * 16;
    if (size > state.spare_bytes) {
        const u64 bytes = size > (1 << 22) ? size : 1 << 22;
        void** chunk = (void**)__builtin_calloc(bytes + 16, 1);
        if (!chunk) fail(t, out_of_resources, "touches too much memory for check-races; try smaller arrays");
        *chunk = state.chunks;
        state.chunks = chunk, state.spare = (u8*)chunk + 16, state.spare_bytes = bytes;
    }
    state.spare += size, state.spare_bytes -= size;
    return state.spare - size;
}

static Map::Entry& probe(Map& map, u64 key) {
    for (u64 i = key * 0x9E3779B97F4A7C15ull >> 32;; i++)
        if (Map::Entry& entry = map.entries[i & (map.capacity - 1)]; !entry.value || entry.key == key) return entry;
}

template <class T> static T& find(Thread& t, Map& map, u64 key) {
    if (2 * map.count >= map.capacity) {
        Map larger = {nullptr, map.capacity ? 4 * map.capacity : 256, map.count};
        larger.entries = (Map::Entry*)allocate(t, larger.capacity * sizeof(Map::Entry));
        for (u64 i = 0; i < map.capacity; i++)
            if (map.entries[i].value) probe(larger, map.entries[i].key) = map.entries[i];
        map = larger;
    }
    Map::Entry& entry = probe(map, key);
    if (!entry.value) entry = {key, allocate(t, sizeof(T))}, map.count++;
    return *(T*)entry.value;
}

static Triple unflatten(u32 number, Triple size) {
    return {number % size.x, number / size.x % size.y, number / size.x / size.y};
}

// A resident block is known by its shared memory, which a later block takes over.
static BlockState& block_of(Thread& t, Report* report) {
    if (state.launch != report->launch) forget(), state.launch = report->launch, state.time = 1;
    const BlockView& view = t.block;
    const u32 number = 1 + view.index.x + view.grid_size.x * (view.index.y + view.grid_size.y * view.index.z);
    BlockState& block = find<BlockState>(t, state.blocks, u64(view.shared));
    if (block.number != number) {
        __builtin_memset(&block, 0, (u8*)(block.threads + view.size.x * view.size.y * view.size.z) - (u8*)&block);
        block.number = number;
    }
    return block;
}

static Node* make_node(Thread& t, Node* first, Node* second, u32 block = 0, u32 warp = 0, u32 lanes = 0) {
    Node* node = (Node*)allocate(t, sizeof(Node));
    ++state.time;
    *node = {state.time, state.time, block, warp, lanes, 0, false, false, {first, second}};
    for (Node* parent : node->parents)
        if (parent) node->fenced |= parent->fenced, node->acquired |= parent->acquired;
    return node;
}

static Node* join(Thread& t, Node* first, Node* second) {
    if (!first || !second) return first ? first : second;
    return first == second || first->parents[1] == second ? first : make_node(t, first, second);
}

static Node* own_node(Thread& t, BlockState& block) {
    Knowledge& own = block.threads[t.rank];
    Node* node = make_node(t, own.known, nullptr, block.number, t.rank / 32, 1u << t.rank % 32);
    node->fenced |= own.fence_time != 0;
    return node;
}

static bool plainly_ordered(Thread& t, BlockState& block, Stamp old) {
    return old.block == block.number && (old.rank == t.rank || old.time < block.barrier_time);
}

static bool ordered(Thread& t, BlockState& block, Stamp old) {
    if (plainly_ordered(t, block, old)) return true;
    u64 depth = 0;
    const auto push = [&](Node* node) {
        if (!node || node->made <= old.time || node->visit == state.visit) return;
        if (depth == state.stack_capacity) {
            Node** larger = (Node**)allocate(t, (state.stack_capacity = 4 * depth + 256) * sizeof(Node*));
            if (depth) __builtin_memcpy(larger, state.stack, depth * sizeof(Node*));
            state.stack = larger;
        }
        node->visit = state.visit, state.stack[depth++] = node;
    };
    state.visit++;
    for (push(block.threads[t.rank].known); depth;) {
        const Node* node = state.stack[--depth];
        const bool in_warp = node->warp == old.rank / 32 && node->lanes >> old.rank % 32 & 1;
        if (node->block == old.block && old.time < node->until && (node->warp == whole_block || in_warp)) return true;
        push(node->parents[0]), push(node->parents[1]);
    }
    return false;
}

static Cell& cell_at(Thread& t, u64 address, u32 size, u32& cell_bytes) {
    Page& page = find<Page>(t, state.pages, address / page_bytes);
    if (!page.cells || (size < 4 && page.cell_bytes == 4)) {
        const Page old = page;
        page.cell_bytes = size < 4 ? 1 : 4;
        page.cells = (Cell*)allocate(t, page_bytes / page.cell_bytes * sizeof(Cell));
        for (u32 i = 0; old.cells && i < page_bytes; i++) page.cells[i] = old.cells[i / 4];
    }
    cell_bytes = page.cell_bytes;
    return page.cells[address % page_bytes / cell_bytes];
}

static Node*& released_at(Thread& t, u64 address) {
    u32 cell_bytes;
    return cell_at(t, address, 4, cell_bytes).released;
}

// A digest of the bytes, by which a store that changes nothing is known.
static __attribute__((noinline)) u64 contents(Thread&, Report*, u64 address, u32 size) {
    u64 digest = 0;
    for (u32 i = 0; i < size; i++) digest = (digest + ((u8*)address)[i] + 1) * 0x9E3779B97F4A7C15ull;
    return digest;
}

// Threads that all store one value, as to a flag, get the same result in any order.
static __attribute__((noinline)) void access(Thread& t, Report* report, u64 address, u32 size, u32 flags, u32 site,
                                             u64 old_contents) {
    const bool shared = is_shared(t, address), is_strong = flags & strong;
    if (report->found || (!shared && t.block.services->is_local(address))) return;
    BlockState& block = block_of(t, report);
    const bool repeats = (flags & (reads | writes)) == writes && contents(t, report, address, size) == old_contents;
    const Stamp now = {block.number, state.time, site, t.rank, is_strong};
    const auto matters = [&](Stamp old) { return old.time && !(shared && old.block != block.number); };
    const auto conflicts = [&](Stamp old) { return matters(old) && !(old.strong && is_strong) && !ordered(t, block, old); };
    for (u32 done = 0, step; done < size; done += step) {
        Cell& cell = cell_at(t, address + done, size, step);
        const Stamp* other = !repeats && conflicts(cell.write) ? &cell.write : nullptr;
        for (const Stamp& read : cell.reads)  // a strong write is over for whoever has seen its value
            if (other && cell.write.strong && read.strong && read.time >= cell.write.time && ordered(t, block, read))
                other = nullptr;
        for (const Stamp& read : cell.reads)
            if (!other && flags & writes && conflicts(read)) other = &read;
        if (other) {
            const BlockView& view = t.block;
            report->found = true, report->shared = shared, report->address = address + done;
            report->sides[0] = {other->site, unflatten(other->block - 1, view.grid_size), unflatten(other->rank, view.size)};
            report->sides[1] = {site, view.index, t.index};
            return;
        }
        if (flags & writes) cell.write = now, cell.reads[0] = cell.reads[1] = {};
        else cell.reads[matters(cell.reads[0]) && !plainly_ordered(t, block, cell.reads[0])] = now;
    }
}

// The heap hands one thread's freed memory to another.
static __attribute__((noinline)) void allocation(Thread& t, Report* report, u64 address, u64 size) {
    block_of(t, report);
    u32 step;
    for (u64 done = 0; done < size; done += step) cell_at(t, address + done, 4, step) = {};
}

static __attribute__((noinline)) void fence(Thread& t, Report* report) {
    Knowledge& own = block_of(t, report).threads[t.rank];
    own.fence_time = ++state.time, own.told = 0;
}

// A strong write passes on what the thread did before its last fence. Without a fence it passes on nothing.
static __attribute__((noinline)) void release(Thread& t, Report* report, u64 address) {
    BlockState& block = block_of(t, report);
    Knowledge& own = block.threads[t.rank];
    if (own.told == address || !(own.fence_time || (own.known && own.known->fenced))) return;
    Node* node = own_node(t, block);
    node->until = own.fence_time, node->acquired = true;
    Node*& released = released_at(t, address);
    released = join(t, released, node), own.told = address;
}

static __attribute__((noinline)) void acquire(Thread& t, Report* report, u64 address) {
    Knowledge& own = block_of(t, report).threads[t.rank];
    if (Node* released = released_at(t, address); released && released != own.last_acquired) {
        own.known = join(t, own.known, own.last_acquired = released);
        if (own.told != address) own.told = 0;
    }
}

static __attribute__((noinline)) void arrive(Thread& t, Report* report, u32 index, u32 of_whole_block) {
    BlockState& block = block_of(t, report);
    Knowledge& own = block.threads[t.rank];
    Round*& round = block.rounds[index % 16];
    if (!round || round->result) {
        // A thread that does not wait may have arrived for this round before the last one was closed.
        Node* earlier = round && !round->of_whole_block ? round->result : nullptr;
        *(round = (Round*)allocate(t, sizeof(Round))) = {earlier, nullptr, true, false};
    }
    round->of_whole_block &= of_whole_block;
    round->fenced |= own.fence_time || (own.known && own.known->fenced);
    if (!of_whole_block) round->arrived = join(t, round->arrived, own_node(t, block));
    else if (own.known && own.known->acquired) round->arrived = join(t, round->arrived, own.known);
    own.round = round;
}

static __attribute__((noinline)) void depart(Thread& t, Report* report) {
    BlockState& block = block_of(t, report);
    Knowledge& own = block.threads[t.rank];
    Round& round = *own.round;
    if (!round.result) {
        round.result = make_node(t, round.arrived, nullptr, round.of_whole_block ? block.number : 0, whole_block);
        round.result->fenced |= round.fenced;
        if (round.of_whole_block) block.barrier_time = round.result->until;
    }
    own.known = round.result, own.told = 0;
}

struct Member {
    Thread& t;
    BlockState& block;
};

static void combine_knowledge(void* const* members) {
    Member* any = nullptr;
    Node* known = nullptr;
    u32 lanes = 0;
    bool fenced = false;
    for (u32 lane = 0; lane < 32; lane++) {
        if (!members[lane]) continue;
        any = (Member*)members[lane];
        const Knowledge& own = any->block.threads[any->t.rank];
        known = join(any->t, known, own.known), lanes |= 1u << lane, fenced |= own.fence_time != 0;
    }
    Node* node = make_node(any->t, known, nullptr, any->block.number, any->t.rank / 32, lanes);
    node->fenced |= fenced;
    for (u32 lane = 0; lane < 32; lane++) {
        Knowledge& own = any->block.threads[node->warp * 32 + lane];
        if (members[lane]) own.known = node, own.told = 0;
    }
}

static __attribute__((noinline)) void warp(Thread& t, Report* report, u32 mask) {
    Member member = {t, block_of(t, report)};
    t.block.services->collective(mask, combine_knowledge, &member);
}

}  // namespace races
