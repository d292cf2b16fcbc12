#include "translate.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "control.h"

/* A test's mutation of the source. */
static struct {
    char *old, *new;
    int matches;
} rewrite;

/* Sets the mutation, or clears it if `old` is NULL. Returns how often the previous one matched. */
int simulator_rewrite(const char *old, const char *new) {
    LOCK();
    const int matches = rewrite.matches;
    free(rewrite.old);
    free(rewrite.new);
    rewrite.old = old ? formatted("%s", old) : NULL;
    rewrite.new = old ? formatted("%s", new) : NULL;
    rewrite.matches = 0;
    return matches;
}

/* Replaces `length` bytes at `at`. The text moves; returns where the replacement ends. */
static char *splice(char **text, const char *at, size_t length, const char *replacement) {
    const int before = (int)(at - *text);
    char *spliced = formatted("%.*s%s%s", before, *text, replacement, at + length);
    free(*text);
    *text = spliced;
    return spliced + before + strlen(replacement);
}

static int replace_all(char **text, const char *old, const char *new) {
    int matches = 0;
    for (char *at = *text; (at = strstr(at, old)); matches++)
        at = splice(text, at, strlen(old), new);
    return matches;
}

/* `asm("..." : "=f"(a) : "h"(b))` becomes `call((a) , (b))`. Any other PTX is left for the compiler to
 * refuse. */
static void replace_ptx(char **text, const char *opening, const char *input, const char *call) {
    for (char *at = *text; (at = strstr(at, opening));) {
        at = strstr(splice(text, at, strlen(opening), call), input);
        if (!at)
            return;
        at = splice(text, at, strlen(input), ",");
    }
}

/* Each kernel takes its parameter by reference, which saves a copy for every thread, and states its limits.
 */
static void adapt_kernels(char **text) {
    static const char opening[] = "extern \"C\" __global__ void __launch_bounds__(";
    for (char *at = *text; (at = strstr(at, opening));) {
        char bound[64], name[256], type[256];
        int length = 0;
        sscanf(at + strlen(opening), "%63[^)]) %255[^(](const %255s %n", bound, name, type, &length);
        if (length == 0)
            return;
        char *head = formatted("extern \"C\" const size_t %s" LIMITS_SUFFIX "[] = {sizeof(%s), %s}; "
                               "extern \"C\" void %s(const %s &",
                               name, type, bound, name, type);
        at = splice(text, at, strlen(opening) + length, head);
        free(head);
    }
}

char *translate(const char *source) {
    char *text = formatted("%s", source);
    replace_all(&text, "(const __grid_constant__ ", "(const ");
    if (rewrite.old)
        rewrite.matches += replace_all(&text, rewrite.old, rewrite.new);
    replace_ptx(&text, "asm(\"cvt.f32.f16 %0, %1;\" : \"=f\"", ": \"h\"", "__ptx_widen(");
    replace_ptx(&text, "asm(\"cvt.rn.f16.f32 %0, %1;\" : \"=h\"", ": \"f\"", "__ptx_narrow(");
    /* `__shared__` stands for `static`, and C++ allows no `alignas` after that. */
    replace_all(&text, "__shared__ alignas(", "__shared__ __aligned__(");
    adapt_kernels(&text);
    return text;
}
