/* Recording: graph/recorder.h for Python, and a watch on the calls that no dispatcher shows. */
#include "python/replay.h"

#include "cpu/cpu.h"
#include "graph/apply.h"
#include "graph/recorder.h"

typedef struct {
    PyObject_HEAD
    dg_recorder *recorder;
    int64_t num_regions;
    PyObject *on_give_up; /* (reason, message) */
    PyObject *watched;    /* a tuple of bytes: the names of C functions */
    PyObject *on_watched; /* (function), before it runs */
    PyObject *lost[3];    /* what on_give_up raised, as from PyErr_Fetch. No op can pass that on. */
    bool running;
    Py_tracefunc outer_profiler;
    PyObject *outer_profile;
} RecordingObject;

static RecordingObject *cast(PyObject *self) {
    return (RecordingObject *)self;
}

static void report_giving_up(void *context, const char *reason, const char *message) {
    PyObject *handler = cast(context)->on_give_up;
    PyObject **lost = cast(context)->lost; /* a recorder gives up only once */
    PyObject *result = handler ? PyObject_CallFunction(handler, "ss", reason, message) : Py_NewRef(Py_None);
    if (!result)
        PyErr_Fetch(&lost[0], &lost[1], &lost[2]);
    Py_XDECREF(result);
}

static PyObject *raise_lost(RecordingObject *recording) {
    PyObject *lost[3];
    memcpy(lost, recording->lost, sizeof lost);
    memset(recording->lost, 0, sizeof lost);
    PyErr_Restore(lost[0], lost[1], lost[2]);
    return NULL;
}

static dg_region *parse_regions(PyObject *list) {
    dg_region *regions = dg_zeroed(PyList_GET_SIZE(list), sizeof *regions);
    for (Py_ssize_t i = 0; regions && i < PyList_GET_SIZE(list); i++) {
        unsigned long long address = 0;
        long long bytes = 0;
        const dg_backend *device = &dg_cpu_backend;
        int stays = 0;
        if (!PyArg_Parse(PyList_GET_ITEM(list, i), "(KLO&p)", &address, &bytes, dg_parse_device_name, &device,
                         &stays)) {
            free(regions);
            return NULL;
        }
        regions[i] = (dg_region){(uintptr_t)address, bytes, device, stays};
    }
    return regions ? regions : (dg_region *)PyErr_NoMemory();
}

static PyObject *recording_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *list = NULL, *on_give_up = NULL, *watched = NULL, *on_watched = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O!OO!O",
                                     (char *[]){"regions", "on_give_up", "watched", "on_watched", NULL},
                                     &PyList_Type, &list, &on_give_up, &PyTuple_Type, &watched, &on_watched))
        return NULL;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(watched); i++)
        if (!PyBytes_AsString(PyTuple_GET_ITEM(watched, i)))
            return NULL;
    dg_region *regions = parse_regions(list);
    PyObject *self = regions ? type->tp_alloc(type, 0) : NULL;
    if (self) {
        cast(self)->num_regions = PyList_GET_SIZE(list);
        cast(self)->on_give_up = Py_NewRef(on_give_up);
        cast(self)->watched = Py_NewRef(watched);
        cast(self)->on_watched = Py_NewRef(on_watched);
        cast(self)->recorder =
            dg_recorder_new(&dg_cpu_backend, PyList_GET_SIZE(list), regions, report_giving_up, self);
        if (!cast(self)->recorder)
            Py_SETREF(self, PyErr_NoMemory());
    }
    free(regions);
    return self;
}

static int recording_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(cast(self)->on_give_up);
    Py_VISIT(cast(self)->on_watched);
    for (int i = 0; i < DG_COUNT(cast(self)->lost); i++)
        Py_VISIT(cast(self)->lost[i]);
    return 0;
}

static int recording_clear(PyObject *self) {
    dg_recorder_free(cast(self)->recorder);
    cast(self)->recorder = NULL;
    Py_CLEAR(cast(self)->on_give_up);
    Py_CLEAR(cast(self)->watched);
    Py_CLEAR(cast(self)->on_watched);
    for (int i = 0; i < DG_COUNT(cast(self)->lost); i++)
        Py_CLEAR(cast(self)->lost[i]);
    return 0;
}

/* ---- Running the target ---- */

static int watch_calls(PyObject *self, PyFrameObject *frame, int event, PyObject *function) {
    const RecordingObject *recording = cast(self);
    for (Py_ssize_t i = 0;
         event == PyTrace_C_CALL && PyCFunction_Check(function) && i < PyTuple_GET_SIZE(recording->watched);
         i++) {
        const char *name = ((PyCFunctionObject *)function)->m_ml->ml_name;
        if (strcmp(name, PyBytes_AS_STRING(PyTuple_GET_ITEM(recording->watched, i))) != 0)
            continue;
        PyObject *result = PyObject_CallOneArg(recording->on_watched, function);
        if (!result)
            return -1;
        Py_DECREF(result);
    }
    return recording->outer_profiler
               ? recording->outer_profiler(recording->outer_profile, frame, event, function)
               : 0;
}

/* One C call sets up, calls and tears down, so that not even Ctrl-C can leave the thread recording. */
static PyObject *run_method(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    RecordingObject *recording = cast(self);
    if (count < 1 || recording->running || dg_current_recorder())
        return PyErr_Format(PyExc_RuntimeError, "run: needs a function, and a thread that is not recording");
    const PyThreadState *thread = PyThreadState_Get();
    recording->running = true;
    recording->outer_profiler = thread->c_profilefunc;
    recording->outer_profile = Py_XNewRef(thread->c_profileobj);
    PyEval_SetProfile(watch_calls, self);
    dg_set_current_recorder(recording->recorder);
    PyObject *result = PyObject_Vectorcall(args[0], args + 1, (size_t)count - 1, keywords);
    dg_set_current_recorder(NULL);
    PyObject *type = NULL, *value = NULL, *traceback = NULL;
    PyErr_Fetch(&type, &value, &traceback);
    if (thread->c_profileobj == self)
        PyEval_SetProfile(recording->outer_profiler, recording->outer_profile);
    else
        dg_give_up(recording->recorder, "unsupported", "it starts or stops a profiler");
    Py_CLEAR(recording->outer_profile);
    recording->outer_profiler = NULL;
    recording->running = false;
    PyErr_Restore(type, value, traceback);
    /* Ctrl-C must reach the caller. An error only spoils the recording, so it waits for `finish`. */
    if (recording->lost[0] && !PyErr_GivenExceptionMatches(recording->lost[0], PyExc_Exception))
        Py_XSETREF(result, raise_lost(recording));
    return result;
}

static PyObject *unwatched_function(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    if (count < 1)
        return PyErr_Format(PyExc_TypeError, "unwatched: needs a function");
    PyThreadState *thread = PyThreadState_Get();
    PyThreadState_EnterTracing(thread);
    PyObject *result = PyObject_Vectorcall(args[0], args + 1, (size_t)count - 1, NULL);
    PyThreadState_LeaveTracing(thread);
    return result;
}

static PyObject *unrecorded_function(PyObject *module, PyObject *const *args, Py_ssize_t count,
                                     PyObject *keywords) {
    (void)module;
    if (count < 1)
        return PyErr_Format(PyExc_TypeError, "unrecorded: needs a function");
    dg_recorder *recorder = dg_current_recorder();
    dg_set_current_recorder(NULL);
    PyObject *result = PyObject_Vectorcall(args[0], args + 1, (size_t)count - 1, keywords);
    dg_set_current_recorder(recorder);
    return result;
}

static PyObject *give_up_function(PyObject *module, PyObject *args) {
    (void)module;
    const char *reason = NULL, *message = NULL;
    if (!PyArg_ParseTuple(args, "ss:give_up", &reason, &message))
        return NULL;
    dg_give_up(dg_current_recorder(), reason, message);
    Py_RETURN_NONE;
}

/* ---- Events ---- */

static PyObject *symbolic_method(PyObject *self, PyObject *args) {
    PyObject *shape = NULL, *strides = NULL;
    long long region = -1;
    dg_tensor tensor = {0};
    if (!PyArg_ParseTuple(args, "OOO&|L:symbolic", &shape, &strides, dg_parse_dtype, &tensor.layout.dtype,
                          &region) ||
        !dg_parse_layout("symbolic", shape, strides, &tensor.layout))
        return NULL;
    if (!dg_is_dense(&tensor.layout) || region >= cast(self)->num_regions)
        return PyErr_Format(PyExc_ValueError, "symbolic: needs dense strides and a region that exists");
    dg_error error;
    if (dg_make_symbolic(&dg_cpu_backend, &tensor, &error) != DG_OK)
        return dg_raise(&error);
    if (region >= 0)
        dg_record_stand_in(cast(self)->recorder, tensor.storage, region);
    return dg_wrap(tensor);
}

static bool parse_alike(PyObject *args, const dg_tensor **first, const dg_tensor **second) {
    PyObject *a = NULL, *b = NULL;
    if (!PyArg_ParseTuple(args, "O!O!", dg_py.tensor_type, &a, dg_py.tensor_type, &b))
        return false;
    *first = dg_tensor_of(a);
    *second = dg_tensor_of(b);
    if ((*first)->layout.dtype == (*second)->layout.dtype &&
        dg_same_shape(&(*first)->layout, &(*second)->layout))
        return true;
    return PyErr_Format(PyExc_ValueError, "expected tensors of one shape and dtype");
}

static PyObject *define_method(PyObject *self, PyObject *args) {
    const dg_tensor *tensor = NULL, *value = NULL;
    if (!parse_alike(args, &tensor, &value))
        return NULL;
    dg_record_copy(cast(self)->recorder, tensor, value, true);
    Py_RETURN_NONE;
}

static PyObject *check_method(PyObject *self, PyObject *args) {
    const dg_tensor *tensor = NULL, *seen = NULL;
    if (!parse_alike(args, &tensor, &seen))
        return NULL;
    dg_recorder *recorder = dg_current_recorder();
    dg_tensor copy;
    dg_error error;
    dg_set_current_recorder(NULL);
    const dg_status status = dg_read_on_host(seen, &copy, &error);
    dg_set_current_recorder(recorder);
    if (status != DG_OK)
        return dg_raise(&error);
    dg_record_check(cast(self)->recorder, tensor, &copy);
    dg_storage_release(copy.storage);
    Py_RETURN_NONE;
}

static PyObject *foreign_method(PyObject *self, PyObject *args) {
    long long index = 0;
    int num_inputs = 0, capturable = 0;
    PyObject *list = NULL;
    if (!PyArg_ParseTuple(args, "LiO!p:foreign", &index, &num_inputs, &PyTuple_Type, &list, &capturable))
        return NULL;
    const Py_ssize_t count = PyTuple_GET_SIZE(list);
    dg_tensor *tensors = dg_zeroed(count, sizeof *tensors);
    if (!tensors)
        return PyErr_NoMemory();
    bool valid = num_inputs >= 0 && num_inputs <= count && count <= INT_MAX;
    for (Py_ssize_t i = 0; valid && i < count; i++)
        if ((valid = dg_is_tensor(PyTuple_GET_ITEM(list, i))))
            tensors[i] = *dg_tensor_of(PyTuple_GET_ITEM(list, i));
    if (valid)
        dg_record_foreign(cast(self)->recorder, &(dg_attrs){.index = index, .capturable = capturable},
                          num_inputs, (int)count - num_inputs, tensors);
    free(tensors);
    return valid ? Py_NewRef(Py_None)
                 : PyErr_Format(PyExc_ValueError, "foreign: expected its inputs and then its results");
}

static PyObject *use_device_method(PyObject *self, PyObject *name) {
    const dg_backend *device = &dg_cpu_backend;
    if (!dg_parse_device(name, &device))
        return NULL;
    dg_record_device(cast(self)->recorder, device);
    Py_RETURN_NONE;
}

static PyObject *device_method(PyObject *self, PyObject *unused) {
    (void)unused;
    return PyUnicode_FromString(dg_recorded_device(cast(self)->recorder)->name);
}

static PyObject *rounded_to_method(PyObject *self, PyObject *object) {
    dg_dtype dtype = DG_BOOL;
    return dg_parse_dtype(object, &dtype)
               ? PyBool_FromLong(dg_recorded_precisions(cast(self)->recorder) >> dtype & 1)
               : NULL;
}

static PyObject *follow_rules_method(PyObject *self, PyObject *args) {
    int tf32 = 0, asserts = 0;
    if (!PyArg_ParseTuple(args, "pp:follow_rules", &tf32, &asserts))
        return NULL;
    dg_follow_rules(cast(self)->recorder, &(dg_attrs){.tf32 = tf32, .asserts = asserts});
    Py_RETURN_NONE;
}

static const dg_tensor *tensor_argument(PyObject *object) {
    return dg_is_tensor(object) ? dg_tensor_of(object)
                                : (dg_tensor *)PyErr_Format(PyExc_TypeError, "expected a tensor");
}

static PyObject *output_method(PyObject *self, PyObject *args) {
    long long index = 0;
    PyObject *tensor = NULL;
    int may_be_cut = 0;
    if (!PyArg_ParseTuple(args, "LO!|p:output", &index, dg_py.tensor_type, &tensor, &may_be_cut))
        return NULL;
    dg_tensor value = *dg_tensor_of(tensor);
    value.cut = may_be_cut && dg_history_of(tensor)->cut_in == dg_recorder_id(cast(self)->recorder);
    dg_record_output(cast(self)->recorder, index, &value);
    Py_RETURN_NONE;
}

static PyObject *from_literals_method(PyObject *self, PyObject *object) {
    const dg_tensor *tensor = tensor_argument(object);
    return tensor ? PyBool_FromLong(dg_is_from_literals(cast(self)->recorder, tensor)) : NULL;
}

static PyObject *literal_method(PyObject *self, PyObject *object) {
    const dg_tensor *tensor = tensor_argument(object);
    if (tensor && (!tensor->storage->data || tensor->layout.offset || !dg_is_dense(&tensor->layout)))
        return PyErr_Format(PyExc_ValueError, "literal: expected a dense tensor with data");
    if (tensor)
        dg_record_literal(cast(self)->recorder, tensor);
    return tensor ? Py_NewRef(object) : NULL;
}

static PyObject *refuse_imports_method(PyObject *self, PyObject *unused) {
    (void)unused;
    dg_refuse_imports(cast(self)->recorder);
    Py_RETURN_NONE;
}

static PyObject *place_method(PyObject *self, PyObject *object) {
    const dg_tensor *tensor = tensor_argument(object);
    if (!tensor)
        return NULL;
    int64_t offset = 0;
    const int64_t memory = dg_recorded_place(cast(self)->recorder, tensor, &offset);
    const int64_t length = tensor->storage->bytes / dg_itemsize(tensor->layout.dtype);
    return Py_BuildValue("(LLL)", (long long)memory, (long long)offset, (long long)length);
}

static PyObject *written_method(PyObject *self, PyObject *unused) {
    (void)unused;
    PyObject *flags = PyList_New(cast(self)->num_regions);
    for (int64_t i = 0; flags && i < cast(self)->num_regions; i++)
        PyList_SET_ITEM(flags, i, PyBool_FromLong(dg_region_was_written(cast(self)->recorder, i)));
    return flags;
}

static PyObject *survivors_method(PyObject *self, PyObject *unused) {
    (void)unused;
    return PyLong_FromLongLong(dg_surviving_storages(cast(self)->recorder));
}

/* ---- Gradients and traces ---- */

static bool has_region(PyObject *self, int64_t region) {
    return (region >= 0 && region < cast(self)->num_regions) ||
           PyErr_Format(PyExc_IndexError, "there is no such region");
}

static PyObject *follow_gradients_method(PyObject *self, PyObject *argument) {
    const Py_ssize_t region = PyLong_AsSsize_t(argument);
    if (PyErr_Occurred() || !has_region(self, region))
        return NULL;
    dg_follow_gradients(cast(self)->recorder, region);
    Py_RETURN_NONE;
}

static PyObject *declare_method(PyObject *self, PyObject *args) {
    long long region = 0, index = -1;
    PyObject *tensor = NULL;
    if (!PyArg_ParseTuple(args, "L|LO!:declare", &region, &index, dg_py.tensor_type, &tensor) ||
        !has_region(self, region))
        return NULL;
    if (tensor)
        dg_shape_region(cast(self)->recorder, region, index, &dg_tensor_of(tensor)->layout);
    else
        dg_freeze_region(cast(self)->recorder, region);
    Py_RETURN_NONE;
}

static PyObject *only_saved_method(PyObject *self, PyObject *tensors) {
    return dg_count_only_saved(tensors, dg_recorder_id(cast(self)->recorder));
}

static bool parse_variables(PyObject *self, PyObject *list, dg_differential *d) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); i++) {
        PyObject *tensor = NULL;
        long long region = 0, offset = 0;
        if (!PyArg_Parse(PyList_GET_ITEM(list, i), "(LO!L)", &region, dg_py.tensor_type, &tensor, &offset) ||
            !has_region(self, region))
            return false;
        dg_variable variable = {region, dg_layout_of(tensor)};
        variable.picks.offset = offset;
        if (!DG_APPEND(d->variables, variable))
            return PyErr_NoMemory();
    }
    return true;
}

/* ---- The end ---- */

/* Borrows `self` on success, and None if the recorder gave up. */
static PyObject *take_graph(PyObject *self, dg_graph *graph) {
    if (!dg_recorder_finish(cast(self)->recorder, graph))
        return cast(self)->lost[0] ? raise_lost(cast(self)) : Py_None;
    return dg_require_device(graph->backend) ? self : NULL;
}

static PyObject *finish_method(PyObject *self, PyObject *args) {
    PyObject *variables = NULL;
    const char *stable = NULL;
    Py_ssize_t count = 0;
    if (!PyArg_ParseTuple(args, "O!y#:finish", &PyList_Type, &variables, &stable, &count))
        return NULL;
    if (count != cast(self)->num_regions)
        return PyErr_Format(PyExc_ValueError, "finish: expected a flag for each region");
    dg_differential d = {0};
    dg_graph graph = {0};
    PyObject *taken = parse_variables(self, variables, &d) ? take_graph(self, &graph) : NULL;
    const dg_region *regions = dg_recorded_regions(cast(self)->recorder);
    PyObject *program = taken != self ? Py_XNewRef(taken)
                        : d.variables.count
                            ? dg_new_trainable_program(&graph, count, regions, &d, (const bool *)stable)
                            : dg_new_program(&graph, count, regions);
    dg_differential_clear(&d);
    dg_graph_clear(&graph);
    return program;
}

static PyObject *graph_method(PyObject *self, PyObject *requires_grad) {
    if (!PyBytes_Check(requires_grad))
        return PyErr_Format(PyExc_TypeError, "graph: expected bytes");
    dg_graph graph = {0};
    PyObject *taken = take_graph(self, &graph);
    PyObject *result = taken == self ? dg_new_graph(&graph, requires_grad) : Py_XNewRef(taken);
    dg_graph_clear(&graph);
    return result;
}

static PyMethodDef methods[] = {
    {"run", DG_CFUNCTION(run_method), METH_FASTCALL | METH_KEYWORDS,
     "run($self, function, /, *args, **kwargs)\n--\n\nCall the function, and record this thread meanwhile."},
    {"symbolic", symbolic_method, METH_VARARGS,
     "symbolic($self, shape, strides, dtype, region=-1, /)\n--\n\nA tensor with no data: a region's "
     "stand-in, or one yet to be defined."},
    {"define", define_method, METH_VARARGS,
     "define($self, tensor, value, /)\n--\n\nGive a new symbolic tensor its value."},
    {"check", check_method, METH_VARARGS,
     "check($self, tensor, seen, /)\n--\n\nNote what the host read from a tensor."},
    {"foreign", foreign_method, METH_VARARGS,
     "foreign($self, index, num_inputs, tensors, capturable, /)\n--\n\nAdd a foreign step, which defines the "
     "tensors "
     "after its inputs."},
    {"use_device", use_device_method, METH_O,
     "use_device($self, device, /)\n--\n\nNote the device of a tensor that a symbolic one stands for."},
    {"device", device_method, METH_NOARGS, "device($self, /)\n--\n\nThe one that its program will run on."},
    {"rounded_to", rounded_to_method, METH_O,
     "rounded_to($self, dtype, /)\n--\n\nWhether some result had no more than its precision."},
    {"follow_rules", follow_rules_method, METH_VARARGS,
     "follow_rules($self, tf32, asserts, /)\n--\n\nSet these attributes of the ops that come next."},
    {"output", output_method, METH_VARARGS,
     "output($self, index, tensor, may_be_cut=False, /)\n--\n\nMake a tensor the next output. It stands for "
     "its memory unless it may be cut."},
    {"from_literals", from_literals_method, METH_O,
     "from_literals($self, tensor, /)\n--\n\nWhether it is the same on every call."},
    {"literal", literal_method, METH_O,
     "literal($self, tensor, /)\n--\n\nTake its present values as constants, and return it."},
    {"refuse_imports", refuse_imports_method, METH_NOARGS,
     "refuse_imports($self, /)\n--\n\nGive up on any tensor made from host data."},
    {"place", place_method, METH_O,
     "place($self, tensor, /)\n--\n\nThe number of its memory (-1 if unknown), its offset there, and its "
     "storage's length."},
    {"written", written_method, METH_NOARGS,
     "written($self, /)\n--\n\nFor each region, whether it was written."},
    {"survivors", survivors_method, METH_NOARGS,
     "survivors($self, /)\n--\n\nHow many storages that it saw made, with data, are alive."},
    {"follow_gradients", follow_gradients_method, METH_O,
     "follow_gradients($self, region, /)\n--\n\nNote that gradients flow to a region."},
    {"declare", declare_method, METH_VARARGS,
     "declare($self, region, index=-1, like=None, /)\n--\n\nMake a region that input, with that tensor's "
     "shape, or else a constant."},
    {"only_saved", only_saved_method, METH_O,
     "only_saved($self, tensors, /)\n--\n\nHow many of the survivors only these tensors' histories keep "
     "alive."},
    {"finish", finish_method, METH_VARARGS,
     "finish($self, variables, stable, /)\n--\n\nThe program, or None if the recorder gave up. A variable is "
     "a region, a tensor and its offset there.\n"
     "`stable` has a byte for each region; see csrc/graph/differentiate.h."},
    {"graph", graph_method, METH_O,
     "graph($self, requires_grad, /)\n--\n\nThe graph, with a byte for each input, or None if the recorder "
     "gave up."},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_doc, "Recording(regions, on_give_up, watched, on_watched)\n--\n\n"},
    {Py_tp_new, recording_new},
    {Py_tp_dealloc, dg_collected_dealloc},
    {Py_tp_traverse, recording_traverse},
    {Py_tp_clear, recording_clear},
    {Py_tp_methods, methods},
    {0},
};

int dg_init_recording(PyObject *module) {
    static PyMethodDef functions[] = {
        {"unwatched", DG_CFUNCTION(unwatched_function), METH_FASTCALL,
         "unwatched($module, function, /, *args)\n--\n\nCall it with the watch on C functions off."},
        {"unrecorded", DG_CFUNCTION(unrecorded_function), METH_FASTCALL | METH_KEYWORDS,
         "unrecorded($module, function, /, *args, **kwargs)\n--\n\nCall it with this thread's recorder set "
         "aside."},
        {"give_up", give_up_function, METH_VARARGS,
         "give_up($module, reason, message, /)\n--\n\nMake this thread's recording, if there is one, "
         "decline."},
        {0},
    };
    static PyType_Spec spec = {"dsgraph._C.Recording", sizeof(RecordingObject), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};
    return dg_add_type(module, &spec) ? PyModule_AddFunctions(module, functions) : -1;
}
