/* Foreign steps, which are Python functions, and the graphs that Python captures around them. Both are held
 * as a pair of a function and whether it has effects. */
#include "python/replay_run.h"

#include "cuda/cuda.h"

/* ---- Steps ---- */

static PyObject *operands_of(dg_run *r, PyObject *entry, const dg_graph *graph, const dg_program_step *step,
                             char *const *addresses) {
    const Py_ssize_t extras = PyTuple_GET_SIZE(entry) - 2;
    PyObject *operands = PyTuple_New(step->num_operands + extras);
    for (Py_ssize_t i = 0; operands && i < extras; i++) {
        PyObject *object = dg_dereference(r, PyTuple_GET_ITEM(entry, 2 + i));
        if (object)
            PyTuple_SET_ITEM(operands, step->num_operands + i, Py_NewRef(object));
        else
            Py_CLEAR(operands);
    }
    for (int i = 0; operands && i < step->num_operands; i++) {
        const dg_value value = i < step->num_inputs ? dg_node_at(graph, step->node)->inputs[i]
                                                    : step->node + 1 + i - step->num_inputs;
        dg_memory memory = {addresses[i], dg_node_at(graph, value)->layout, graph->backend, false};
        memory.layout.offset = 0;
        PyObject *tensor = dg_import(&memory, dg_release_object, Py_NewRef(r->keeper));
        if (tensor)
            PyTuple_SET_ITEM(operands, i, tensor);
        else
            Py_CLEAR(operands);
    }
    return operands;
}

/* The function gets the step's inputs and results as tensors, and then the objects that its entry refers to.
 * It returns whether all was as recorded. */
static dg_status run_step(void *context, const dg_graph *graph, const dg_program_step *step,
                          char *const *addresses) {
    dg_run *r = context;
    PyEval_RestoreThread(r->thread);
    PyObject *entry = PyTuple_GetItem(r->replay->foreign, dg_node_at(graph, step->node)->attrs.index);
    PyObject *result = entry ? operands_of(r, entry, graph, step, addresses) : NULL;
    if (result) {
        r->had_effects |= PyTuple_GET_ITEM(entry, 1) == Py_True;
        Py_SETREF(result, PyObject_Call(PyTuple_GET_ITEM(entry, 0), result, NULL));
    }
    const dg_status status = !result ? DG_CALLBACK : result == Py_True ? DG_OK : DG_MISMATCH;
    Py_XDECREF(result);
    r->thread = PyEval_SaveThread();
    return status;
}

/* ---- Graphs ---- */

typedef struct {
    dg_run *run;
    dg_enqueue *enqueue;
    void *steps;
} pending;

/* `cell` is a list that holds the capsule for only as long as the capture lasts. */
static PyObject *enqueue_function(PyObject *cell, PyObject *handle) {
    const pending *p = PyCapsule_GetPointer(PyList_GetItem(cell, 0), NULL);
    void *stream = p ? PyLong_AsVoidPtr(handle) : NULL;
    if (!p || PyErr_Occurred())
        return NULL;
    dg_error error = {DG_CALLBACK, "a foreign op gave results of another shape"};
    void *outer = dg_cuda_use_stream(stream);
    p->run->thread = PyEval_SaveThread();
    const dg_status status = p->enqueue(p->steps, &error);
    PyEval_RestoreThread(p->run->thread);
    dg_cuda_use_stream(outer);
    return status == DG_OK ? Py_NewRef(Py_None) : dg_raise(&error);
}

static PyObject *call_capturer(pending *p) {
    static PyMethodDef definition = {"enqueue", enqueue_function, METH_O, NULL};
    PyObject *cell = Py_BuildValue("[N]", PyCapsule_New(p, NULL, NULL));
    PyObject *enqueue = cell ? PyCFunction_New(&definition, cell) : NULL;
    PyObject *replay = enqueue ? PyObject_CallOneArg(p->run->replay->capturer, enqueue) : NULL;
    if (cell)
        PyList_SetItem(cell, 0, Py_NewRef(Py_None));
    Py_XDECREF(enqueue);
    Py_XDECREF(cell);
    return replay;
}

/* An ordinary exception only costs the graph. Ctrl-C has to reach the caller. */
static dg_status take_exception(dg_error *error) {
    if (!PyErr_ExceptionMatches(PyExc_Exception))
        return DG_CALLBACK;
    PyObject *type = NULL, *value = NULL, *traceback = NULL;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *text = value ? PyObject_Str(value) : NULL;
    const char *message = text ? PyUnicode_AsUTF8(text) : NULL;
    PyErr_Clear();
    dg_error_set(error, DG_DEVICE, "%s: %s", ((PyTypeObject *)type)->tp_name, message ? message : "");
    Py_XDECREF(text);
    Py_XDECREF(traceback);
    Py_XDECREF(value);
    Py_DECREF(type);
    return DG_DEVICE;
}

static dg_status capture(void *context, dg_enqueue *enqueue, void *steps, dg_captured *captured,
                         dg_error *error) {
    dg_run *r = context;
    dg_cuda_guard_capture(r->program->graph.backend, true);
    PyEval_RestoreThread(r->thread);
    const bool earlier_effects = r->had_effects;
    r->had_effects = false;
    PyObject *entry = call_capturer(&(pending){r, enqueue, steps});
    Py_XSETREF(entry, entry ? PyTuple_Pack(2, entry, r->had_effects ? Py_True : Py_False) : NULL);
    r->had_effects = earlier_effects;
    *captured = (dg_captured){entry, dg_release_object};
    const dg_status status = entry ? DG_OK : take_exception(error);
    r->thread = PyEval_SaveThread();
    dg_cuda_guard_capture(r->program->graph.backend, false);
    return status;
}

static dg_status replay(void *context, void *entry) {
    dg_run *r = context;
    PyEval_RestoreThread(r->thread);
    r->had_effects |= PyTuple_GET_ITEM((PyObject *)entry, 1) == Py_True;
    PyObject *result = PyObject_CallNoArgs(PyTuple_GET_ITEM((PyObject *)entry, 0));
    const dg_status status = result ? DG_OK : DG_CALLBACK;
    Py_XDECREF(result);
    r->thread = PyEval_SaveThread();
    return status;
}

const dg_foreign_runner dg_python_foreign = {run_step, capture, replay};
