/* Maps and relocates a compiled object. Doing it here saves a run of the linker for every program, and tells
 * us where each shared variable lies. */
#ifndef SIMULATOR_LOADER_H
#define SIMULATOR_LOADER_H

#include "memory.h"

typedef struct {
    unsigned x, y, z;
} index3;

/* What device code knows as threadIdx, blockIdx, blockDim and gridDim. */
typedef struct {
    index3 thread, block, block_size, grid_size;
} coordinates;

typedef struct {
    char *name;
    void *address;
} exported_symbol;

/* Never unloaded. */
typedef struct {
    region constants; /* and code */
    coordinates *place;
    char *shared; /* all the shared variables, with gaps between them */
    size_t shared_bytes;
    region *variables;
    size_t num_variables;
    exported_symbol *symbols;
    size_t num_symbols;
} loaded_object;

/* `elf` must be the compiler's own output, which is trusted. Records a violation if it fails. */
bool load_object(const char *elf, loaded_object *object);
void *find_symbol(const loaded_object *object, const char *name);

#endif
