#include "cuda/api.h"

#include <dlfcn.h>
#include <string.h>

enum { OLDEST_DRIVER = 12000, OLDEST_CUDNN = 90000 };

dg_api dg_cu;

typedef struct {
    const char *name;
    size_t offset;
} symbol;

#define SYMBOL(result, name, parameters) {#name, offsetof(dg_api, name)},
static const symbol *const symbols[DG_NUM_LIBRARIES] = {
    (const symbol[]){DG_DRIVER_FUNCTIONS(SYMBOL){0}},
    (const symbol[]){DG_NVRTC_FUNCTIONS(SYMBOL){0}},
    (const symbol[]){DG_CUBLASLT_FUNCTIONS(SYMBOL){0}},
    (const symbol[]){DG_CUDNN_FUNCTIONS(SYMBOL){0}},
};
static const char *const titles[DG_NUM_LIBRARIES] = {"NVIDIA's driver", "NVRTC", "cuBLASLt", "cuDNN"};

static atomic_bool loaded[DG_NUM_LIBRARIES];
static dg_error problems[DG_NUM_LIBRARIES];

dg_status dg_failure(dg_library library, const char *function, int code, dg_error *error) {
    if (library != DG_DRIVER) {
        const char *text = (library == DG_NVRTC      ? dg_cu.nvrtcGetErrorString
                            : library == DG_CUBLASLT ? dg_cu.cublasLtGetStatusString
                                                     : dg_cu.cudnnGetErrorString)(code);
        return DG_FAIL(error, DG_DEVICE, "%s failed: %s", function, text);
    }
    const char *name = NULL, *text = NULL;
    dg_cu.cuGetErrorName(code, &name);
    dg_cu.cuGetErrorString(code, &text);
    const dg_status status = code == CUDA_ERROR_OUT_OF_MEMORY ? DG_NO_MEMORY : DG_DEVICE;
    return DG_FAIL(error, status, "%s failed: %s (%s)", function, text ? text : "unknown error",
                   name ? name : "no name");
}

/* A driver runs what any toolkit of its own major version, or an earlier one, has compiled. */
static dg_status check_version(dg_library library, dg_error *error) {
    int driver = 0, major = 0, minor = 0;
    DG_TRY(DG_CU(cuDriverGetVersion, &driver));
    if (library == DG_DRIVER && driver < OLDEST_DRIVER)
        return DG_FAIL(error, DG_DEVICE, "it is for CUDA %d.%d, and dsgraph needs 12.0 or later",
                       driver / 1000, driver % 1000 / 10);
    if (library == DG_NVRTC)
        DG_TRY(DG_CALL(DG_NVRTC, nvrtcVersion, &major, &minor));
    if (major > driver / 1000)
        return DG_FAIL(error, DG_DEVICE, "it is for CUDA %d.%d, which is newer than the driver's %d.%d",
                       major, minor, driver / 1000, driver % 1000 / 10);
    if (library == DG_CUDNN && dg_cu.cudnnGetVersion() < OLDEST_CUDNN)
        return DG_FAIL(error, DG_DEVICE, "it is older than version 9");
    return DG_OK;
}

static dg_status start_driver(dg_error *error) {
    const int code = dg_cu.cuInit(0);
    if (code == CUDA_ERROR_NOT_INITIALIZED)
        return DG_FAIL(error, DG_DEVICE,
                       "it does not start in a process that was forked after CUDA was used");
    return dg_outcome_of(DG_DRIVER, "cuInit", code, error);
}

static dg_status load(dg_library library, const char *path, dg_error *error) {
    if (!path || (library != DG_DRIVER && !loaded[DG_DRIVER]))
        return DG_FAIL(error, DG_DEVICE, "it was not found");
    void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL); /* never closed */
    if (!handle)
        return DG_FAIL(error, DG_DEVICE, "%s", dlerror());
    for (const symbol *s = symbols[library]; s->name; s++) {
        const void *address = dlsym(handle, s->name);
        if (!address)
            return DG_FAIL(error, DG_DEVICE, "it is too old: %s lacks %s", path, s->name);
        memcpy((char *)&dg_cu + s->offset, &address, sizeof address);
    }
    DG_TRY(check_version(library, error));
    return library == DG_DRIVER ? start_driver(error) : DG_OK;
}

bool dg_cuda_open(dg_library library, const char *path, const char *advice) {
    dg_error cause;
    if (loaded[library] || load(library, path, &cause) == DG_OK)
        loaded[library] = true;
    else
        dg_error_set(&problems[library], DG_DEVICE, "cannot use %s: %.220s. %s", titles[library],
                     cause.message, advice);
    return loaded[library];
}

dg_status dg_need(dg_library library, dg_error *error) {
    if (loaded[library])
        return DG_OK;
    if (problems[library].status == DG_OK)
        return DG_FAIL(error, DG_DEVICE, "%s has not been opened", titles[library]);
    *error = problems[library];
    return DG_DEVICE;
}
