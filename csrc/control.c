/* Making and ending samplers and targets. All of the sampler's allocation is here, on the control thread. */
#include "sampler.h"

#include <limits.h>
#include <malloc.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* Targets are mapped in blocks, so that the kernel can have back what a storm of cgroups took. */
enum { BLOCK_TARGETS = 16, BLOCK_BYTES = BLOCK_TARGETS * sizeof(struct target) };

/* Zeroed, and resident only where it has been touched. */
static void *map_lazily(size_t size) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        return NULL;
    madvise(memory, size, MADV_NOHUGEPAGE);
    return memory;
}

static void make_plan(struct plan *plan, const struct cgp_layout *layout) {
    plan->layout = layout;
    for (uint8_t file = 0, values = 0; file < layout->file_count; values += layout->files[file++].field_count) {
        const struct cgp_file *spec = &layout->files[file];
        plan->first_value[file] = values;
        plan->tables |= 1u << spec->table;
        plan->tables_watching_parent |= (spec->watch == CGP_WATCH_PARENT) << spec->table;
        for (size_t later = spec->table + 1u; later <= CGP_MAX_TABLES; later++)
            plan->first_file[later]++;
    }
    for (size_t term = 0; term < layout->term_count; term++)
        for (size_t later = layout->files[layout->terms[term].file].table + 1u; later <= CGP_MAX_TABLES; later++)
            plan->first_term[later]++;
}

struct cgp_sampler *cgp_create(const struct cgp_config *config) {
    uint32_t capacity = config->tables[0].capacity;
    void *sweeps = calloc(1, ring_bytes(capacity, 1));
    struct cgp_sampler *sampler = sweeps ? map_lazily(sizeof *sampler) : NULL;
    if (!sampler) {
        free(sweeps);
        return NULL;
    }
    sampler->config = *config;
    cgp_set_descriptor_budget(sampler, config->descriptor_budget);
    sampler->sweeps = (struct ring){.words = sweeps, .capacity = capacity, .column_count = 1};
    make_plan(&sampler->root_plan, &sampler->config.root);
    make_plan(&sampler->ordinary_plan, &sampler->config.ordinary);
    for (size_t table = 0; table < config->table_count; table++)
        sampler->ring_memory_size += ring_bytes(config->tables[table].capacity, config->tables[table].column_count);

    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_mutex_init(&sampler->mutex, NULL);
    pthread_cond_init(&sampler->lane_ended, &monotonic);
    for (enum cgp_lane id = 0; id < CGP_LANES; id++) {
        sampler->lanes[id].sampler = sampler;
        sampler->lanes[id].id = id;
        pthread_cond_init(&sampler->lanes[id].wake, &monotonic);
    }
    pthread_condattr_destroy(&monotonic);
    return sampler;
}

void cgp_destroy(struct cgp_sampler *sampler) {
    for (uint32_t slot = 0; slot < LOAD(sampler->slot_count); slot++) {
        struct target *target = sampler->slots[slot];
        if (!target->ring_memory)
            continue;
        for (size_t file = 0; file < CGP_MAX_FILES; file++)
            cgp_source_close(sampler, &target->sources[file]);
        munmap(target->ring_memory, sampler->ring_memory_size);
        free(target->path);
    }
    for (uint32_t slot = 0; slot < LOAD(sampler->slot_count); slot += BLOCK_TARGETS)
        munmap(sampler->slots[slot], BLOCK_BYTES);
    for (size_t id = 0; id < CGP_LANES; id++)
        pthread_cond_destroy(&sampler->lanes[id].wake);
    pthread_cond_destroy(&sampler->lane_ended);
    pthread_mutex_destroy(&sampler->mutex);
    free(sampler->sweeps.words);
    munmap(sampler, sizeof *sampler);
}

static bool add_slot(struct cgp_sampler *sampler) {
    uint32_t slot = LOAD(sampler->slot_count);
    if (slot >= CGP_MAX_TARGETS)
        return false;
    if (!(sampler->slots[slot] = slot % BLOCK_TARGETS ? sampler->slots[slot - 1] + 1 : map_lazily(BLOCK_BYTES)))
        return false;
    sampler->free_slots[sampler->free_count++] = slot;
    RELEASE(sampler->slot_count, slot + 1); /* publishes slots[slot] */
    return true;
}

/* For a target that is all zeros: a new one, or one that cgp_shrink has wiped. */
static bool add_rings(struct cgp_sampler *sampler, struct target *target) {
    if (!(target->ring_memory = map_lazily(sampler->ring_memory_size)))
        return false;
    /* Last table first: the small inventory rings then share pages. */
    char *memory = target->ring_memory;
    for (size_t table = sampler->config.table_count; table-- > 0;) {
        const struct cgp_table *spec = &sampler->config.tables[table];
        target->tables[table].ring =
            (struct ring){.words = (void *)memory, .capacity = spec->capacity, .column_count = spec->column_count};
        memory += ring_bytes(spec->capacity, spec->column_count);
    }
    for (size_t file = 0; file < CGP_MAX_FILES; file++)
        target->sources[file].fd = -1;
    return true;
}

/* A blank target in the last free slot, which stays free until it is published. */
static struct target *prepare(struct cgp_sampler *sampler, const struct plan *plan, uint64_t parent) {
    if (sampler->free_count == 0 && !add_slot(sampler))
        return NULL;
    struct target *target = sampler->slots[sampler->free_slots[sampler->free_count - 1]];
    if (!target->ring_memory && !add_rings(sampler, target))
        return NULL;
    target->plan = plan;
    target->parent = parent;
    target->is_device = false;
    target->remainder = (struct remainder){0};
    STORE(target->restless_until_ns, 0);
    STORE(target->removed, false);
    STORE(target->has_no_quota, false);
    STORE(target->memory_limit, CGP_ABSENT);
    for (struct source *source = target->sources; source < target->sources + CGP_MAX_FILES; source++) {
        STORE(source->checked_ns, 0);
        source->inode = source->failures = source->in_doubt = 0;
    }
    make_absent(target->values, CGP_MAX_TERMS);
    return target;
}

static void ask(struct cgp_sampler *sampler, uint32_t slot, uint16_t tables) {
    /* Publishes to the lane whatever was stored for the target before. */
    atomic_fetch_or_explicit(&sampler->wanted[slot], tables, memory_order_release);
    atomic_thread_fence(memory_order_seq_cst); /* for a table that is changing lanes: see sample_with_care */
    for (struct lane *lane = sampler->lanes; lane < sampler->lanes + CGP_LANES; lane++)
        lane->to_kick |= (LOAD(lane->tables[slot]) & tables) != 0;
}

static uint64_t publish(struct cgp_sampler *sampler, struct target *target, uint16_t tables) {
    uint32_t slot = sampler->free_slots[--sampler->free_count];
    uint64_t handle = ++sampler->generation << SLOT_BITS | slot;
    uint16_t by_lane[CGP_LANES] = {0};
    for (uint8_t table = 0; table < sampler->config.table_count; table++) {
        const struct cgp_table *spec = &sampler->config.tables[table];
        bool on_slow_lane = target->plan == &sampler->root_plan && spec->slow_after_ns;
        by_lane[on_slow_lane ? CGP_SLOW : spec->lane] |= tables & 1u << table;
        target->tables[table].unread = tables & 1u << table;
        target->tables[table].pass = 0;
    }
    STORE(target->tables_held, (uint8_t)__builtin_popcount(tables));
    ADD(sampler->unread_tables, (uint64_t)__builtin_popcount(tables));
    STORE(sampler->wanted[slot], tables);
    RELEASE(target->handle, handle); /* publishes the target to readers */
    for (size_t id = 0; id < CGP_LANES; id++) {
        /* And to the lanes. Not a plain store: another lane may already be handing this one a table. */
        atomic_fetch_or_explicit(&sampler->lanes[id].tables[slot], by_lane[id], memory_order_release);
        sampler->lanes[id].to_kick |= by_lane[id] != 0;
    }
    return handle;
}

uint64_t cgp_add_cgroup(struct cgp_sampler *sampler, const char *path, const uint64_t *inodes, uint64_t parent) {
    bool is_root = !path[0];
    struct target *target = prepare(sampler, is_root ? &sampler->root_plan : &sampler->ordinary_plan, parent);
    char *folder;
    if (!target || strlen(path) >= PATH_MAX - 1 || asprintf(&folder, "%s%s", path, is_root ? "" : "/") < 0)
        return 0;
    target->path = folder;
    for (size_t dir = 0; dir < CGP_MAX_DIRS; dir++)
        STORE(target->inodes[dir], inodes[dir]);
    uint64_t handle = publish(sampler, target, target->plan->tables);
    if (is_root)
        STORE(sampler->root, handle);
    return handle;
}

uint64_t cgp_add_device(struct cgp_sampler *sampler, uint64_t owner, uint8_t table, const char *key) {
    const struct target *cgroup = find_target(sampler, owner);
    struct target *target = cgroup && cgroup->plan ? prepare(sampler, cgroup->plan, owner) : NULL;
    if (!target)
        return 0;
    target->is_device = true;
    memset(target->key, 0, CGP_KEY_SIZE);
    memcpy(target->key, key, strnlen(key, CGP_KEY_SIZE - 1));
    return publish(sampler, target, 1u << table);
}

uint64_t cgp_add_pushed(struct cgp_sampler *sampler) {
    struct target *target = prepare(sampler, NULL, 0);
    return target ? publish(sampler, target, 0) : 0;
}

void cgp_set_inode(struct cgp_sampler *sampler, uint64_t handle, uint8_t dir, uint64_t inode) {
    struct target *target = find_target(sampler, handle);
    if (!target || !target->plan || LOAD(target->inodes[dir]) == inode)
        return;
    STORE(target->inodes[dir], inode);
    uint16_t tables = 0;
    for (size_t file = 0; file < target->plan->layout->file_count; file++)
        tables |= (target->plan->layout->files[file].dir == dir) << target->plan->layout->files[file].table;
    ask(sampler, slot_of(handle), tables);
}

void cgp_refresh(struct cgp_sampler *sampler, uint64_t handle, uint8_t table) {
    const struct target *target = find_target(sampler, handle);
    if (target && target->plan)
        ask(sampler, slot_of(handle), target->plan->tables & 1u << table);
}

void cgp_push(struct cgp_sampler *sampler, uint64_t handle, uint8_t table, int64_t read_ns, const double *values) {
    struct target *target = find_target(sampler, handle);
    if (!target || target->plan) /* a ring has one writer */
        return;
    const struct cgp_table *spec = &sampler->config.tables[table];
    uint64_t columns[CGP_MAX_COLUMNS];
    for (size_t column = 0; column < spec->column_count; column++) {
        double stored = round(values[column] * spec->scales[column]);
        columns[column] = stored >= 0 && stored < 0x1p64 ? (uint64_t)stored
                          : stored == INFINITY           ? CGP_UNLIMITED
                                                         : CGP_ABSENT;
    }
    cgp_ring_record(&target->tables[table].ring, read_ns, columns);
}

void cgp_remove(struct cgp_sampler *sampler, uint64_t handle) {
    struct target *target = find_target(sampler, handle);
    if (!target || !target->plan)
        return;
    STORE(target->removed, true);
    ask(sampler, slot_of(handle), target->plan->tables);
}

bool cgp_release(struct cgp_sampler *sampler, uint64_t handle) {
    struct target *target = find_target(sampler, handle);
    if (!target)
        return true;
    if (ACQUIRE(target->tables_held) > 0)
        return false;
    STORE(target->handle, 0);
    STORE(sampler->wanted[slot_of(handle)], 0);
    /* Pairs with the fence in still_is: a reader who sees anything wiped below also sees the handle gone. */
    atomic_thread_fence(memory_order_release);
    for (size_t table = 0; table < sampler->config.table_count; table++) {
        STORE(target->tables[table].ring.head, 0);
        STORE(target->tables[table].ring.tail, 0);
        STORE(target->tables[table].ring.confirmed_ns, 0);
    }
    madvise(target->ring_memory, sampler->ring_memory_size, MADV_DONTNEED);
    free(target->path);
    target->path = NULL;
    sampler->free_slots[sampler->free_count++] = slot_of(handle);
    return true;
}

void cgp_shrink(struct cgp_sampler *sampler) {
    for (uint32_t first = 0; first + BLOCK_TARGETS <= LOAD(sampler->slot_count); first += BLOCK_TARGETS) {
        struct target *block = sampler->slots[first];
        bool is_free = true, was_used = false;
        for (size_t i = 0; is_free && i < BLOCK_TARGETS; i++) {
            is_free = LOAD(block[i].handle) == 0;
            was_used |= block[i].ring_memory != NULL;
        }
        if (!is_free || !was_used)
            continue;
        for (size_t i = 0; i < BLOCK_TARGETS; i++) {
            if (block[i].ring_memory)
                munmap(block[i].ring_memory, sampler->ring_memory_size);
            block[i].ring_memory = NULL; /* madvise leaves locked memory as it is */
        }
        madvise(block, BLOCK_BYTES, MADV_DONTNEED);
    }
}

void cgp_trim_heap(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}
