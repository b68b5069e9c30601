/* Reads one file of one target: descriptors, identity and failures. */
#include "sampler.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* The kernel hands out a list of records a page at a time, so a much shorter piece is the last one.
 * That saves the second read which would find the end. */
enum { SHORTEST_PAGE = 3072 };

#define LONGEST_RETRY (10 * SECOND)

ssize_t cgp_read_whole(int fd, char *buffer, size_t capacity) {
    for (size_t size = 0; size < capacity;) {
        ssize_t piece = pread(fd, buffer + size, capacity - size, (off_t)size);
        if (piece < 0)
            return -errno;
        size += (size_t)piece;
        if (piece < SHORTEST_PAGE)
            return (ssize_t)size;
    }
    return -EFBIG;
}

void cgp_source_close(struct cgp_sampler *sampler, struct source *source) {
    if (source->fd < 0)
        return;
    close(source->fd);
    source->fd = -1;
    ADD(sampler->descriptors, -1);
}

void cgp_count_failure(struct lane *lane, struct target *target, uint8_t file, enum cgp_failure failure, int error) {
    struct cgp_sampler *sampler = lane->sampler;
    bool is_root = target->plan == &sampler->root_plan;
    if (ADD(sampler->failures[is_root][file][failure], 1) == 0)
        cgp_notice(sampler, &(struct cgp_notice){.handle = LOAD(target->handle),
                                                 .kind = CGP_FIRST_FAILURE,
                                                 .file = file,
                                                 .failure = failure,
                                                 .is_root = is_root,
                                                 .error = error});
}

static bool cgroup_exists(const struct lane *lane, const struct target *target, const struct cgp_file *spec) {
    struct stat folder;
    return !target->path[0] || (fstatat(lane->sampler->config.dir_fds[spec->dir], target->path, &folder, 0) == 0 &&
                                folder.st_ino == LOAD(target->inodes[spec->dir]));
}

/* Returns 0 or -errno. A path may by now lead to a new cgroup of the same name, so the inode is checked. */
static int open_source(struct lane *lane, struct target *target, const struct cgp_file *spec, struct source *source) {
    char path[PATH_MAX + sizeof spec->name];
    if (spec->by_pid)
        snprintf(path, sizeof path, "%" PRIu64 "/%s", LOAD(target->inodes[spec->dir]), spec->name);
    else
        strcpy(stpcpy(path, target->path), spec->name);
    source->fd = openat(lane->sampler->config.dir_fds[spec->dir], path, O_RDONLY | O_CLOEXEC);
    if (source->fd < 0)
        return -errno;
    ADD(lane->sampler->descriptors, 1);
    if (spec->by_pid)
        return 0;
    struct stat file;
    if (fstat(source->fd, &file) < 0)
        return -errno;
    if (file.st_ino != source->inode && !cgroup_exists(lane, target, spec))
        return -ENOENT;
    source->inode = file.st_ino;
    return 0;
}

void cgp_set_descriptor_budget(struct cgp_sampler *sampler, uint32_t budget) {
    STORE(sampler->descriptor_budget, budget);
}

/* When descriptors are short, they go to the files that are read most often. */
static bool worth_keeping_open(const struct cgp_sampler *sampler, int64_t since_last_read_ns) {
    uint64_t percent = since_last_read_ns < 700 * MILLISECOND ? 100 : since_last_read_ns < 3 * SECOND ? 90 : 60;
    return LOAD(sampler->descriptors) * 100 <= LOAD(sampler->descriptor_budget) * percent;
}

static bool backing_off(const struct lane *lane, const struct source *source, int64_t now_ns) {
    if (source->failures < 2 || source->read_ns == 0)
        return false;
    int64_t interval_ns = lane->sampler->config.interval_ns[lane->id], pause_ns = interval_ns << (source->failures - 1);
    return now_ns - source->read_ns + interval_ns / 2 < (pause_ns < LONGEST_RETRY ? pause_ns : LONGEST_RETRY);
}

static enum outcome handle_error(struct lane *lane, struct target *target, uint8_t file, int error) {
    const struct cgp_file *spec = &target->plan->layout->files[file];
    struct source *source = &target->sources[file];
    if (error != ENOENT && error != ENODEV && error != ESRCH) {
        cgp_count_failure(lane, target, file, CGP_UNREADABLE, error);
        return OUTCOME_NOTHING;
    }
    /* rmdir takes the files a moment before the folder, so a file that was there gets the benefit of the doubt
     * once. ENODEV says that it was. The next open waits for an rmdir that is under way. */
    bool first_doubt = (error == ENODEV || LOAD(source->checked_ns) != 0) && !source->in_doubt;
    if (!spec->by_pid && (first_doubt || !cgroup_exists(lane, target, spec))) {
        source->in_doubt = true;
        source->read_ns = 0;
        return OUTCOME_GONE;
    }
    if (source->failures == 0)
        cgp_count_failure(lane, target, file, CGP_MISSING, error);
    return OUTCOME_NOTHING;
}

enum outcome cgp_source_read(struct lane *lane, struct target *target, uint8_t file, int64_t now_ns, struct text *out) {
    const struct cgp_file *spec = &target->plan->layout->files[file];
    struct source *source = &target->sources[file];
    if ((source->fd < 0 && LOAD(target->inodes[spec->dir]) == 0) || backing_off(lane, source, now_ns))
        return OUTCOME_NOTHING;

    int64_t since_last_read_ns = now_ns - source->read_ns;
    source->read_ns = now_ns;
    ssize_t size = source->fd < 0 ? open_source(lane, target, spec, source) : 0;
    if (size == 0)
        size = cgp_read_whole(source->fd, lane->buffer, sizeof lane->buffer);
    STORE(lane->reads, LOAD(lane->reads) + 1);

    if (size < 0) {
        cgp_source_close(lane->sampler, source);
        enum outcome outcome = handle_error(lane, target, file, (int)-size);
        source->failures += outcome == OUTCOME_NOTHING && source->failures < 16;
        return outcome;
    }
    /* A pid's file stays open at any price: the pid may exit, and be given to a process elsewhere. */
    if (!spec->by_pid && !worth_keeping_open(lane->sampler, since_last_read_ns)) {
        cgp_source_close(lane->sampler, source);
        STORE(lane->reopens, LOAD(lane->reopens) + 1);
    }
    source->in_doubt = false;
    *out = (struct text){lane->buffer, lane->buffer + size};
    return OUTCOME_READ;
}
