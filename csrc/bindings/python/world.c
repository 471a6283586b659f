#include "bindings/python/world.h"

#include <stdlib.h>

#include "api/connect.h"
#include "bindings/python/link.h"
#include "bindings/python/work.h"
#include "watching/reporter.h"

static struct jaccl_py_world *as_world(PyObject *self) {
    return (struct jaccl_py_world *)self;
}

static PyObject *world_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"rank", "size",           "transport", "links", "timeout",
                            "spin", "oversubscribed", "network",   NULL};
    struct jaccl_settings settings = {0};
    unsigned transport = 0;
    Py_ssize_t cells = 0;
    Py_ssize_t network_cells = 0;
    double timeout = 0;
    double spin = 0;
    int oversubscribed = 0;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "IIIy#d|$dpy#", names, &settings.rank,
                                     &settings.size, &transport, &settings.links, &cells, &timeout,
                                     &spin, &oversubscribed, &settings.network, &network_cells)) {
        return NULL;
    }
    settings.network = network_cells != 0 ? settings.network : NULL;
    if ((size_t)cells != (size_t)settings.size * settings.size ||
        (network_cells != 0 && network_cells != cells)) {
        return PyErr_Format(PyExc_ValueError, "links must have %u rows of %u", settings.size,
                            settings.size);
    }
    settings.transport = (enum jaccl_transport)transport;
    settings.timeout_ns = jaccl_py_seconds_to_ns(timeout);
    settings.spin_ns = jaccl_py_seconds_to_ns(spin);
    settings.oversubscribed = oversubscribed;
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self == NULL) {
        return NULL;
    }
    struct jaccl_error error;
    as_world(self)->state = PyType_GetModuleState(type);
    as_world(self)->world = jaccl_world_create(&settings, &error);
    if (as_world(self)->world == NULL) {
        Py_DECREF(self);
        return jaccl_py_raise_error(&error);
    }
    return self;
}

// The fields of `struct jaccl_tuning` that tests and benchmarks can change by name.
#define TUNING_FIELDS(X) X(chunk_bytes) X(budget_bytes) X(lag) X(wire_bytes) X(choice)
#define COST_FIELDS(X) X(hop_ns) X(block_ns) X(message_ns) X(frame_ns) X(copy_ns) X(wake_ns)

// Stores a field's value in `fields`, after taking a new one from `changes` if that has one.
static bool tune_field(PyObject *fields, PyObject *changes, const char *name, size_t *value) {
    PyObject *change = changes == NULL ? NULL : PyDict_GetItemString(changes, name);
    PyObject *number = change != NULL ? PyNumber_Index(change) : PyLong_FromSize_t(*value);
    if (number != NULL && PyDict_SetItemString(fields, name, number) == 0) {
        *value = PyLong_AsSize_t(number);
    }
    Py_XDECREF(number);
    return !PyErr_Occurred();
}

static PyObject *world_tune(PyObject *self, PyObject *arguments, PyObject *changes) {
    PyObject *fields = PyArg_ParseTuple(arguments, ":tune") ? PyDict_New() : NULL;
    struct jaccl_tuning tuning = jaccl_world_tuning(as_world(self)->world);
    bool well = fields != NULL;
    size_t value = 0;
#define TUNE_IN(owner, field)                                                                      \
    value = (owner).field;                                                                         \
    well = well && tune_field(fields, changes, #field, &value);                                    \
    (owner).field = (__typeof__((owner).field))value;
#define TUNE(field) TUNE_IN(tuning, field)
#define TUNE_COST(field) TUNE_IN(tuning.costs, field)
    TUNING_FIELDS(TUNE)
    COST_FIELDS(TUNE_COST)
    if (well && changes != NULL) {
        Py_ssize_t known = PyDict_Size(fields);
        struct jaccl_error error;
        if (PyDict_Update(fields, changes) == 0 && PyDict_Size(fields) > known) {
            PyErr_Format(PyExc_TypeError, "%R names a field that no tuning has", changes);
        } else if (!PyErr_Occurred() && !jaccl_world_tune(as_world(self)->world, &tuning, &error)) {
            jaccl_py_raise_error(&error);
        }
    }
    if (PyErr_Occurred()) {
        Py_CLEAR(fields);
    }
    return fields;
}

static PyObject *world_add_link(PyObject *self, PyObject *arguments) {
    unsigned wire = 0;
    PyObject *object = NULL;
    if (!PyArg_ParseTuple(arguments, "IO", &wire, &object)) {
        return NULL;
    }
    struct jaccl_link *link = jaccl_py_link_unwrap(PyType_GetModule(Py_TYPE(self)), object);
    if (link == NULL) {
        return NULL;
    }
    struct jaccl_error error;
    if (!jaccl_world_add_link(as_world(self)->world, wire, link, &error)) {
        return jaccl_py_raise_error(&error);
    }
    jaccl_py_link_disown(object);
    Py_RETURN_NONE;
}

static PyObject *world_start(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    struct jaccl_error error;
    if (!jaccl_world_start(as_world(self)->world, &error)) {
        return jaccl_py_raise_error(&error);
    }
    Py_RETURN_NONE;
}

static PyObject *world_rank(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    return PyLong_FromUnsignedLong(jaccl_world_rank(as_world(self)->world));
}

static PyObject *world_abort(PyObject *self, PyObject *argument) {
    const char *message = PyBytes_AsString(argument);
    if (message == NULL) {
        return NULL;
    }
    jaccl_world_abort(as_world(self)->world, message);
    Py_RETURN_NONE;
}

static PyObject *world_leave(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    jaccl_world_leave(as_world(self)->world);
    Py_RETURN_NONE;
}

static PyObject *world_released(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    bool released = jaccl_world_has_closed(as_world(self)->world);
    if (released && jaccl_py_works_sweep(as_world(self)) < 0) {
        return NULL;
    }
    return PyBool_FromLong(released);
}

static PyObject *world_after_fork(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    jaccl_world_after_fork(as_world(self)->world);
    Py_RETURN_NONE;
}

static PyObject *world_inherited(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    return PyBool_FromLong(jaccl_world_is_inherited(as_world(self)->world, NULL));
}

static PyObject *world_failure(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    struct jaccl_error error;
    if (!jaccl_world_has_failed(as_world(self)->world, &error)) {
        Py_RETURN_NONE;
    }
    return PyBytes_FromString(error.text);
}

static PyObject *world_silent_ranks(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    struct jaccl_error error;
    bool failed = jaccl_world_has_failed(as_world(self)->world, &error);
    return PyLong_FromUnsignedLongLong(failed ? error.silent : 0);
}

static PyObject *world_check(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    struct jaccl_error error;
    return jaccl_world_has_failed(as_world(self)->world, &error) ? jaccl_py_raise_error(&error)
                                                                 : Py_NewRef(Py_None);
}

static PyObject *world_failure_shown(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    return PyBool_FromLong(jaccl_world_failure_was_shown(as_world(self)->world));
}

static PyObject *world_status(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    struct jaccl_error error;
    if (jaccl_world_is_inherited(as_world(self)->world, &error)) {
        return jaccl_py_raise_error(&error);
    }
    char *text = jaccl_describe_world(as_world(self)->world);
    PyObject *status = text != NULL ? PyBytes_FromString(text) : PyErr_NoMemory();
    free(text);
    return status;
}

static PyObject *world_failure_owed(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    return PyBool_FromLong(jaccl_world_failure_is_owed(as_world(self)->world));
}

static PyObject *world_take_notice(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    struct jaccl_notice notice;
    PyThreadState *thread = PyEval_SaveThread();
    bool found = jaccl_world_take_notice(as_world(self)->world, &notice);
    PyEval_RestoreThread(thread);
    if (!found) {
        Py_RETURN_NONE;
    }
    return Py_BuildValue("Oy", notice.is_warning ? Py_True : Py_False, notice.text);
}

static void world_dealloc(PyObject *self) {
    if (as_world(self)->world != NULL) {
        jaccl_world_release(as_world(self)->world);
    }
    jaccl_py_free(self);
}

bool jaccl_py_world_check(PyObject *object) {
    return PyType_GetSlot(Py_TYPE(object), Py_tp_dealloc) == (void *)world_dealloc;
}

static PyMethodDef world_methods[] = {
    {"failure_owed", world_failure_owed, METH_NOARGS, "Tell whether closing must raise."},
    {"take_notice", world_take_notice, METH_NOARGS,
     "Wait for (is_warning, text), or give None once the world has closed."},
    {"tune", JACCL_PY_METHOD(world_tune), METH_VARARGS | METH_KEYWORDS,
     "Change the named fields of the tuning, and give all of them."},
    {"add_link", world_add_link, METH_VARARGS, "Take a link over, before starting."},
    {"start", world_start, METH_NOARGS, "Start the threads."},
    {"rank", world_rank, METH_NOARGS, "Give this process's world rank."},
    {"abort", world_abort, METH_O, "Fail the world on every rank."},
    {"leave", world_leave, METH_NOARGS, "Start to close, without blocking."},
    {"released", world_released, METH_NOARGS, "Tell whether closing has finished."},
    {"after_fork", world_after_fork, METH_NOARGS, "Drop a forked child's copies of the sockets."},
    {"inherited", world_inherited, METH_NOARGS, "Tell whether this is a forked child's copy."},
    {"failure", world_failure, METH_NOARGS, "Give the first failure's message, if any."},
    {"silent_ranks", world_silent_ranks, METH_NOARGS, "Give a mask of the ranks found frozen."},
    {"check", world_check, METH_NOARGS, "Raise the first failure, if any."},
    {"failure_shown", world_failure_shown, METH_NOARGS, "Tell whether the program knows of it."},
    {"status", world_status, METH_NOARGS, "Give the status as JSON."},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot world_slots[] = {
    {Py_tp_doc, "A process's links, threads and failure state."},
    {Py_tp_new, world_new},
    {Py_tp_methods, world_methods},
    {Py_tp_dealloc, world_dealloc},
    {0, NULL},
};

PyType_Spec jaccl_py_world_spec = {
    .name = "jaccl._native.World",
    .basicsize = sizeof(struct jaccl_py_world),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
    .slots = world_slots,
};
