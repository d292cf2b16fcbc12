/* Runs the host's C++ compiler on translated source. Needs no lock, so threads can compile side by side. */
#ifndef SIMULATOR_COMPILER_H
#define SIMULATOR_COMPILER_H

#include "image.h"

typedef struct {
    const char *name; /* a relative path */
    char *text;
} source_file;

/* Compiles `files[0]`, which may include the others. Returns NULL on failure. The caller frees the image and
 * the log. */
image_header *compile_image(const source_file *files, int num_files, int architecture, char **log);

#endif
