/* One replay: bind the inputs, get the outputs, lease an arena, run with the GIL released, rebuild the
 * result. */
#include "python/replay.h"

#include "python/torch.h"

typedef struct {
    const ReplayObject *replay;
    const dg_replay_call *call;
    const dg_program *program;
    PyObject *made;   /* a list: the result of each of the replay's calls so far */
    PyObject *arena;  /* a Tensor of bytes */
    PyObject *keeper; /* a list that owns all the memory that the run touches; made when first needed */
    char **inputs;
    char **outputs; /* behind `inputs`; NULL, until the arena is known, for one that goes to its anchor */
    PyThreadState *thread;
    bool had_effects;
} run;

/* ---- Rebuilding the result ---- */

/* Borrowed. */
static PyObject *dereference(const run *r, PyObject *reference) {
    const Py_ssize_t code = PyLong_AsSsize_t(reference);
    const Py_ssize_t index = code >> 2;
    if (code < 0 || (code & 3) == DG_REF_CONSTANT)
        return PyTuple_GetItem(r->replay->constants, index);
    if ((code & 3) == DG_REF_CALL)
        return PyList_GetItem(r->made, index);
    const dg_walk *walk = (code & 3) == DG_REF_STATE ? r->call->state : r->call->arguments;
    return index < walk->objects.count ? walk->objects.items[index]
                                       : PyErr_Format(PyExc_IndexError, "a stray reference");
}

/* Makes the replay's calls until `made` has `count` results. */
static bool make_calls(run *r, Py_ssize_t count) {
    for (Py_ssize_t i = PyList_GET_SIZE(r->made); i < count; i++) {
        PyObject *call = PyTuple_GET_ITEM(r->replay->calls, i);
        PyObject *value = PyTuple_New(PyTuple_GET_SIZE(call) - 1);
        for (Py_ssize_t j = 0; value && j < PyTuple_GET_SIZE(value); j++) {
            PyObject *argument = dereference(r, PyTuple_GET_ITEM(call, j + 1));
            if (argument)
                PyTuple_SET_ITEM(value, j, Py_NewRef(argument));
            else
                Py_CLEAR(value);
        }
        if (value && PyTuple_GET_ITEM(call, 0) != Py_None)
            Py_SETREF(value, PyObject_Call(PyTuple_GET_ITEM(call, 0), value, NULL));
        const bool added = value && PyList_Append(r->made, value) == 0;
        Py_XDECREF(value);
        if (!added)
            return false;
    }
    return true;
}

/* ---- Binding ---- */

static bool bind_inputs(run *r) {
    for (int64_t i = 0; i < r->replay->program->num_inputs; i++) {
        const dg_input_source *source = &r->replay->sources[i];
        const dg_walk *walk = source->in_state ? r->call->state : r->call->arguments;
        if (source->tensor < 0 || source->tensor >= walk->tensors.count)
            return PyErr_Format(PyExc_IndexError, "a stray input");
        r->inputs[i] = walk->tensors.items[source->tensor].memory.address;
    }
    return true;
}

/* Borrowed. */
static PyObject *destination(const ReplayObject *replay, PyObject *out, int64_t index) {
    return replay->flat == 1 ? out : PySequence_Fast_GET_ITEM(out, index);
}

static bool can_receive(PyObject *tensor, const dg_layout *layout, dg_memory *memory) {
    if (dg_describe(tensor, memory))
        return false;
    return !memory->read_only && memory->layout.dtype == layout->dtype &&
           dg_same_shape(&memory->layout, layout) && !dg_may_repeat(&memory->layout);
}

bool dg_replay_fits(const ReplayObject *replay, PyObject *out) {
    const dg_program *program = &replay->program->program;
    if (!replay->flat ||
        (replay->flat == 2 && !(PyTuple_Check(out) && PyTuple_GET_SIZE(out) == program->outputs.count)))
        return false;
    for (int64_t i = 0; i < program->outputs.count; i++) {
        PyObject *tensor = destination(replay, out, i);
        dg_memory memory;
        if (!can_receive(tensor, &program->outputs.items[i].layout, &memory) ||
            (dg_is_torch_tensor(tensor) && (dg_torch_flags(tensor) & DG_NEGATED))) {
            PyErr_Clear();
            return false;
        }
    }
    return true;
}

/* A caller's tensor takes the output directly only if it lies the same way and nothing else lies there. */
static bool can_write_directly(const run *r, int64_t index, const dg_memory *memory) {
    enum { MOST_COMPARED = 32 };
    if (!dg_same_strides(&memory->layout, &r->program->outputs.items[index].layout) ||
        r->program->outputs.count > MOST_COMPARED || dg_walk_overlaps(r->call->state, memory) ||
        dg_walk_overlaps(r->call->arguments, memory))
        return false;
    for (int64_t i = 0; i < index; i++) {
        const uintptr_t other = (uintptr_t)r->outputs[i];
        const uintptr_t own = (uintptr_t)memory->address;
        if (other && other < own + (uintptr_t)dg_bytes(&memory->layout) &&
            own < other + (uintptr_t)dg_bytes(&r->program->outputs.items[i].layout))
            return false;
    }
    return true;
}

/* A foreign step's operands can outlive the run, in a traceback. The caller's tensors can be rebound during
 * it. */
static bool keep(run *r, PyObject *owner) {
    if (!r->keeper) {
        r->keeper = Py_BuildValue("[OOO]", r->replay, r->call->keep_state, r->made);
        for (int64_t i = 0; r->keeper && i < r->call->arguments->tensors.count; i++)
            if (PyList_Append(r->keeper, r->call->arguments->tensors.items[i].owner) < 0)
                Py_CLEAR(r->keeper);
    }
    return r->keeper && PyList_Append(r->keeper, owner) == 0;
}

/* Afterwards `made` holds the outputs, or the caller's tensors in their place. */
static bool bind_outputs(run *r) {
    const int64_t count = r->program->outputs.count;
    for (int64_t i = 0; r->call->out && i < count; i++)
        if (PyList_Append(r->made, destination(r->replay, r->call->out, i)) < 0)
            return false;
    if (!make_calls(r, count))
        return false;
    for (int64_t i = 0; i < count; i++) {
        const dg_layout *layout = &r->program->outputs.items[i].layout;
        dg_memory memory;
        if (!can_receive(PyList_GET_ITEM(r->made, i), layout, &memory) ||
            (!r->call->out && !dg_same_strides(&memory.layout, layout)))
            return PyErr_Format(PyExc_RuntimeError, "an output was not allocated as the program expects");
        PyObject *owner = r->call->out ? dg_memory_owner(PyList_GET_ITEM(r->made, i)) : NULL;
        const bool safe = !r->call->out || (owner && keep(r, owner));
        Py_XDECREF(owner);
        if (!safe)
            return false;
        r->outputs[i] = !r->call->out || can_write_directly(r, i, &memory) ? memory.address : NULL;
    }
    return true;
}

/* The GIL makes taking an arena from the list atomic. One that is too small is replaced, never moved. */
static bool lease_arena(run *r) {
    int64_t bytes = r->program->arena_bytes;
    for (int64_t i = 0; i < r->program->outputs.count; i++)
        bytes = r->outputs[i] ? bytes : r->program->anchored_bytes;
    PyObject *idle = r->call->arenas;
    const Py_ssize_t count = PyList_GET_SIZE(idle);
    r->arena = count ? Py_NewRef(PyList_GET_ITEM(idle, count - 1)) : NULL;
    if (r->arena && PyList_SetSlice(idle, count - 1, count, NULL) < 0)
        return false;
    if (!r->arena || !dg_is_tensor(r->arena) || dg_tensor_of(r->arena)->storage->bytes < bytes) {
        Py_CLEAR(r->arena);
        dg_tensor arena = {.layout = dg_flat(DG_UINT8, bytes)};
        dg_error error;
        r->arena = dg_allocate(r->program->graph.backend, &arena, &error) == DG_OK ? dg_wrap(arena)
                                                                                   : dg_raise(&error);
    }
    for (int64_t i = 0; r->arena && i < r->program->outputs.count; i++)
        if (!r->outputs[i])
            r->outputs[i] = dg_tensor_of(r->arena)->storage->data + r->program->outputs.items[i].anchor;
    return r->arena && (!r->program->num_foreign || keep(r, r->arena));
}

/* ---- Running ---- */

static PyObject *foreign_operands(run *r, const dg_graph *graph, const dg_program_step *step,
                                  char *const *addresses) {

    PyObject *operands = PyTuple_New(step->num_operands);
    for (int i = 0; operands && i < step->num_operands; i++) {
        const dg_value value = i < step->num_inputs ? dg_node_at(graph, step->node)->inputs[i]
                                                    : step->node + 1 + i - step->num_inputs;
        dg_memory memory = {addresses[i], dg_node_at(graph, value)->layout, false};
        memory.layout.offset = 0;
        PyObject *tensor = dg_import(&memory, dg_release_object, Py_NewRef(r->keeper));
        if (tensor)
            PyTuple_SET_ITEM(operands, i, tensor);
        else
            Py_CLEAR(operands);
    }
    return operands;
}

/* The function gets the step's inputs and results as tensors, and returns whether all was as recorded. */
static dg_status run_foreign(void *context, const dg_graph *graph, const dg_program_step *step,
                             char *const *addresses) {
    run *r = context;
    PyEval_RestoreThread(r->thread);
    PyObject *entry = PyTuple_GetItem(r->replay->foreign, dg_node_at(graph, step->node)->attrs.index);
    PyObject *result = entry ? foreign_operands(r, graph, step, addresses) : NULL;
    if (result) {
        r->had_effects |= PyTuple_GET_ITEM(entry, 1) == Py_True;
        Py_SETREF(result, PyObject_Call(PyTuple_GET_ITEM(entry, 0), result, NULL));
    }
    const dg_status status = !result ? DG_CALLBACK : result == Py_True ? DG_OK : DG_MISMATCH;
    Py_XDECREF(result);
    r->thread = PyEval_SaveThread();
    return status;
}

static dg_status run_program(run *r) {
    const dg_binding binding = {r->inputs, r->outputs, dg_tensor_of(r->arena)->storage->data, run_foreign, r};
    dg_error error = {DG_CALLBACK,
                      "a foreign op gave results of another shape than it did when it was recorded"};
    r->thread = PyEval_SaveThread();
    const dg_status status = dg_program_run(r->program, &binding, &error);
    PyEval_RestoreThread(r->thread);
    if (status != DG_OK && (status != DG_MISMATCH || r->had_effects))
        dg_raise(&error);
    return status;
}

/* Brings the outputs that went to their anchors to the caller's tensors. */
static bool deliver(const run *r) {
    for (int64_t i = 0; i < r->program->outputs.count; i++) {
        PyObject *tensor = PyList_GET_ITEM(r->made, i);
        const dg_layout *layout = &r->program->outputs.items[i].layout;
        dg_memory memory;
        if (!can_receive(tensor, layout, &memory))
            return PyErr_Format(PyExc_RuntimeError, "call_into: a destination changed during the call");
        if (memory.address != r->outputs[i]) {
            dg_storage from = {.data = r->outputs[i], .backend = r->program->graph.backend};
            dg_storage to = {.data = memory.address, .backend = from.backend};
            dg_layout source = *layout;
            source.offset = 0;
            dg_error error;
            if (dg_run_op(DG_OP_CAST, &(dg_attrs){.dtype = source.dtype}, 1, &(dg_tensor){&from, source},
                          &(dg_tensor){&to, memory.layout}, &error) != DG_OK)
                return dg_raise(&error);
        }
        PyObject *written = dg_is_torch_tensor(tensor) ? PyTuple_Pack(1, tensor) : Py_NewRef(Py_None);
        const bool marked = written == Py_None || (written && dg_torch_mark_written(written) == 0);
        Py_XDECREF(written);
        if (!marked)
            return false;
    }
    return true;
}

/* With an exception set, after a failure that left the caller's memory as it was. */
static dg_outcome after_failure(const run *r, bool outputs_only) {
    if (outputs_only || r->had_effects || !PyErr_ExceptionMatches(PyExc_Exception))
        return DG_RAISED;
    PyErr_Clear();
    return DG_RUN_EAGERLY;
}

static dg_outcome run_and_rebuild(run *r, bool outputs_only, PyObject **result) {
    if (!bind_inputs(r) || !bind_outputs(r) || !lease_arena(r) || run_program(r) != DG_OK)
        return PyErr_Occurred() ? after_failure(r, outputs_only) : DG_MISMATCHED;
    if (outputs_only)
        *result = Py_NewRef(r->made);
    else if ((!r->call->out || deliver(r)) && make_calls(r, PyTuple_GET_SIZE(r->replay->calls)))
        *result = r->call->out
                      ? Py_NewRef(r->call->out)
                      : PySequence_GetItem(PyList_GET_ITEM(r->made, PyList_GET_SIZE(r->made) - 1), 0);
    return *result ? DG_REPLAYED : DG_RAISED;
}

dg_outcome dg_replay(const ReplayObject *replay, const dg_replay_call *call, bool outputs_only,
                     PyObject **result) {
    run r = {.replay = replay, .call = call, .program = &replay->program->program, .made = PyList_New(0)};
    r.inputs =
        PyMem_Calloc((size_t)(replay->program->num_inputs + r.program->outputs.count + 1), sizeof(char *));
    dg_outcome outcome = DG_RAISED;
    *result = NULL;
    if (r.made && r.inputs) {
        r.outputs = r.inputs + replay->program->num_inputs;
        outcome = run_and_rebuild(&r, outputs_only, result);
    } else {
        PyErr_NoMemory();
    }
    /* After an exception the arena is dropped, since a traceback may still show it. */
    if (r.arena && outcome != DG_RAISED && PyList_Append(call->arenas, r.arena) < 0)
        PyErr_Clear();
    Py_XDECREF(r.arena);
    Py_XDECREF(r.keeper);
    Py_XDECREF(r.made);
    PyMem_Free(r.inputs);
    return outcome;
}
