/* Makes one library's allocations fail on demand, by pointing its imports here. Nothing else in the process
 * is affected, and the library is the very one that users get. */
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Allocations are numbered from 0. Those from `first_failing` up to `end_of_failing` fail. */
int64_t allocations, first_failing, end_of_failing;

static bool fails(void) {
    const int64_t number = __atomic_fetch_add(&allocations, 1, __ATOMIC_RELAXED);
    if (number < first_failing || number >= end_of_failing)
        return false;
    errno = ENOMEM;
    return true;
}

static void *failing_malloc(size_t bytes) {
    return fails() ? NULL : malloc(bytes);
}

static void *failing_calloc(size_t count, size_t bytes) {
    return fails() ? NULL : calloc(count, bytes);
}

static void *failing_realloc(void *memory, size_t bytes) {
    return fails() ? NULL : realloc(memory, bytes);
}

static int failing_posix_memalign(void **memory, size_t alignment, size_t bytes) {
    return fails() ? ENOMEM : posix_memalign(memory, alignment, bytes);
}

static FILE *failing_open_memstream(char **text, size_t *length) {
    return fails() ? NULL : open_memstream(text, length);
}

static const struct {
    const char *name;
    void *replacement;
} replacements[] = {
    {"malloc", failing_malloc},
    {"calloc", failing_calloc},
    {"realloc", failing_realloc},
    {"posix_memalign", failing_posix_memalign},
    {"open_memstream", failing_open_memstream},
};

static uintptr_t dynamic_entry(const struct link_map *library, int64_t tag) {
    const Elf64_Dyn *entry = library->l_ld;
    while (entry->d_tag != DT_NULL && entry->d_tag != tag)
        entry++;
    return entry->d_tag == tag ? entry->d_un.d_ptr : 0;
}

// NOLINTBEGIN(performance-no-int-to-ptr): ELF gives addresses as integers
static int redirect_table(const struct link_map *library, int64_t table_tag, int64_t size_tag) {
    const Elf64_Rela *table = (const Elf64_Rela *)dynamic_entry(library, table_tag);
    const Elf64_Sym *symbols = (const Elf64_Sym *)dynamic_entry(library, DT_SYMTAB);
    const char *names = (const char *)dynamic_entry(library, DT_STRTAB);
    if (!table || !symbols || !names)
        return 0;
    int count = 0;
    for (size_t i = 0; i < dynamic_entry(library, size_tag) / sizeof *table; i++) {
        const char *name = names + symbols[ELF64_R_SYM(table[i].r_info)].st_name;
        const uintptr_t slot = library->l_addr + table[i].r_offset;
        for (size_t j = 0; j < sizeof replacements / sizeof *replacements; j++) {
            if (strcmp(name, replacements[j].name) == 0 &&
                mprotect((void *)(slot - slot % (uintptr_t)getpagesize()), 1, PROT_READ | PROT_WRITE) == 0) {
                *(void **)slot = replacements[j].replacement;
                count++;
            }
        }
    }
    return count;
}
// NOLINTEND(performance-no-int-to-ptr)

/* `handle` is dlopen's. Returns how many imports were redirected. */
int redirect(void *handle) {
    struct link_map *library = NULL;
    if (dlinfo(handle, RTLD_DI_LINKMAP, (void *)&library) != 0)
        return 0;
    return redirect_table(library, DT_JMPREL, DT_PLTRELSZ) + redirect_table(library, DT_RELA, DT_RELASZ);
}
