/* How each kind of Python object is keyed, guarded and followed. Every entry in the key starts with the
 * object's type, or with a small number, which is never an address. */
#include "python/guards/walk.h"

enum {
    /* The walk recurses, and has to fit a thread's small stack. */
    MOST_DEPTH = 256,
    /* Past these, checking the guards would cost more than a replay saves. */
    MOST_TOKENS = 1 << 22,
    MOST_ARRAY_BYTES = 1 << 20,
};
enum {
    TOKEN_ABSENT,
    TOKEN_SEEN,
    TOKEN_IDENTITY,
    TOKEN_UNREADABLE,
    TOKEN_VOLATILE,
    TOKEN_IN_STATE,
    TOKEN_SEALED
};

bool dg_uses_private_python;

static struct {
    PyObject *training, *co_names, *co_consts;
    PyTypeObject *deque, *partial, *namespace, *logger;
    destructor python_dealloc; /* what every class written in Python has */
} known;

#define TRY(call)       \
    do {                \
        if ((call) < 0) \
            return -1;  \
    } while (0)

static int no_memory(void) {
    PyErr_NoMemory();
    return -1;
}

static int add_size(dg_walk *walk, int64_t size) {
    if (walk->state && !DG_APPEND(walk->sizes, walk->key.count))
        return no_memory();
    return dg_add_token(walk, (uint64_t)size);
}

static int add_bytes(dg_walk *walk, const void *bytes, Py_ssize_t length) {
    const int64_t words = length / 8 + 1;
    TRY(dg_add_token(walk, (uint64_t)length));
    if (!DG_RESERVE(walk->key, words))
        return no_memory();
    walk->key.items[walk->key.count + words - 1] = 0;
    memcpy(walk->key.items + walk->key.count, bytes, (size_t)length);
    walk->key.count += words;
    return 0;
}

static int add_string(dg_walk *walk, PyObject *string) {
    TRY(dg_add_token(walk, PyUnicode_KIND(string)));
    return add_bytes(walk, PyUnicode_DATA(string), PyUnicode_GET_LENGTH(string) * PyUnicode_KIND(string));
}

/* Takes over the reference to `text`, which may be NULL. */
static int add_text(dg_walk *walk, PyObject *text) {
    const int status = text ? add_string(walk, text) : -1;
    Py_XDECREF(text);
    return status;
}

static int pin(dg_walk *walk, PyObject *object) {
    if (!DG_APPEND(walk->pinned, object))
        return no_memory();
    Py_INCREF(object);
    return 0;
}

static int add_identity(dg_walk *walk, PyObject *object) {
    TRY(pin(walk, object));
    TRY(dg_add_token(walk, TOKEN_IDENTITY));
    return dg_add_token(walk, (uintptr_t)object);
}

/* Appends a guard. On success `guard->expected` is borrowed from the walk. */
static int add_guard(dg_walk *walk, dg_guard *guard) {
    if (!DG_RESERVE(walk->guards, 1))
        return no_memory();
    TRY(dg_guard_arm(guard));
    walk->guards.items[walk->guards.count++] = *guard;
    return 0;
}

static int add_guard_if_wanted(dg_walk *walk, dg_guard_kind kind, PyObject *object) {
    return walk->guarded ? add_guard(walk, &(dg_guard){.kind = kind, .object = object}) : 0;
}

/* ---- Objects met twice ---- */

static int32_t *bucket_for(const dg_walk *walk, const PyObject *object) {
    uint64_t bucket = (uintptr_t)object * UINT64_C(0x9E3779B97F4A7C15) >> 32;
    for (;; bucket++) {
        int32_t *entry = &walk->seen.buckets[bucket & (uint64_t)(walk->seen.size - 1)];
        if (!*entry || walk->objects.items[*entry - 1] == object)
            return entry;
    }
}

/* For an object of a call: its index among the state's plus one, or 0. */
static int32_t place_in_state(const dg_walk *walk, const PyObject *object) {
    return walk->state && walk->state->seen.size ? *bucket_for(walk->state, object) : 0;
}

/* Returns 1 if the object is new and now last in `objects`, and 0 if the key now refers back to it. */
static int remember(dg_walk *walk, PyObject *object) {
    if (2 * walk->objects.count >= walk->seen.size) {
        free(walk->seen.buckets);
        walk->seen.size = dg_max(32, 4 * walk->seen.size);
        if (!(walk->seen.buckets = dg_zeroed(walk->seen.size, sizeof(int32_t))))
            return no_memory();
        for (int32_t i = 0; i < walk->objects.count; i++)
            *bucket_for(walk, walk->objects.items[i]) = i + 1;
    }
    int32_t *bucket = bucket_for(walk, object);
    if (*bucket) {
        TRY(dg_add_token(walk, TOKEN_SEEN));
        return dg_add_token(walk, (uint64_t)*bucket);
    }
    if (!DG_APPEND(walk->objects, object))
        return no_memory();
    Py_INCREF(object);
    *bucket = (int32_t)walk->objects.count;
    return 1;
}

/* ---- Tensors ---- */

static int add_layout(dg_walk *walk, const dg_memory *memory) {
    const dg_layout *layout = &memory->layout;
    TRY(dg_add_token(walk, (uintptr_t)memory->backend));
    TRY(dg_add_token(walk, (uint64_t)layout->rank << 16 | (uint64_t)layout->dtype << 8 | memory->read_only));
    for (int axis = 0; axis < layout->rank; axis++) {
        TRY(add_size(walk, layout->shape[axis]));
        TRY(add_size(walk, layout->strides[axis]));
    }
    return 0;
}

/* An instance's __dict__, if it has one. Guards its class too. */
static int walk_instance_dict(dg_walk *walk, PyObject *object) {
    dg_guard guard = {.kind = DG_GUARD_INSTANCE, .object = object};
    TRY(add_guard(walk, &guard));
    return guard.expected ? dg_walk_object(walk, guard.expected) : 0;
}

static int add_tensor(dg_walk *walk, PyObject *object, dg_found_tensor *tensor) {
    if (!DG_RESERVE(walk->tensors, 1))
        return no_memory();
    if (!(tensor->owner = dg_memory_owner(object)))
        return -1;
    walk->tensors.items[walk->tensors.count++] = *tensor;
    TRY(dg_add_token(walk, (uintptr_t)Py_TYPE(object)));
    TRY(dg_add_token(walk, walk->is_state ? (uintptr_t)tensor->memory.address : (uint64_t)tensor->flags));
    return add_layout(walk, &tensor->memory);
}

static int walk_tensor(dg_walk *walk, PyObject *object) {
    dg_found_tensor tensor = {.object = walk->objects.count - 1, .first_size = walk->sizes.count};
    TRY(tensor.flags = dg_tensor_flags(object));
    const char *problem = tensor.flags & DG_NEGATED ? "its negative or conjugate bit is set"
                                                    : dg_describe(object, &tensor.memory);
    if (walk->is_state)
        TRY(add_identity(walk, object));
    /* The state may hold what it likes, for as long as no op reads it. */
    if (problem && !walk->is_state)
        walk->problem = problem;
    TRY(problem ? dg_add_token(walk, TOKEN_UNREADABLE) : add_tensor(walk, object, &tensor));
    /* A quantised weight is of a subclass, and has plain tensors as its attributes. */
    if (problem && walk->is_state && dg_has_instance_dict(object))
        TRY(dg_walk_object(walk, (PyObject *)Py_TYPE(object)));
    return dg_has_instance_dict(object) ? walk_instance_dict(walk, object) : 0;
}

/* NumPy can read an array in the state without our knowledge, so every byte of it is guarded. */
static int walk_state_array(dg_walk *walk, PyObject *array) {
    PyObject *size = PyObject_GetAttrString(array, "nbytes");
    const Py_ssize_t bytes = size ? PyLong_AsSsize_t(size) : -1;
    Py_XDECREF(size);
    TRY(bytes);
    if (bytes > MOST_ARRAY_BYTES) {
        walk->problem =
            "it holds a NumPy array of over 1 MiB, which would have to be compared on every call; "
            "make that a tensor";
        return 0;
    }
    dg_guard guard = {.kind = DG_GUARD_ARRAY, .object = array};
    TRY(add_guard(walk, &guard));
    TRY(add_identity(walk, array));
    return add_bytes(walk, PyBytes_AS_STRING(guard.expected), PyBytes_GET_SIZE(guard.expected));
}

/* ---- Containers ---- */

/* A tuple or a list; the latter may shrink meanwhile. */
static int walk_items(dg_walk *walk, PyObject *sequence) {
    TRY(dg_add_token(walk, (uint64_t)Py_SIZE(sequence)));
    for (Py_ssize_t i = 0; i < Py_SIZE(sequence); i++)
        TRY(dg_walk_object(walk, PySequence_Fast_GET_ITEM(sequence, i)));
    return 0;
}

static int walk_iteration(dg_walk *walk, PyObject *object) {
    dg_guard guard = {.kind = DG_GUARD_ITERATION, .object = object};
    TRY(add_guard(walk, &guard));
    return walk_items(walk, guard.expected);
}

/* Sets `volatiles` to the set of the dict's keys that are volatile, if it has any. */
static int guard_dict(dg_walk *walk, PyObject *dict, PyObject **volatiles) {
    PyObject *id = walk->volatile_keys ? PyLong_FromVoidPtr(dict) : NULL;
    if (walk->volatile_keys && !id)
        return -1;
    *volatiles = id ? PyDict_GetItem(walk->volatile_keys, id) : NULL;
    Py_XDECREF(id);
    if (*volatiles && !PyFrozenSet_Check(*volatiles))
        *volatiles = NULL;
    if (!*volatiles)
        return add_guard_if_wanted(walk, PyDict_GET_SIZE(dict) ? DG_GUARD_DICT : DG_GUARD_EMPTY_DICT, dict);
    TRY(pin(walk, *volatiles));
    return add_guard(walk,
                     &(dg_guard){.kind = DG_GUARD_VOLATILE_DICT, .object = dict, .volatiles = *volatiles});
}

static int add_volatile(dg_walk *walk, PyObject *dict, PyObject *key) {
    TRY(pin(walk, key));
    return DG_APPEND(walk->volatiles, (dg_volatile_entry){dict, key}) ? dg_add_token(walk, TOKEN_VOLATILE)
                                                                      : no_memory();
}

static int walk_dict(dg_walk *walk, PyObject *dict) {
    PyObject *volatiles = NULL;
    TRY(guard_dict(walk, dict, &volatiles));
    TRY(dg_add_token(walk, (uint64_t)PyDict_GET_SIZE(dict)));
    PyObject *key = NULL;
    PyObject *value = NULL;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value);) {
        walk->training |=
            value == Py_True && PyUnicode_Check(key) && PyUnicode_Compare(key, known.training) == 0;
        Py_INCREF(value);
        const int status = dg_walk_object(walk, key) < 0    ? -1
                           : dg_is_volatile(volatiles, key) ? add_volatile(walk, dict, key)
                                                            : dg_walk_object(walk, value);
        Py_DECREF(value);
        TRY(status);
    }
    return PyODict_Check(dict) && PyDict_GET_SIZE(dict) > 1 ? walk_iteration(walk, dict) : 0;
}

static int walk_field(dg_walk *walk, PyObject *owner, PyObject **field) {
    if (walk->guarded)
        TRY(add_guard(walk, &(dg_guard){.kind = DG_GUARD_FIELD, .object = owner, .field = field}));
    return *field ? dg_walk_object(walk, *field) : dg_add_token(walk, TOKEN_ABSENT);
}

/* ---- Functions ---- */

/* A module that code reaches by a variable is left out of `objects`, since its lines show what is read. */
static int walk_variable(dg_walk *walk, PyObject *value) {
    if (!value)
        return dg_add_token(walk, TOKEN_ABSENT);
    return PyModule_Check(value) ? add_identity(walk, value) : dg_walk_object(walk, value);
}

/* Functions of other files count by identity: following them would reach whole libraries. */
static int walk_global(dg_walk *walk, PyObject *globals, PyObject *name) {
    if (walk->guarded)
        TRY(add_guard(walk, &(dg_guard){.kind = DG_GUARD_GLOBAL, .object = globals, .name = name}));
    PyObject *value = PyDict_GetItem(globals, name);
    if (value && PyFunction_Check(value) && PyFunction_GET_GLOBALS(value) != globals)
        return add_identity(walk, value);
    return walk_variable(walk, value);
}

/* Walks the globals among a code object's `names`. If its bytecode cannot be read, any of them may be one. */
static int walk_globals_among(dg_walk *walk, PyObject *code, PyObject *names, PyObject *globals) {
    const Py_ssize_t count = PyTuple_GET_SIZE(names);
    PyObject *bytecode = PyCode_GetCode((PyCodeObject *)code);
    bool *is_global = dg_zeroed(count, sizeof *is_global);
    int status = !bytecode ? -1 : is_global ? 0 : no_memory();
    const bool is_marked = status == 0 && dg_mark_globals(bytecode, count, is_global);
    for (Py_ssize_t i = 0; status == 0 && i < count; i++) {
        if (!is_marked || is_global[i])
            status = walk_global(walk, globals, PyTuple_GET_ITEM(names, i));
        if (status == 0 && walk->names)
            status = PySet_Add(walk->names, PyTuple_GET_ITEM(names, i));
    }
    free(is_global);
    Py_XDECREF(bytecode);
    return status;
}

/* Walks the globals that this code, or code nested in it, reads or assigns. */
static int walk_named_globals(dg_walk *walk, PyObject *code, PyObject *globals) {
    PyObject *names = PyObject_GetAttr(code, known.co_names);
    PyObject *constants = names ? PyObject_GetAttr(code, known.co_consts) : NULL;
    int status = constants ? walk_globals_among(walk, code, names, globals) : -1;
    for (Py_ssize_t i = 0; status == 0 && i < PyTuple_GET_SIZE(constants); i++)
        if (PyCode_Check(PyTuple_GET_ITEM(constants, i)))
            status = walk_named_globals(walk, PyTuple_GET_ITEM(constants, i), globals);
    Py_XDECREF(constants);
    Py_XDECREF(names);
    return status;
}

static int walk_part(dg_walk *walk, PyObject *object, dg_part part) {
    if (walk->guarded)
        TRY(add_guard(walk, &(dg_guard){.kind = DG_GUARD_PART, .object = object, .part = part}));
    return walk_variable(walk, dg_part_of(object, part));
}

static int walk_function(dg_walk *walk, PyObject *function) {
    PyObject *globals = PyFunction_GetGlobals(function);
    PyObject *module = PyDict_GetItemString(globals, "__name__");
    const bool has_module = module && PyUnicode_Check(module);
    /* A function at a boundary may still hold what it wraps in its dict. */
    if (has_module && dg_is_boundary_module(module)) {
        TRY(add_identity(walk, function));
        return walk_instance_dict(walk, function);
    }
    if (has_module && walk->names)
        TRY(PySet_Add(walk->names, module));
    for (dg_part part = DG_CODE; part <= DG_CLOSURE; part++)
        TRY(walk_part(walk, function, part));
    TRY(walk_instance_dict(walk, function));
    TRY(add_identity(walk, globals));
    PyObject *code = PyFunction_GetCode(function);
    TRY(pin(walk, code)); /* guards borrow its names, and another thread may have replaced it by now */
    return walk_named_globals(walk, code, globals);
}

static int walk_attributes(dg_walk *walk, PyObject *object, const char *const *names) {
    for (; *names; names++) {
        PyObject *value = PyObject_GetAttrString(object, *names);
        const int status = value ? dg_walk_object(walk, value) : -1;
        Py_XDECREF(value);
        TRY(status);
    }
    return 0;
}

/* ---- Classes and their instances ---- */

/* Guards a class by its entries and its bases. From 3.13 on, Python gives no version to one that has changed
 * a thousand times, or to its subclasses. */
static int walk_class_without_version(dg_walk *walk, PyTypeObject *type) {
    TRY(add_guard_if_wanted(walk, DG_GUARD_DICT, type->tp_dict));
    TRY(dg_add_token(walk, (uint64_t)PyDict_GET_SIZE(type->tp_dict)));
    PyObject *key = NULL, *value = NULL;
    for (Py_ssize_t position = 0; PyDict_Next(type->tp_dict, &position, &key, &value);) {
        TRY(add_identity(walk, key));
        TRY(add_identity(walk, value));
    }
    return walk_field(walk, (PyObject *)type, &type->tp_mro);
}

static int walk_class(dg_walk *walk, PyTypeObject *type) {
    TRY(add_identity(walk, (PyObject *)type));
    if (dg_class_is_fixed(type))
        return 0;
    dg_assign_class_version(type);
    /* A change to the handles' counter gives their subclasses new versions too. */
    PyTypeObject *handle = dg_torch_hook_handle();
    const uint64_t version = handle && PyType_IsSubtype(type, handle) ? 0 : dg_class_version(type);
    TRY(dg_add_token(walk, version));
    if (!version)
        return walk_class_without_version(walk, type);
    TRY(add_guard_if_wanted(walk, DG_GUARD_CLASS, (PyObject *)type));
    return walk->is_state ? dg_walk_object(walk, type->tp_bases) : 0;
}

static int walk_slots(dg_walk *walk, PyObject *object) {
    PyObject *bases = Py_TYPE(object)->tp_mro;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(bases); i++) {
        const PyTypeObject *type = (PyTypeObject *)PyTuple_GET_ITEM(bases, i);
        for (const PyMemberDef *member = type->tp_members; member && member->name; member++)
            if (member->type == T_OBJECT_EX && type->tp_dealloc == known.python_dealloc)
                TRY(walk_field(walk, object, (PyObject **)((char *)object + member->offset)));
    }
    return 0;
}

static int visit_with_walk(PyObject *object, void *walk) {
    return dg_walk_object(walk, object);
}

/* Each replay draws from the one that it is given. If the target holds it too, a recording cannot tell by
 * which way an op got it. */
static bool is_callers_generator(const dg_walk *walk, PyObject *object) {
    return walk->state && dg_is_torch_generator(object) && !place_in_state(walk, object);
}

/* The part of an object that a class written in C holds. */
static int walk_native_part(dg_walk *walk, PyObject *object, int64_t position) {
    if (PyDict_Check(object))
        return walk_dict(walk, object);
    if (PyList_Check(object))
        TRY(add_guard_if_wanted(walk, DG_GUARD_LIST, object));
    if (PyList_Check(object) || PyTuple_Check(object))
        return walk_items(walk, object);
    if (PyAnySet_Check(object) || PyObject_TypeCheck(object, known.deque))
        return walk_iteration(walk, object);
    if (PyObject_TypeCheck(object, known.partial))
        return walk_attributes(walk, object, (const char *[]){"func", "args", "keywords", NULL});
    if (Py_IS_TYPE(object, &PyDictProxy_Type)) /* the collector's hook is the one way to its mapping */
        return PyDictProxy_Type.tp_traverse(object, visit_with_walk, walk);
    if (PyCell_Check(object))
        return walk_part(walk, object, DG_CELL_CONTENTS);
    const PyTypeObject *base = Py_TYPE(object);
    while (base->tp_dealloc == known.python_dealloc && base->tp_base)
        base = base->tp_base;
    if (base == known.namespace || (base == &PyBaseObject_Type && base != Py_TYPE(object)))
        return 0;
    if (!DG_APPEND(walk->opaque, position))
        return no_memory();
    if (is_callers_generator(walk, object))
        return walk_attributes(walk, object, (const char *[]){"device", NULL});
    return add_identity(walk, object);
}

bool dg_stops_at(PyTypeObject *type) {
    return dg_is_boundary_class(type) || PyType_IsSubtype(type, known.logger);
}

bool dg_is_python_class(const PyTypeObject *type) {
    return type->tp_dealloc == known.python_dealloc;
}

static int walk_instance(dg_walk *walk, PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
    const bool builtin = !PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE);
    if (!builtin && dg_stops_at(type))
        return add_identity(walk, object);
    const int64_t position = walk->objects.count - 1;
    TRY(builtin ? dg_add_token(walk, (uintptr_t)type) : dg_walk_object(walk, (PyObject *)type));
    TRY(walk_native_part(walk, object, position));
    if (builtin && type != known.namespace)
        return 0;
    TRY(walk_instance_dict(walk, object));
    return walk_slots(walk, object);
}

/* ---- The choice among them ---- */

/* Returns 1 if the object is an immutable value and is now in the key, and 0 if it is something else. */
static int add_if_value(dg_walk *walk, PyObject *object) {
    const bool by_text = PyComplex_Check(object) || PyRange_Check(object) || dg_is_numpy_number(object) ||
                         dg_is_torch_value(object);
    if (!by_text && !PyLong_Check(object) && !PyFloat_Check(object) && !PyUnicode_Check(object) &&
        !PyBytes_Check(object))
        return 0;
    PyTypeObject *type = Py_TYPE(object);
    TRY(PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) ? add_identity(walk, (PyObject *)type)
                                                     : dg_add_token(walk, (uintptr_t)type));
    if (PyUnicode_Check(object)) {
        TRY(add_string(walk, object));
    } else if (PyBytes_Check(object)) {
        TRY(add_bytes(walk, PyBytes_AS_STRING(object), PyBytes_GET_SIZE(object)));
    } else if (PyFloat_Check(object)) {
        TRY(add_bytes(walk, &(double){PyFloat_AS_DOUBLE(object)}, sizeof(double)));
    } else if (PyLong_Check(object)) {
        int overflow = 0;
        const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
        TRY(PyLong_CheckExact(object) && !overflow ? add_size(walk, value)
                                                   : dg_add_token(walk, (uint64_t)value));
        TRY(overflow ? add_text(walk, PyNumber_ToBase(object, 16)) : dg_add_token(walk, TOKEN_ABSENT));
    } else {
        TRY(add_text(walk, PyObject_Repr(object)));
    }
    return 1;
}

static int add_sealed(dg_walk *walk, PyObject *object) {
    if (!DG_APPEND(walk->sealed, walk->objects.count - 1))
        return no_memory();
    TRY(dg_add_token(walk, TOKEN_SEALED));
    TRY(dg_add_token(walk, (uintptr_t)Py_TYPE(object)));
    return dg_add_token(walk, (uintptr_t)dg_sealed_type_of(object));
}

static int walk_any(dg_walk *walk, PyObject *object) {
    if (object == Py_None || object == Py_Ellipsis)
        return dg_add_token(walk, (uintptr_t)object);
    const bool is_tensor = dg_is_torch_tensor(object) || dg_is_tensor(object);
    const int was_value = is_tensor ? 0 : add_if_value(walk, object);
    if (was_value < 0 || (was_value && !dg_has_instance_dict(object)))
        return was_value < 0 ? -1 : 0;
    if (PyCode_Check(object))
        return add_identity(walk, object);
    /* These are immutable, and whether two of them are one object is an accident. */
    if (PyTuple_CheckExact(object) || PySlice_Check(object) || PyMethod_Check(object)) {
        TRY(dg_add_token(walk, (uintptr_t)Py_TYPE(object)));
        if (PyTuple_CheckExact(object))
            return walk_items(walk, object);
        return walk_attributes(walk, object,
                               PySlice_Check(object) ? (const char *[]){"start", "stop", "step", NULL}
                                                     : (const char *[]){"__func__", "__self__", NULL});
    }
    const int is_new = remember(walk, object);
    if (is_new <= 0)
        return is_new;
    /* A write through the argument then shows in the state. Tensors are keyed by how they overlap it. */
    if (!is_tensor && place_in_state(walk, object)) {
        TRY(dg_add_token(walk, TOKEN_IN_STATE));
        TRY(dg_add_token(walk, (uint64_t)place_in_state(walk, object)));
    }
    if (walk->state && !place_in_state(walk, object) && dg_sealed_type_of(object))
        return add_sealed(walk, object);
    if (PyModule_Check(object))
        return add_identity(walk, object);
    if (was_value)
        return walk_instance_dict(walk, object);
    if (is_tensor || dg_is_array(object))
        return is_tensor || !walk->is_state ? walk_tensor(walk, object) : walk_state_array(walk, object);
    if (PyType_Check(object))
        return walk_class(walk, (PyTypeObject *)object);
    if (PyFunction_Check(object))
        return walk_function(walk, object);
    if (!Py_IS_TYPE(object, dg_py.graphed_type))
        return walk_instance(walk, object);
    TRY(dg_add_token(walk, (uintptr_t)dg_py.graphed_type));
    TRY(dg_walk_object(walk, ((dg_wrapped *)object)->method));
    return dg_walk_object(walk, ((dg_wrapped *)object)->target);
}

typedef struct dg_open_container {
    const PyObject *object;
    const struct dg_open_container *outer;
} open_container;

/* Objects may well refer to their owners, but a list or dict that holds itself is no model's argument. */
static int walk_noting_cycles(dg_walk *walk, PyObject *object) {
    const open_container own = {object, walk->open};
    const bool is_container =
        PyList_CheckExact(object) || PyDict_CheckExact(object) || PyTuple_CheckExact(object);
    for (const open_container *open = walk->open; is_container && open; open = open->outer)
        if (open->object == object)
            walk->problem = "it contains itself";
    walk->open = is_container ? &own : NULL;
    const int status = walk_any(walk, object);
    walk->open = own.outer;
    return status;
}

int dg_walk_object(dg_walk *walk, PyObject *object) {
    if (walk->depth == MOST_DEPTH)
        walk->problem = "it is nested more than 256 deep";
    if (walk->key.count > (walk->most_tokens ? walk->most_tokens : MOST_TOKENS))
        walk->problem = "it holds more than about a million Python values";
    if (walk->problem)
        return 0;
    walk->depth++;
    Py_INCREF(object); /* its container may let go of it while Python code runs */
    const int status = walk->is_state ? walk_any(walk, object) : walk_noting_cycles(walk, object);
    Py_DECREF(object);
    walk->depth--;
    return status;
}

static PyTypeObject *import_type(const char *module, const char *name) {
    PyObject *found = PyImport_ImportModule(module);
    Py_XSETREF(found, found ? PyObject_GetAttrString(found, name) : NULL);
    return (PyTypeObject *)found;
}

int dg_init_walk(PyObject *module) {
    const char *plain = getenv("DSGRAPH_PLAIN_PYTHON");
    dg_uses_private_python = DG_TESTED_PYTHON && !(plain && strcmp(plain, "1") == 0);
    const PyTypeObject *python_class = import_type("abc", "ABC");
    const bool ready = python_class && (known.deque = import_type("collections", "deque")) &&
                       (known.partial = import_type("functools", "partial")) &&
                       (known.namespace = import_type("types", "SimpleNamespace")) &&
                       (known.logger = import_type("logging", "Logger")) &&
                       (known.training = PyUnicode_InternFromString("training")) &&
                       (known.co_names = PyUnicode_InternFromString("co_names")) &&
                       (known.co_consts = PyUnicode_InternFromString("co_consts"));
    known.python_dealloc = ready ? python_class->tp_dealloc : NULL;
    return ready ? PyModule_AddObjectRef(module, "USES_PRIVATE_PYTHON",
                                         dg_uses_private_python ? Py_True : Py_False)
                 : -1;
}
