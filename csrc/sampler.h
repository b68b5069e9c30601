/* State shared by the parts of the sampler.
 *
 * Each table of each target belongs to one lane at a time, which alone touches its sources, values and
 * ring. The control thread only stores what it wants in atomics, and the lane carries that out. */
#pragma once
#include "parse.h"
#include "ring.h"

#include <pthread.h>
#include <sys/types.h>

enum { SLOT_BITS = 20, MAX_NOTICES = 4096, BUFFER_SIZE = 1 << 20 };

#define MILLISECOND INT64_C(1000000)
#define SECOND INT64_C(1000000000)

/* One file of one target. */
struct source {
    _Atomic int64_t checked_ns; /* its values were current at this time; 0 if it has none */
    _Atomic int64_t changed_ns; /* no change has been seen after this time */
    int64_t read_ns;            /* the last attempt; 0 to read it at the next sweep */
    uint64_t inode;
    int fd;
    uint8_t failures; /* in a row */
    bool in_doubt;    /* it vanished once, perhaps along with its cgroup */
};

struct table_state {
    struct ring ring;
    uint32_t pass; /* the last of its lane's passes that came by */
    bool dirty;    /* values have changed since the last sample was recorded */
    bool unread;
    int64_t rest_until_ns;
    struct target *devices;
};

/* A counter that adds up, less the share of the child that moved it last. While that stands still, the other
 * children have run nothing: a pod's busy container accounts for the pod, and its pause container goes unread. */
struct remainder {
    uint64_t mover, value;
    int64_t checked_ns, changed_ns;
};

/* A cgp_layout with its ranges worked out: table t has files first_file[t] up to first_file[t + 1]. */
struct plan {
    const struct cgp_layout *layout;
    uint8_t first_file[CGP_MAX_TABLES + 1], first_term[CGP_MAX_TABLES + 1], first_value[CGP_MAX_FILES];
    uint16_t tables, tables_watching_parent;
};

/* Stays mapped once it has been used, so a stale handle or pointer is safe to check. */
struct target {
    _Atomic uint64_t handle; /* 0 while the slot is free */
    const struct plan *plan; /* NULL if its values are pushed */
    uint64_t parent;         /* of a device: its owner */
    _Atomic int64_t restless_until_ns;
    _Atomic bool removed, has_no_quota;
    bool is_device;
    _Atomic uint8_t tables_held; /* by lanes */
    struct source sources[CGP_MAX_FILES];
    struct table_state tables[CGP_MAX_TABLES];
    struct remainder remainder;
    _Atomic uint64_t memory_limit;
    uint64_t values[CGP_MAX_TERMS];
    _Atomic uint64_t inodes[CGP_MAX_DIRS];
    char *path; /* relative, with a closing slash unless it is empty */
    char key[CGP_KEY_SIZE];
    struct target *linked_owner, *next_device;
    void *ring_memory;
};

struct histogram {
    _Atomic uint64_t counts[CGP_BUCKETS], sum_ns;
};

struct lane {
    struct cgp_sampler *sampler;
    enum cgp_lane id;
    pthread_t thread;
    pthread_cond_t wake;
    bool running, kicked;     /* under the sampler's mutex */
    bool has_thread, to_kick; /* the control thread's */
    bool sweeping;            /* otherwise this pass only serves requests */
    uint32_t pass;
    int64_t pass_start_ns, deadline_ns;
    _Atomic uint64_t late_sweeps, reads, reopens;
    struct histogram duration, lateness;
    _Atomic uint16_t tables[CGP_MAX_TARGETS]; /* by slot: the tables that this lane holds */
    uint16_t asked[CGP_MAX_TARGETS];          /* by slot: those of them that this pass was asked to read */
    char buffer[BUFFER_SIZE];
};

struct cgp_sampler {
    struct cgp_config config;
    struct plan root_plan, ordinary_plan;
    size_t ring_memory_size;
    _Atomic int64_t stepped_ns;
    _Atomic uint64_t root;

    _Atomic uint32_t slot_count;
    uint32_t free_count;
    uint64_t generation;
    uint32_t free_slots[CGP_MAX_TARGETS];
    struct target *slots[CGP_MAX_TARGETS];
    _Atomic uint16_t wanted[CGP_MAX_TARGETS]; /* by slot: tables to look at without waiting for a sweep */

    struct ring sweeps; /* entry i is the end of fast sweep i + 1 */
    _Atomic uint64_t notify_at;
    _Atomic uint64_t descriptors, descriptor_budget, slow_tables, unread_tables;
    _Atomic uint64_t failures[2][CGP_MAX_FILES][CGP_FAILURES];

    pthread_mutex_t mutex; /* never held during a read */
    pthread_cond_t lane_ended;
    _Atomic bool stopping;
    size_t notice_count;
    struct cgp_notice notices[MAX_NOTICES];
    struct lane lanes[CGP_LANES];
};

static inline uint32_t slot_of(uint64_t handle) {
    return handle & ((1u << SLOT_BITS) - 1);
}

/* NULL if the handle was released. The acquires pair with the releases that publish a new target. */
static inline struct target *find_target(struct cgp_sampler *sampler, uint64_t handle) {
    if (handle == 0 || slot_of(handle) >= ACQUIRE(sampler->slot_count))
        return NULL;
    struct target *target = sampler->slots[slot_of(handle)];
    return ACQUIRE(target->handle) == handle ? target : NULL;
}

/* The target, if this lane holds that table of it. It cannot be released until the lane lets go. */
static inline struct target *held_target(struct lane *lane, uint64_t handle, uint8_t table) {
    return ACQUIRE(lane->tables[slot_of(handle)]) & 1u << table ? find_target(lane->sampler, handle) : NULL;
}

/* For a reader that has loaded from the target's rings: whether they were this handle's throughout. */
static inline bool still_is(const struct target *target, uint64_t handle) {
    atomic_thread_fence(memory_order_acquire);
    return LOAD(target->handle) == handle;
}

static inline double in_base_units(uint64_t value, double scale) {
    return value == CGP_ABSENT ? __builtin_nan("") : value == CGP_UNLIMITED ? __builtin_inf() : (double)value / scale;
}

static inline void make_absent(uint64_t *values, size_t count) {
    for (size_t i = 0; i < count; i++)
        values[i] = CGP_ABSENT;
}

enum outcome {
    OUTCOME_READ,
    OUTCOME_NOTHING, /* the file has no values for now */
    OUTCOME_GONE,    /* the cgroup is being removed */
};

/* source.c */
enum outcome cgp_source_read(struct lane *lane, struct target *target, uint8_t file, int64_t now_ns, struct text *out);
void cgp_count_failure(struct lane *lane, struct target *target, uint8_t file, enum cgp_failure failure, int error);
void cgp_source_close(struct cgp_sampler *sampler, struct source *source);
/* Returns the size read, or -errno. */
ssize_t cgp_read_whole(int fd, char *buffer, size_t capacity);

/* skip.c. Sets *proved_ns if the values are known, not just likely, to be current at that time. */
bool cgp_can_skip(struct lane *lane, struct target *target, uint8_t file, int64_t *proved_ns);

/* To be told when a file that adds up has changed. */
void cgp_note_mover(struct lane *lane, struct target *target, uint8_t file, int64_t now_ns);

/* sample.c */
void cgp_sample(struct lane *lane, struct target *target, uint8_t table);
/* Returns whether any value is present. */
bool cgp_record(struct cgp_sampler *sampler, struct target *target, uint8_t table, int64_t read_ns);

/* devices.c */
void cgp_device_link(struct lane *lane, struct target *device, uint8_t table);
void cgp_device_unlink(struct target *target, uint8_t table);
bool cgp_devices_parse(struct lane *lane, struct target *owner, uint8_t file, struct text text);
void cgp_devices_clear(struct target *owner, uint8_t file);
void cgp_devices_record(struct lane *lane, struct target *owner, uint8_t table, int64_t read_ns);

/* processes.c. Returns 0, or the errno that left the descriptors uncounted, or -1 if the list is garbled. */
enum { PROCESS_COUNT, PROCESS_DESCRIPTORS, PROCESS_SOCKETS, PROCESS_OPEN_FILES_LIMIT, PROCESS_FIGURES };
int cgp_count_processes(int proc_fd, struct text pids, uint64_t figures[PROCESS_FIGURES]);

/* pass.c. A sweep reads all that the lane holds; another pass, only what the control thread asked for. */
void cgp_run_pass(struct lane *lane, bool sweeping);

/* lanes.c. Has the lane make a pass without waiting for its next sweep. */
void cgp_kick(struct lane *lane);

/* news.c */
void cgp_notice(struct cgp_sampler *sampler, const struct cgp_notice *notice);
void cgp_publish_sweep(struct cgp_sampler *sampler, int64_t end_ns);
void cgp_observe(struct histogram *histogram, int64_t duration_ns);
