// Preloaded into walpump and the shadow, this notes what a disk would keep through a power cut:
// what each file and directory held when it was last synced. power.rs reads the journal.
//
// The compiler is given two directories. JOURNAL gets an entry for each file or directory, named by
// its identity. ROOT is all that `syncfs` and `sync` reach.

#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#define DRAFT JOURNAL "/draft"
#define POWER_IS_OFF JOURNAL "/off"

struct node {
    struct statx status;
    // An inode number alone is used again as soon as its file is deleted.
    char identity[64];
};

static int must(int result, const char *doing) {
    if (result < 0) {
        perror(doing);
        abort();
    }
    return result;
}

// Returns 0 if the name is gone.
static int look_up(int dir, const char *name, struct node *node) {
    struct statx *it = &node->status;
    if (statx(dir, name, AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW, STATX_BASIC_STATS | STATX_BTIME, it))
        return 0;
    snprintf(node->identity, sizeof node->identity, "%llu-%lld-%u", it->stx_ino,
             it->stx_btime.tv_sec, it->stx_btime.tv_nsec);
    return 1;
}

static const char *next_name(DIR *dir) {
    struct dirent *entry;
    do
        entry = readdir(dir);
    while (entry && (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")));
    return entry ? entry->d_name : NULL;
}

// A line for each name: identity, mode, user, group, name and link target, with tabs between.
static void list(DIR *dir, int out) {
    struct node node;
    for (const char *name; (name = next_name(dir));) {
        char target[PATH_MAX] = "";
        if (!look_up(dirfd(dir), name, &node))
            continue;
        if (S_ISLNK(node.status.stx_mode))
            must(readlinkat(dirfd(dir), name, target, sizeof target - 1), name);
        dprintf(out, "%s\t%u\t%u\t%u\t%s\t%s\n", node.identity, node.status.stx_mode,
                node.status.stx_uid, node.status.stx_gid, name, target);
    }
}

// Journals what is at `path`, and with `is_deep` all below it.
static void journal(int parent, const char *path, int is_deep) {
    struct node node;
    char entry[PATH_MAX];
    int in = openat(parent, path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (in < 0)
        return;
    look_up(in, "", &node);
    DIR *dir = S_ISDIR(node.status.stx_mode) ? fdopendir(in) : NULL;

    // A kill can leave a draft, which may be another user's.
    unlink(DRAFT);
    int out = must(open(DRAFT, O_WRONLY | O_CREAT | O_CLOEXEC, 0600), DRAFT);
    if (dir)
        list(dir, out);
    else if (S_ISREG(node.status.stx_mode))
        while (must(sendfile(out, in, NULL, 1 << 30), path) > 0)
            ;
    close(out);
    snprintf(entry, sizeof entry, JOURNAL "/%s", node.identity);
    must(rename(DRAFT, entry), entry);

    if (!dir) {
        close(in);
        return;
    }
    rewinddir(dir);
    for (const char *name; is_deep && (name = next_name(dir));)
        if (look_up(in, name, &node) && !S_ISLNK(node.status.stx_mode))
            journal(in, name, is_deep);
    closedir(dir);
}

// The power goes just before this process's sync number POWER_CUT_AT. From then on no process
// returns from a sync, so none acts on one that did not happen.
static int make_durable(const char *path, int is_deep) {
    static atomic_int syncs;
    const char *cut_at = getenv("POWER_CUT_AT");
    int lock = must(open(JOURNAL, O_RDONLY | O_CLOEXEC), JOURNAL);
    while (flock(lock, LOCK_EX) != 0)
        ;
    if (cut_at && ++syncs == atoi(cut_at))
        must(creat(POWER_IS_OFF, 0600), POWER_IS_OFF);
    if (access(POWER_IS_OFF, F_OK) == 0)
        raise(SIGKILL);
    journal(AT_FDCWD, path, is_deep);
    flock(lock, LOCK_UN);
    return close(lock);
}

int fsync(int fd) {
    // `fd` itself may be open only for writing.
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return make_durable(path, 0);
}

int fdatasync(int fd) {
    return fsync(fd);
}

int syncfs(int fd) {
    (void)fd;
    return make_durable(ROOT, 1);
}

void sync(void) {
    make_durable(ROOT, 1);
}
