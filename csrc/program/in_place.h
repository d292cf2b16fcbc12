/* Which updates and puts work in the memory of their first input, which may be the caller's.
 *
 * Either gives a whole new tensor. For a key-value cache, that is a copy of the cache to change one row. Done
 * in place it needs none, but it then comes before steps that can fail, so the program keeps the elements
 * that it replaces and restores them if it stops early.
 *
 * An elementwise op that gives an input its new value works there too, if no step after it can fail. */
#ifndef DG_PROGRAM_IN_PLACE_H
#define DG_PROGRAM_IN_PLACE_H

#include "graph/graph.h"

typedef struct {
    dg_value owner; /* the node whose buffer this one lies in */
    int64_t
        offset; /* in elements from there, on top of its layout's: of a put into a part, and of its views */
    bool done;  /* an update or a store whose elements are there already */
} dg_home;

/* Fills one for each node of a placed graph. */
dg_status dg_find_homes(const dg_graph *graph, dg_home *homes, dg_error *error);

#endif
