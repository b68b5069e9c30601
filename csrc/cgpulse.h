/* The extension's interface. cffi reads this file too, without its preprocessor lines.
 *
 * Functions that change a sampler are called from one thread at a time. The reading functions may be
 * called from any number of threads, and never block the sampler. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    CGP_MAX_TARGETS = 131072,
    CGP_MAX_TABLES = 12,
    CGP_MAX_COLUMNS = 32,
    CGP_MAX_DIRS = 8,
    CGP_MAX_FILES = 48,
    CGP_MAX_FIELDS = 24,
    CGP_MAX_TERMS = 128,
    CGP_MAX_IGNORED = 8,
    CGP_KEY_SIZE = 24,
    CGP_BUCKETS = 12,
    CGP_MAX_VALUE_TEXT = 32,
};

/* A thread each. The slow lane takes over the reads that have stalled. */
enum cgp_lane { CGP_FAST, CGP_DETAIL, CGP_INVENTORY, CGP_SLOW, CGP_LANES };
enum cgp_format { CGP_LINES, CGP_DEVICE_LINES, CGP_PROCESSES, CGP_RING };
enum cgp_failure { CGP_MISSING, CGP_UNREADABLE, CGP_GARBLED, CGP_FAILURES };

/* A file is skipped while the files that it watches stand still. */
enum cgp_watch {
    CGP_WATCH_NOTHING,
    CGP_WATCH_PARENT,           /* the parent's file of the same name */
    CGP_WATCH_ROOT,             /* a file of the root's layout */
    CGP_WATCH_SELF,             /* other files of the same target */
    CGP_WATCH_SELF_OR_PARENT,   /* the same, but the parent's file can stand in for the first of them */
    CGP_WATCH_SELF_OR_HEADROOM, /* the first of them, unless the second has never come near the memory limit */
};

/* --- What to read --- */

struct cgp_field {
    char line[32]; /* the first words of the line; empty for any line */
    char key[16];  /* if set, the value is the word spelled key=value */
    uint8_t word;  /* otherwise it is this many words after `line`; in CGP_RING, the column */
    uint8_t table; /* in CGP_RING only */
    bool is_limit;
    bool is_throttling;
};

struct cgp_file {
    uint8_t table, dir, format, watch;
    bool by_pid;          /* the target's inode for `dir` is a pid, which stands in for its path */
    bool adds_up;         /* its first field is exactly the sum of the children's and of the cgroup's own share */
    bool omits_strangers; /* it leaves out other pid namespaces' processes, so an empty list proves nothing */
    uint8_t watched_count, watched[2];
    uint8_t field_count, ignored_count;
    int64_t max_age_ns;
    int64_t max_age_without_quota_ns; /* 0 if a quota makes no difference */
    struct cgp_field fields[CGP_MAX_FIELDS];
    char name[56];
    char ignored[CGP_MAX_IGNORED][12];
};

/* A column is the sum of its terms. */
struct cgp_term {
    uint8_t file, field, column;
    int64_t factor;
};

/* Files, and terms, are in order of table. */
struct cgp_layout {
    uint8_t file_count, term_count;
    struct cgp_file files[CGP_MAX_FILES];
    struct cgp_term terms[CGP_MAX_TERMS];
};

struct cgp_table {
    uint8_t lane, column_count;
    uint32_t capacity;
    int64_t slow_after_ns; /* a sample that takes longer moves to the slow lane; 0 for never */
    uint32_t rest_factor;  /* there it rests for this many times what it took */
    double scales[CGP_MAX_COLUMNS];
};

struct cgp_config {
    int64_t interval_ns[CGP_LANES];
    uint8_t table_count, limits_table, quota_column, memory_limit_column;
    bool skip;
    uint32_t descriptor_budget;
    int dir_fds[CGP_MAX_DIRS], proc_fd, event_fd; /* these stay the caller's */
    struct cgp_table tables[CGP_MAX_TABLES];
    struct cgp_layout root, ordinary;
};

/* --- Control. A handle is never 0, and is not reused. --- */

struct cgp_sampler;

struct cgp_sampler *cgp_create(const struct cgp_config *config);
void cgp_destroy(struct cgp_sampler *sampler);
/* Returns 0 or an errno. */
int cgp_start(struct cgp_sampler *sampler);
/* False if a thread is still stuck in a read at the deadline: the sampler must then not be destroyed. */
bool cgp_stop(struct cgp_sampler *sampler, int64_t timeout_ns);
/* In place of cgp_start: sets the sampler's clock, and runs the lanes on this thread. */
void cgp_step(struct cgp_sampler *sampler, int64_t now_ns);
int64_t cgp_now(struct cgp_sampler *sampler);

/* An empty path is the root. `inodes` has one entry a dir, 0 where the cgroup is not. These return 0 when full. */
uint64_t cgp_add_cgroup(struct cgp_sampler *sampler, const char *path, const uint64_t *inodes, uint64_t parent);
uint64_t cgp_add_device(struct cgp_sampler *sampler, uint64_t owner, uint8_t table, const char *key);
uint64_t cgp_add_pushed(struct cgp_sampler *sampler);
void cgp_set_inode(struct cgp_sampler *sampler, uint64_t handle, uint8_t dir, uint64_t inode);
void cgp_refresh(struct cgp_sampler *sampler, uint64_t handle, uint8_t table);
void cgp_push(struct cgp_sampler *sampler, uint64_t handle, uint8_t table, int64_t read_ns, const double *values);
/* Stops sampling and closes descriptors. The rings stay readable until cgp_release. */
void cgp_remove(struct cgp_sampler *sampler, uint64_t handle);
/* False, with nothing done, while a lane has yet to let go of the target. */
bool cgp_release(struct cgp_sampler *sampler, uint64_t handle);
/* Gives back the memory of released targets. The lanes may run meanwhile, but no reader on another thread. */
void cgp_shrink(struct cgp_sampler *sampler);
/* Gives back the free pages of the whole process's heap, which glibc shrinks only from its top. */
void cgp_trim_heap(void);
/* Wakes the lanes that the calls above gave work. One call serves a batch of them. */
void cgp_flush(struct cgp_sampler *sampler);
/* Files over the budget are closed as each is next read. */
void cgp_set_descriptor_budget(struct cgp_sampler *sampler, uint32_t budget);

/* --- News, announced on event_fd --- */

enum cgp_notice_kind { CGP_DEVICE_SEEN, CGP_DEVICE_GONE, CGP_FIRST_FAILURE, CGP_TURNED_SLOW };

struct cgp_notice {
    uint64_t handle;
    uint8_t kind, table, file, failure;
    bool is_root;
    int error;
    char key[CGP_KEY_SIZE];
};

size_t cgp_take_notices(struct cgp_sampler *sampler, struct cgp_notice *out, size_t capacity);
/* Signals once, when this fast sweep is complete. */
void cgp_notify_at(struct cgp_sampler *sampler, uint64_t sequence);

struct cgp_histogram {
    uint64_t counts[CGP_BUCKETS], sum_ns; /* not cumulative; bounds are cgp_bucket_bounds_ns */
};

struct cgp_lane_stats {
    uint64_t late_sweeps, reads, reopens;
    struct cgp_histogram duration, lateness;
};

struct cgp_stats {
    struct cgp_lane_stats lanes[CGP_LANES];
    uint64_t failures[2][CGP_MAX_FILES][CGP_FAILURES]; /* first index: whether the file is the root's */
    uint64_t descriptors, slow_tables, unread_tables;
};

extern const int64_t cgp_bucket_bounds_ns[CGP_BUCKETS];
void cgp_get_stats(struct cgp_sampler *sampler, struct cgp_stats *out);

/* --- Reading. Values are in base units; absent is NaN and "no limit" is infinity. --- */

uint64_t cgp_sequence(struct cgp_sampler *sampler);
/* When sweeps first, first + stride, ... ended; 0 for those that are not in the log. */
void cgp_sweep_ends(struct cgp_sampler *sampler, uint64_t first, uint64_t stride, size_t count, int64_t *out);

struct cgp_selection {
    uint8_t table;
    const uint8_t *columns;
    size_t column_count;
    const uint64_t *handles;
    size_t handle_count;
};

/* What was known at each of the ascending instants: read_ns[handle][instant], values[column][handle][instant]. */
void cgp_read(struct cgp_sampler *sampler, const struct cgp_selection *selection, const int64_t *instants,
              size_t instant_count, int64_t *read_ns, double *values);

enum cgp_summary { CGP_COVERED_SECONDS, CGP_MEAN, CGP_MAX, CGP_FIRST_QUANTILE };

/* Statistics of the selection's first column, or of its rate, weighted by time: out[handle][enum cgp_summary]. */
int cgp_summarize(struct cgp_sampler *sampler, const struct cgp_selection *selection, bool as_rate, int64_t from_ns,
                  int64_t to_ns, const double *quantiles, size_t quantile_count, double *out);

/* The selection's two columns count hits and trials, such as throttled periods and periods. Gives the most trials in
 * a row that were all hits: out[handle]. */
void cgp_longest_streaks(struct cgp_sampler *sampler, const struct cgp_selection *selection, int64_t from_ns,
                         int64_t to_ns, double *out);

/* A line of head, label set and value for each value that is not NaN. Label set i ends at label_ends[i].
 * `out` holds all label sets plus count * (head_size + CGP_MAX_VALUE_TEXT) bytes. Returns the size written. */
size_t cgp_render(char *out, const char *head, size_t head_size, const char *labels, const uint32_t *label_ends,
                  const double *values, size_t count);
