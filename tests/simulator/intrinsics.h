/* Everything that device code can call. */
#ifndef SIMULATOR_INTRINSICS_H
#define SIMULATOR_INTRINSICS_H

/* The function that compiled code knows by `name`, or NULL. */
void *find_intrinsic(const char *name);

#endif
