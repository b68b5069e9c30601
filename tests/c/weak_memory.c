/* Runs csrc/ring.c under C11's memory model, which allows all that arm64 does and x86-64 never shows.
 *
 * With one writer and a reader that stores nothing, the model is small. The writer runs first and its stores are
 * logged. The reader then runs once for every combination of logged stores that its loads are allowed to return. */
#include "check.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

enum { CAPACITY = 4, COLUMNS = 2, PAGE = 32, LAST_NS = 11, MOST = 256 };

struct site {
    const char *function;
    int line;
};

static struct store {
    const void *to;
    uint64_t value;
    size_t publishes; /* a reader who acquires this store has seen so many of the first ones */
} stores[MOST];
static size_t store_count, fenced_count;

static struct reader {
    bool is_running;
    size_t seen, seen_after_fence, load_count;
    bool loaded[MOST]; /* a later load of that word cannot return an earlier store */
} reader;

static struct {
    size_t taken, of;
} choices[MOST];

static struct site sites[MOST], *weakened;
static size_t site_count;

/* Notes each ordering that the code asks for, and ignores the one under trial. */
static bool orders(memory_order order, struct site site) {
    if (order == memory_order_relaxed)
        return false;
    size_t at = 0;
    while (at < site_count && (sites[at].line != site.line || strcmp(sites[at].function, site.function) != 0))
        at++;
    if (at == site_count)
        sites[site_count++] = site;
    return &sites[at] != weakened;
}

static void store(const void *to, uint64_t value, bool releases) {
    CHECK(!reader.is_running && store_count < MOST);
    stores[store_count] = (struct store){to, value, releases ? store_count : fenced_count};
    store_count++;
}

static size_t larger(size_t a, size_t b) {
    return a > b ? a : b;
}

static uint64_t load(const void *from, bool acquires) {
    static const struct store initial;
    const struct store *allowed[MOST + 1] = {&initial};
    size_t count = 1;
    for (size_t at = 0; at < store_count; at++)
        if (stores[at].to == from) {
            if (!reader.is_running || at < reader.seen || reader.loaded[at])
                count = 0;
            allowed[count++] = &stores[at];
        }
    if (!reader.is_running)
        return allowed[0]->value;
    choices[reader.load_count].of = count;
    const struct store *chosen = allowed[choices[reader.load_count++].taken];
    if (chosen != &initial)
        reader.loaded[chosen - stores] = true;
    reader.seen_after_fence = larger(reader.seen_after_fence, chosen->publishes);
    reader.seen = larger(reader.seen, acquires ? chosen->publishes : 0);
    return chosen->value;
}

static void fence(bool is_in_force) {
    if (is_in_force && reader.is_running)
        reader.seen = reader.seen_after_fence;
    else if (is_in_force)
        fenced_count = store_count;
}

static void free_pages(uint64_t *words, size_t size) {
    for (size_t at = 0; at < size / sizeof *words; at++)
        store(words + at, 0, false);
}

#undef atomic_load_explicit
#undef atomic_store_explicit
#undef atomic_thread_fence
#define ORDERS(order) orders(order, (struct site){__func__, __LINE__})
#define atomic_load_explicit(word, order) ((__typeof__(+*(word)))load(word, ORDERS(order)))
#define atomic_store_explicit(word, value, order) store(word, value, ORDERS(order))
#define atomic_thread_fence(order) fence(ORDERS(order))
#define getpagesize() PAGE
#define madvise(start, size, advice) free_pages(start, size)
#include "ring.c"

/* Each value is sampled twice, so entry i is read at 2i + 1 and confirmed at 2i + 2. */
static uint64_t value_at(int64_t ns) {
    return (uint64_t)(ns + 1) / 2;
}

static void write_all(struct ring *ring, bool trims) {
    reader.is_running = false;
    store_count = fenced_count = 0;
    for (int64_t ns = 1; ns <= LAST_NS; ns++) {
        cgp_ring_record(ring, ns, (uint64_t[]){value_at(ns), value_at(ns)});
        if (trims)
            cgp_ring_trim(ring, ns);
    }
}

static bool accepts_a_wrong_view(const struct ring *ring) {
    struct ring_view view = cgp_ring_view(ring);
    bool right = true;
    for (uint64_t index = view.first; index < view.head; index++) {
        right &= view_read_ns(&view, index) == 2 * (int64_t)index + 1;
        right &= value_at(cgp_view_until(&view, index)) == index + 1;
        for (size_t column = 0; column < COLUMNS; column++)
            right &= LOAD(ring_entry(ring, index)[RING_VALUES + column]) == index + 1;
    }
    return cgp_view_holds(&view) && !right;
}

static bool next_combination(void) {
    for (size_t at = reader.load_count; at-- > 0; choices[at].taken = 0)
        if (++choices[at].taken < choices[at].of)
            return true;
    return false;
}

static bool can_go_wrong(bool trims) {
    static _Alignas(PAGE) _Atomic uint64_t words[CAPACITY * (RING_VALUES + COLUMNS)];
    struct ring ring = {.words = words, .capacity = CAPACITY, .column_count = COLUMNS};
    write_all(&ring, trims);
    memset(choices, 0, sizeof choices);
    do {
        reader = (struct reader){.is_running = true};
        if (accepts_a_wrong_view(&ring))
            return true;
    } while (next_combination());
    return false;
}

TEST(no_reordering_makes_a_reader_accept_a_wrong_view_and_every_fence_is_needed_for_that) {
    CHECK(!can_go_wrong(false) && !can_go_wrong(true));
    CHECK(site_count > 0);
    for (weakened = sites; weakened < sites + site_count; weakened++)
        CHECK(can_go_wrong(false) || can_go_wrong(true));
}
