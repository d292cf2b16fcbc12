#include "compiler.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "control.h"

#define LOG_FILE ".log"
#define ASSEMBLY_FILE ".s"
#define OBJECT_FILE ".o"

static bool write_file(int directory, const source_file *file) {
    char *path = formatted("%s", file->name);
    for (char *slash = path; (slash = strchr(slash, '/')); *slash++ = '/') {
        *slash = '\0';
        mkdirat(directory, path, 0700);
    }
    free(path);
    const int descriptor = openat(directory, file->name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (descriptor < 0)
        return false;
    const ssize_t size = (ssize_t)strlen(file->text);
    const bool written = write(descriptor, file->text, size) == size;
    close(descriptor);
    return written;
}

/* The contents, after `margin` zero bytes and before one. A file that cannot be read counts as empty. */
static char *read_file(int directory, const char *name, size_t margin, size_t *size) {
    const int descriptor = openat(directory, name, O_RDONLY | O_CLOEXEC);
    struct stat status;
    *size = descriptor >= 0 && fstat(descriptor, &status) == 0 ? status.st_size : 0;
    char *contents = allocate(margin + *size + 1);
    if (descriptor >= 0) {
        if (read(descriptor, contents + margin, *size) != (ssize_t)*size)
            *size = 0;
        close(descriptor);
    }
    return contents;
}

static bool run(int directory, const char *const *arguments) {
    char *const environment[] = {NULL}; /* no include paths, and no preloaded sanitizer */
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addfchdir_np(&actions, directory);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, LOG_FILE, O_WRONLY | O_CREAT | O_APPEND, 0600);
    pid_t child;
    const int error =
        posix_spawn(&child, arguments[0], &actions, NULL, (char *const *)arguments, environment);
    posix_spawn_file_actions_destroy(&actions);
    int status = -1;
    while (!error && waitpid(child, &status, 0) < 0 && errno == EINTR)
        continue;
    return status == 0;
}

/* A suite compiles many programs and runs each little, so there is no compiler driver and no linker. -Og
 * compiles about as fast as -O0, and its kernels run more than twice as fast. */
static bool build_object(int directory, const char *source) {
    // clang-format off
    const char *const compile[] = {
        compiler_path, "-quiet", "-std=c++17", "-Og", "-w", "-fmax-errors=5", "-nostdinc", "-I.",
        "-include", prelude_path,
        /* The device's arithmetic. */
        "-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno",
        /* Only what loader.c can load, with each shared variable in a section of its own. */
        "-fPIE", "-fdata-sections", "-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics",
        "-fno-asynchronous-unwind-tables", "-fno-stack-protector",
        /* A call to access.c before each load and store, and a trap on a misaligned one. */
        "-fsanitize=kernel-address,alignment", "-fsanitize-undefined-trap-on-error",
        "--param=asan-instrumentation-with-call-threshold=0",
        "--param=asan-stack=0", "--param=asan-globals=0",
        source, "-o", ASSEMBLY_FILE, NULL};
    // clang-format on
    const char *const assemble[] = {assembler_path, "--64", ASSEMBLY_FILE, "-o", OBJECT_FILE, NULL};
    return run(directory, compile) && run(directory, assemble);
}

static image_header *read_image(int directory, int architecture) {
    size_t size;
    image_header *image = (image_header *)read_file(directory, OBJECT_FILE, sizeof *image, &size);
    *image = (image_header){.magic = IMAGE_MAGIC, .size = sizeof *image + size, .architecture = architecture};
    image->checksum = image_checksum(image);
    return image;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

image_header *compile_image(const source_file *files, int num_files, int architecture, char **log) {
    const char *temporary = getenv("TMPDIR");
    char *path = formatted("%s/dsgraph-nvrtc-XXXXXX", temporary ? temporary : "/tmp");
    const int directory = mkdtemp(path) ? open(path, O_DIRECTORY | O_CLOEXEC) : -1;
    if (directory < 0) {
        *log = formatted("cannot create %s: %s", path, strerror(errno));
        free(path);
        return NULL;
    }
    bool written = true;
    for (int i = 0; i < num_files && written; i++)
        written = write_file(directory, &files[i]);
    image_header *image = NULL;
    if (written && build_object(directory, files[0].name))
        image = read_image(directory, architecture);
    size_t log_size;
    *log = written ? read_file(directory, LOG_FILE, 0, &log_size) : formatted("cannot write under %s", path);
    close(directory);
    nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(path);
    return image;
}
