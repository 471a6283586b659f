#include "watching/reporter.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/assert.h"
#include "watching/json.h"
#include "watching/termination.h"
#include "watching/trace_file.h"

#define LOOK_EVERY_NS (250 * JACCL_MILLISECOND)
// A failed call and SIGTERM both wait for the trace to be saved, so then it looks more often.
#define LOOK_AT_TRACE_EVERY_NS (50 * JACCL_MILLISECOND)
#define REFRESH_EVERY_NS JACCL_SECOND

struct jaccl_reporter {
    pid_t process;
    atomic_int descriptor;
    char *path;
    pthread_t thread;
    atomic_bool has_thread;
    atomic_bool stopping;
    struct jaccl_event event;

    // The mutex guards the rest. The thread holds it except while it sleeps.
    struct jaccl_mutex mutex;
    char *note;
    struct jaccl_world *world;
    struct jaccl_trace_file *trace; // This is NULL once it has been saved for the last time.
    int trace_error;
    struct jaccl_snapshot snapshot;
    uint64_t written_at_ns;
    uint64_t written_progress;
};

// Gives the note, unless it is NULL, and the world's status, as a string for free(), or NULL.
static char *describe(const char *note, const struct jaccl_world *world,
                      const struct jaccl_snapshot *snapshot) {
    char *text = NULL;
    size_t length = 0;
    FILE *stream = open_memstream(&text, &length);
    if (stream == NULL) {
        return NULL;
    }
    if (note != NULL) {
        jaccl_json_format(stream, "%s\n", note);
    }
    if (world != NULL) {
        jaccl_json_status(stream, world, snapshot);
    } else {
        jaccl_json_format(stream, "null\n");
    }
    bool failed = ferror(stream) != 0;
    if (fclose(stream) != 0 || failed) {
        free(text);
        return NULL;
    }
    return text;
}

char *jaccl_describe_world(struct jaccl_world *world) {
    struct jaccl_snapshot snapshot;
    jaccl_world_snapshot(world, &snapshot, NULL);
    return describe(NULL, world, &snapshot);
}

// This grows whenever a call starts or ends, and when the world fails or starts to close.
static uint64_t progress_of(const struct jaccl_reporter *reporter) {
    const struct jaccl_snapshot *snapshot = &reporter->snapshot;
    bool leaving = reporter->world != NULL && atomic_load(&reporter->world->leaving);
    return 2 * snapshot->calls_started - snapshot->call_count + (snapshot->failure != NULL) +
           leaving;
}

static void write_status(struct jaccl_reporter *reporter) {
    int descriptor = atomic_load(&reporter->descriptor);
    reporter->written_at_ns = jaccl_clock_ns();
    reporter->written_progress = progress_of(reporter);
    if (descriptor < 0 || reporter->note == NULL) {
        return;
    }
    char *text = describe(reporter->note, reporter->world, &reporter->snapshot);
    // If this fails, the next refresh tries again.
    ssize_t written = text != NULL ? pwrite(descriptor, text, strlen(text), 0) : -1;
    (void)written;
    free(text);
}

static void tend_status(struct jaccl_reporter *reporter) {
    bool changed = progress_of(reporter) != reporter->written_progress;
    if (jaccl_clock_ns() - reporter->written_at_ns >=
        (changed ? LOOK_EVERY_NS : REFRESH_EVERY_NS)) {
        write_status(reporter);
    }
}

static void tend_trace(struct jaccl_reporter *reporter, bool ending) {
    bool last = ending || reporter->snapshot.failure != NULL || jaccl_termination_is_pending();
    jaccl_trace_file_note_paths(reporter->trace, &reporter->snapshot);
    if (last || jaccl_trace_file_is_due(reporter->trace)) {
        reporter->trace_error = jaccl_trace_file_save(reporter->trace);
    }
    if (last) {
        jaccl_trace_file_free(reporter->trace);
        reporter->trace = NULL;
        jaccl_termination_allow();
        atomic_store(&reporter->world->trace->saved, true);
    }
}

static void withdraw(struct jaccl_reporter *reporter) {
    int descriptor = atomic_exchange(&reporter->descriptor, -1);
    if (descriptor >= 0) {
        (void)unlink(reporter->path); // A file that stays is unlocked, so a reader removes it.
        (void)close(descriptor);
    }
    if (reporter->world != NULL) {
        jaccl_world_release(reporter->world);
        reporter->world = NULL;
    }
}

static void *run(void *argument) {
    struct jaccl_reporter *reporter = argument;
    uint64_t pause_ns = LOOK_EVERY_NS;
    for (bool ending = false; !ending;) {
        jaccl_event_wait(&reporter->event, pause_ns);
        jaccl_mutex_lock(&reporter->mutex);
        ending = atomic_load(&reporter->stopping);
        if (reporter->world != NULL) {
            ending = ending || atomic_load(&reporter->world->links_closed);
            jaccl_world_snapshot(reporter->world, &reporter->snapshot, NULL);
            if (reporter->trace != NULL) {
                tend_trace(reporter, ending);
            }
        }
        if (ending) {
            withdraw(reporter);
        } else {
            tend_status(reporter);
        }
        pause_ns = reporter->trace != NULL ? LOOK_AT_TRACE_EVERY_NS : LOOK_EVERY_NS;
        jaccl_mutex_unlock(&reporter->mutex);
    }
    return NULL;
}

struct jaccl_reporter *jaccl_reporter_start(int descriptor, const char *path) {
    struct jaccl_reporter *reporter = jaccl_allocate_zeroed(sizeof *reporter);
    if (reporter == NULL) {
        return NULL;
    }
    reporter->process = getpid();
    atomic_init(&reporter->descriptor, descriptor);
    atomic_init(&reporter->has_thread, true);
    reporter->path = strdup(path);
    if (reporter->path != NULL && jaccl_mutex_init(&reporter->mutex)) {
        if (jaccl_thread_start(&reporter->thread, run, reporter)) {
            return reporter;
        }
        jaccl_mutex_destroy(&reporter->mutex);
    }
    free(reporter->path);
    jaccl_free(reporter);
    return NULL;
}

// A forked child has no such thread, and may have copied the mutex while it was locked.
static bool is_inherited(const struct jaccl_reporter *reporter) {
    return reporter->process != getpid();
}

bool jaccl_reporter_note(struct jaccl_reporter *reporter, const char *note) {
    if (is_inherited(reporter)) {
        return true;
    }
    char *copy = strdup(note);
    if (copy != NULL) {
        jaccl_mutex_lock(&reporter->mutex);
        free(reporter->note);
        reporter->note = copy;
        write_status(reporter);
        jaccl_mutex_unlock(&reporter->mutex);
    }
    return copy != NULL;
}

bool jaccl_reporter_watch(struct jaccl_reporter *reporter, struct jaccl_world *world,
                          const char *trace_path, const char *world_name) {
    JACCL_ASSERT(!world->started && world->trace == NULL);
    struct jaccl_trace_file *trace = NULL;
    if (trace_path != NULL) {
        trace = jaccl_trace_file_create(world, trace_path, world_name);
        if (trace == NULL) {
            return false;
        }
        jaccl_termination_defer();
    }
    jaccl_world_retain(world);
    jaccl_mutex_lock(&reporter->mutex);
    JACCL_ASSERT(reporter->world == NULL && !atomic_load(&reporter->stopping));
    reporter->world = world;
    reporter->trace = trace;
    jaccl_world_snapshot(world, &reporter->snapshot, NULL);
    jaccl_mutex_unlock(&reporter->mutex);
    jaccl_event_signal(&reporter->event);
    return true;
}

int jaccl_reporter_stop(struct jaccl_reporter *reporter) {
    if (is_inherited(reporter)) {
        return 0;
    }
    atomic_store(&reporter->stopping, true);
    jaccl_event_signal(&reporter->event);
    if (!atomic_exchange(&reporter->has_thread, false)) {
        return 0;
    }
    jaccl_thread_join(reporter->thread);
    return reporter->trace_error;
}

void jaccl_reporter_free(struct jaccl_reporter *reporter) {
    if (!is_inherited(reporter)) {
        (void)jaccl_reporter_stop(reporter);
        jaccl_mutex_destroy(&reporter->mutex);
        free(reporter->note);
        free(reporter->path);
        jaccl_free(reporter);
    }
}

void jaccl_reporter_after_fork(struct jaccl_reporter *reporter) {
    int descriptor = atomic_exchange(&reporter->descriptor, -1);
    if (descriptor >= 0) {
        (void)close(descriptor); // The descriptor is gone, whatever this says.
    }
}
