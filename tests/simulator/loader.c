#include "loader.h"

#include <elf.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "intrinsics.h"

enum { PAGE = 4096, SHARED_GAP = 128 };

/* A jump to a function that may be further than 32 bits away. */
typedef struct {
    unsigned char code[8];
    void *target;
} stub;

/* The mapping holds stubs, code and constants, then on pages of their own the coordinates and shared memory.
 */
typedef struct {
    const char *elf;
    const Elf64_Shdr *sections;
    size_t num_sections;
    const Elf64_Sym *symbols;
    size_t num_symbols;
    const char *names;
    size_t *offsets;  /* of each section in the mapping */
    char **addresses; /* of each symbol */
    char *mapping;
} loader;

static size_t round_up(size_t size, size_t unit) {
    return unit ? (size + unit - 1) / unit * unit : size;
}

static bool is_shared(const Elf64_Shdr *section) {
    return section->sh_type == SHT_NOBITS && section->sh_size > 0;
}

static bool is_constant(const Elf64_Shdr *section) {
    return (section->sh_flags & SHF_ALLOC) && section->sh_type != SHT_NOBITS;
}

static size_t lay_out(loader *self, bool (*wanted)(const Elf64_Shdr *), size_t end, size_t gap) {
    for (size_t i = 0; i < self->num_sections; i++) {
        if (wanted(&self->sections[i])) {
            self->offsets[i] = round_up(end + gap, self->sections[i].sh_addralign);
            end = self->offsets[i] + self->sections[i].sh_size;
        }
    }
    return end;
}

static bool map_sections(loader *self, loaded_object *object) {
    const size_t constant_bytes =
        round_up(lay_out(self, is_constant, self->num_symbols * sizeof(stub), 0), PAGE);
    const size_t shared_start = constant_bytes + sizeof(coordinates);
    const size_t size = lay_out(self, is_shared, shared_start, SHARED_GAP);
    self->mapping = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (self->mapping == MAP_FAILED)
        return REFUSE(false, "cannot map %zu bytes for a module", size);
    object->constants = (region){(uintptr_t)self->mapping, constant_bytes};
    object->place = (coordinates *)(self->mapping + constant_bytes);
    object->shared = self->mapping + shared_start;
    object->shared_bytes = size - shared_start;
    memset(object->shared, GARBAGE, object->shared_bytes);
    object->variables = allocate(self->num_sections * sizeof *object->variables);
    for (size_t i = 0; i < self->num_sections; i++) {
        const Elf64_Shdr *section = &self->sections[i];
        char *start = self->mapping + self->offsets[i];
        if (is_constant(section))
            memcpy(start, self->elf + section->sh_offset, section->sh_size);
        if (is_shared(section))
            object->variables[object->num_variables++] = (region){(uintptr_t)start, section->sh_size};
    }
    return true;
}

static void *import(const char *name, coordinates *place, stub *jump) {
    if (strcmp(name, "threadIdx") == 0)
        return &place->thread;
    if (strcmp(name, "blockIdx") == 0)
        return &place->block;
    if (strcmp(name, "blockDim") == 0)
        return &place->block_size;
    if (strcmp(name, "gridDim") == 0)
        return &place->grid_size;
    *jump = (stub){{0xFF, 0x25, 2}, find_intrinsic(name)}; /* jmp *2(%rip) */
    return jump->target ? jump : NULL;
}

static void resolve_symbols(loader *self, loaded_object *object) {
    object->symbols = allocate(self->num_symbols * sizeof *object->symbols);
    for (size_t i = 1; i < self->num_symbols; i++) {
        const Elf64_Sym *symbol = &self->symbols[i];
        const char *name = self->names + symbol->st_name;
        if (symbol->st_shndx == SHN_UNDEF) {
            self->addresses[i] = import(name, object->place, (stub *)self->mapping + i);
        } else if (symbol->st_shndx < self->num_sections) {
            self->addresses[i] = self->mapping + self->offsets[symbol->st_shndx] + symbol->st_value;
            if (ELF64_ST_BIND(symbol->st_info) == STB_GLOBAL)
                object->symbols[object->num_symbols++] =
                    (exported_symbol){formatted("%s", name), self->addresses[i]};
        }
    }
}

static bool relocate(const loader *self, const Elf64_Shdr *table) {
    const Elf64_Rela *entries = (const Elf64_Rela *)(self->elf + table->sh_offset);
    for (size_t i = 0; i < table->sh_size / sizeof *entries; i++) {
        const size_t symbol = ELF64_R_SYM(entries[i].r_info), type = ELF64_R_TYPE(entries[i].r_info);
        const char *name = self->names + self->symbols[symbol].st_name;
        if (!self->addresses[symbol])
            return REFUSE(false, "device code uses %s, which is not simulated", name);
        char *site = self->mapping + self->offsets[table->sh_info] + entries[i].r_offset;
        const char *target = self->addresses[symbol] + entries[i].r_addend;
        const int32_t distance = (int32_t)(target - site);
        if (type == R_X86_64_64)
            memcpy(site, &target, sizeof target);
        else if (type == R_X86_64_PC32 || type == R_X86_64_PLT32)
            memcpy(site, &distance, sizeof distance);
        else
            return REFUSE(false, "relocation %zu, of %s, is not simulated", type, name);
    }
    return true;
}

bool load_object(const char *elf, loaded_object *object) {
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)elf;
    loader self = {elf, (const Elf64_Shdr *)(elf + header->e_shoff), .num_sections = header->e_shnum};
    for (size_t i = 0; i < self.num_sections; i++) {
        const Elf64_Shdr *section = &self.sections[i];
        if (section->sh_type == SHT_SYMTAB) {
            self.symbols = (const Elf64_Sym *)(elf + section->sh_offset);
            self.num_symbols = section->sh_size / sizeof *self.symbols;
            self.names = elf + self.sections[section->sh_link].sh_offset;
        }
    }
    if (!self.symbols)
        return REFUSE(false, "the module has no symbols");
    self.offsets = allocate(self.num_sections * sizeof *self.offsets);
    self.addresses = allocate(self.num_symbols * sizeof *self.addresses);
    bool loaded = map_sections(&self, object);
    if (loaded)
        resolve_symbols(&self, object);
    for (size_t i = 0; i < self.num_sections && loaded; i++)
        if (self.sections[i].sh_type == SHT_RELA && is_constant(&self.sections[self.sections[i].sh_info]))
            loaded = relocate(&self, &self.sections[i]);
    free(self.offsets);
    free(self.addresses);
    if (loaded && mprotect(self.mapping, object->constants.size, PROT_READ | PROT_EXEC) != 0)
        return REFUSE(false, "cannot make a module executable");
    return loaded;
}

void *find_symbol(const loaded_object *object, const char *name) {
    for (size_t i = 0; i < object->num_symbols; i++)
        if (strcmp(object->symbols[i].name, name) == 0)
            return object->symbols[i].address;
    return NULL;
}
