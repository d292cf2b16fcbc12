#include "python/guards/torch.h"
#include "python/autograd/node.h"

#include "python/tensor/dlpack.h"

#include "cuda/cuda.h"

static struct {
    PyTypeObject *tensor_type, *parameter_type, *device_type, *generator_type, *handle_type;
    const dl_exchange *exchange;
    dg_torch_words words;
    PyObject *switches, *mark_written;
    PyObject *requires_grad, *is_neg, *is_conj, *untyped_storage;
} torch;

static PyObject *connect_torch(PyObject *module, PyObject *args, PyObject *kwargs) {
    (void)module;
    PyTypeObject *tensor_type = NULL;
    PyObject *capsule = NULL;
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "$O!O!O!O!O!OO(iiii)O!:connect_torch",
            (char *[]){"tensor_type", "parameter_type", "device_type", "generator_type", "handle_type",
                       "exchange", "mark_written", "words", "switches", NULL},
            &PyType_Type, &tensor_type, &PyType_Type, &torch.parameter_type, &PyType_Type, &torch.device_type,
            &PyType_Type, &torch.generator_type, &PyType_Type, &torch.handle_type, &capsule,
            &torch.mark_written, &torch.words.pointer, &torch.words.first, &torch.words.count,
            &torch.words.data, &PyTuple_Type, &torch.switches))
        return NULL;
    const PyObject *kept = PyDict_Values(kwargs); /* for good */
    const dl_exchange *exchange = kept ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    if (!exchange || !(torch.requires_grad = PyUnicode_InternFromString("requires_grad")) ||
        !(torch.untyped_storage = PyUnicode_InternFromString("untyped_storage")) ||
        !(torch.is_conj = PyUnicode_InternFromString("is_conj")) ||
        !(torch.is_neg = PyUnicode_InternFromString("is_neg")))
        return NULL;
    if (exchange->major != 1 || !exchange->describe)
        return PyErr_Format(PyExc_ImportError, "its DLPack exchange API is not version 1.x");
    torch.exchange = exchange;
    torch.tensor_type = tensor_type;
    Py_RETURN_NONE;
}

bool dg_is_torch_tensor(PyObject *object) {
    return torch.tensor_type && PyObject_TypeCheck(object, torch.tensor_type);
}

bool dg_is_torch_value(PyObject *object) {
    return torch.tensor_type && Py_IS_TYPE(object, torch.device_type);
}

bool dg_is_torch_generator(PyObject *object) {
    return torch.tensor_type && Py_IS_TYPE(object, torch.generator_type);
}

PyTypeObject *dg_torch_hook_handle(void) {
    return torch.tensor_type ? torch.handle_type : NULL;
}

const char *dg_describe(PyObject *object, dg_memory *memory) {
    if (torch.tensor_type &&
        (Py_IS_TYPE(object, torch.parameter_type) || Py_IS_TYPE(object, torch.tensor_type))) {
        dl_tensor described;
        if (torch.exchange->describe(object, &described) == 0)
            return dg_describe_dlpack(&described, memory);
        PyErr_Clear();
        return "it is not a plain strided tensor";
    }
    if (dg_is_array(object))
        return dg_describe_array(object, memory);
    if (!dg_is_tensor(object))
        return "it is of a subclass of torch.Tensor";
    const dg_tensor *tensor = dg_tensor_of(object);
    *memory = (dg_memory){dg_tensor_data(tensor), tensor->layout, tensor->storage->backend,
                          tensor->storage->read_only};
    memory->layout.offset = 0;
    return memory->address ? NULL : "it has no data";
}

static const uintptr_t *follow(const void *words, int position) {
    return ((const uintptr_t *const *)words)[position];
}

void dg_take_fingerprint(PyObject *object, const dg_layout *layout, dg_fingerprint *fingerprint) {
    enum { INLINE_RANK = 5 }; /* beyond it, sizes and strides lie elsewhere */
    const dg_torch_words *at = &torch.words;
    const bool possible = dg_is_torch_tensor(object) && layout->rank <= INLINE_RANK && at->count > 0 &&
                          at->count <= DG_COUNT(fingerprint->words);
    if (!(fingerprint->tensor = possible ? follow(object, at->pointer) : NULL))
        return;
    fingerprint->object = object;
    memcpy(fingerprint->words, fingerprint->tensor + at->first, (size_t)at->count * sizeof(uintptr_t));
    memcpy(fingerprint->data, follow(fingerprint->words, 0) + at->data, sizeof fingerprint->data);
}

/* Each pointer is followed only once it has been found unchanged. */
static bool matches(const dg_fingerprint *fingerprint) {
    const dg_torch_words *at = &torch.words;
    return fingerprint->tensor && follow(fingerprint->object, at->pointer) == fingerprint->tensor &&
           memcmp(fingerprint->words, fingerprint->tensor + at->first,
                  (size_t)at->count * sizeof(uintptr_t)) == 0 &&
           memcmp(fingerprint->data, follow(fingerprint->words, 0) + at->data, sizeof fingerprint->data) == 0;
}

int64_t dg_matching_fingerprints(const dg_fingerprint *fingerprints, int64_t count) {
    enum { AHEAD = 6, LINE = 8 }; /* these lie all over the heap */
    int64_t i = 0;
    for (; i < count && matches(&fingerprints[i]); i++) {
        const dg_fingerprint *next = &fingerprints[dg_min(i + AHEAD, count - 1)];
        __builtin_prefetch(next->object);
        __builtin_prefetch(follow(next->words, 0));
        for (int word = 0; next->tensor && word < torch.words.first + torch.words.count + LINE; word += LINE)
            __builtin_prefetch(next->tensor + word);
    }
    return i;
}

PyObject *dg_memory_owner(PyObject *object) {
    if (dg_is_torch_tensor(object))
        return PyObject_CallMethodNoArgs(object, torch.untyped_storage);
    return dg_is_tensor(object) ? dg_view(object, &dg_tensor_of(object)->layout) : Py_NewRef(object);
}

int dg_tensor_flags(PyObject *tensor) {
    if (!dg_is_torch_tensor(tensor))
        return dg_is_tensor(tensor) && dg_requires_grad(tensor) ? DG_REQUIRES_GRAD : 0;
    /* A subclass is unreadable anyway, and its own code might raise, as an uninitialised parameter's does. */
    if (!Py_IS_TYPE(tensor, torch.parameter_type) && !Py_IS_TYPE(tensor, torch.tensor_type))
        return 0;
    PyObject *requires_grad = PyObject_GetAttr(tensor, torch.requires_grad);
    PyObject *negated = requires_grad ? PyObject_CallMethodNoArgs(tensor, torch.is_neg) : NULL;
    if (negated == Py_False)
        Py_SETREF(negated, PyObject_CallMethodNoArgs(tensor, torch.is_conj));
    const int flags =
        !negated ? -1
                 : (requires_grad == Py_True ? DG_REQUIRES_GRAD : 0) | (negated == Py_True ? DG_NEGATED : 0);
    Py_XDECREF(requires_grad);
    Py_XDECREF(negated);
    return flags;
}

PyObject *dg_torch_switches(void) {
    return torch.tensor_type ? torch.switches : NULL;
}

int dg_torch_stream(const dg_backend *device, void **stream) {
    if (torch.exchange)
        return torch.exchange->current_stream(DL_CUDA, dg_cuda_ordinal(device), stream);
    PyErr_SetString(PyExc_RuntimeError, "torch has not been loaded");
    return -1;
}

int dg_torch_mark_written(PyObject *tensors) {
    PyObject *result = PyObject_CallOneArg(torch.mark_written, tensors);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

PyMethodDef dg_torch_functions[] = {
    {"connect_torch", DG_CFUNCTION(connect_torch), METH_VARARGS | METH_KEYWORDS,
     "connect_torch($module, /, *, tensor_type, parameter_type, device_type, generator_type, handle_type, "
     "exchange, "
     "mark_written, words, switches)\n--\n\nSee csrc/python/guards/torch.h."},
    {0},
};
