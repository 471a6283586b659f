#include "bindings/python/link.h"

#include "base/platform.h"
#include "links/timing.h"

struct link_object {
    PyObject ob_base;
    struct jaccl_link *link;
};

static struct jaccl_link *open_link(PyObject *self) {
    struct jaccl_link *link = ((struct link_object *)self)->link;
    if (link == NULL) {
        PyErr_SetString(PyExc_ValueError, "the link is closed");
    }
    return link;
}

static PyTypeObject *link_type(PyObject *module) {
    struct jaccl_py_state *state = PyModule_GetState(module);
    return (PyTypeObject *)state->objects[JACCL_PY_LINK_TYPE];
}

PyObject *jaccl_py_link_wrap(PyObject *module, struct jaccl_link *link) {
    PyObject *self = PyType_GenericAlloc(link_type(module), 0);
    if (self == NULL) {
        link->operations->close(link);
        return NULL;
    }
    ((struct link_object *)self)->link = link;
    return self;
}

struct jaccl_link *jaccl_py_link_unwrap(PyObject *module, PyObject *object) {
    if (!Py_IS_TYPE(object, link_type(module))) {
        PyErr_SetString(PyExc_TypeError, "expected a Link");
        return NULL;
    }
    return open_link(object);
}

void jaccl_py_link_disown(PyObject *object) {
    ((struct link_object *)object)->link = NULL;
}

static PyObject *link_try_send(PyObject *self, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"payload", "urgent", NULL};
    const char *payload = NULL;
    Py_ssize_t length = 0;
    int urgent = 0;
    struct jaccl_link *link = open_link(self);
    if (link == NULL || !PyArg_ParseTupleAndKeywords(arguments, keywords, "y#|p", names, &payload,
                                                     &length, &urgent)) {
        return NULL;
    }
    int limit = urgent ? JACCL_MAX_URGENT_BYTES : JACCL_MAX_PAYLOAD_BYTES;
    if (length > limit) {
        return PyErr_Format(PyExc_ValueError, "this frame can carry at most %d bytes", limit);
    }
    if (link->operations->reserve(link, (uint32_t)length, urgent) == NULL) {
        if (link->failure.status != JACCL_OK) {
            return jaccl_py_raise(&link->failure);
        }
        Py_RETURN_FALSE;
    }
    link->operations->commit(link, &(struct jaccl_header){.length = (uint32_t)length}, payload);
    Py_RETURN_TRUE;
}

static PyObject *link_try_receive(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    struct jaccl_link *link = open_link(self);
    if (link == NULL) {
        return NULL;
    }
    struct jaccl_header header;
    const void *payload = link->operations->peek(link, &header);
    if (payload == NULL) {
        if (link->failure.status != JACCL_OK) {
            return jaccl_py_raise(&link->failure);
        }
        Py_RETURN_NONE;
    }
    PyObject *bytes = PyBytes_FromStringAndSize(payload, header.length);
    if (bytes != NULL) {
        link->operations->release(link);
    }
    return bytes;
}

static PyObject *link_pump(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    struct jaccl_link *link = open_link(self);
    if (link == NULL) {
        return NULL;
    }
    bool flushed = link->operations->pump(link, true);
    if (link->failure.status != JACCL_OK) {
        return jaccl_py_raise(&link->failure);
    }
    return PyBool_FromLong(flushed);
}

static PyObject *link_address(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    struct jaccl_link *link = open_link(self);
    return link == NULL ? NULL : PyLong_FromVoidPtr(link);
}

static PyObject *link_time(PyObject *self, PyObject *arguments) {
    Py_buffer script;
    const char *payload = NULL;
    Py_ssize_t length = 0;
    double patience = 0;
    struct jaccl_link *link = open_link(self);
    if (link == NULL ||
        !PyArg_ParseTuple(arguments, "w*y#d", &script, &payload, &length, &patience)) {
        return NULL;
    }
    struct jaccl_move *moves = script.buf;
    size_t count = (size_t)script.len / sizeof *moves;
    bool valid = length <= JACCL_MAX_PAYLOAD_BYTES && patience > 0 && patience < 1e6;
    for (size_t index = 0; index < count; index++) {
        valid = valid && moves[index].length <= length;
    }
    if (!valid) {
        PyBuffer_Release(&script);
        return PyErr_Format(PyExc_ValueError, "a move or the patience is out of range");
    }
    uint64_t patience_ns = (uint64_t)(patience * (double)JACCL_SECOND);
    PyThreadState *thread = PyEval_SaveThread();
    bool timed = jaccl_link_time(link, moves, count, payload, patience_ns);
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&script);
    return timed ? Py_NewRef(Py_None) : jaccl_py_raise(&link->failure);
}

static void close_link(PyObject *self) {
    struct jaccl_link *link = ((struct link_object *)self)->link;
    if (link != NULL) {
        jaccl_py_link_disown(self);
        PyThreadState *thread = PyEval_SaveThread(); // Closing may wait for an RDMA driver.
        link->operations->close(link);
        PyEval_RestoreThread(thread);
    }
}

static PyObject *link_close(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    close_link(self);
    Py_RETURN_NONE;
}

static void link_dealloc(PyObject *self) {
    close_link(self);
    jaccl_py_free(self);
}

static PyMethodDef link_methods[] = {
    {"try_send", JACCL_PY_METHOD(link_try_send), METH_VARARGS | METH_KEYWORDS,
     "try_send($self, payload, urgent=False)\n--\n\nSend one frame if there is room."},
    {"try_receive", link_try_receive, METH_NOARGS,
     "try_receive($self, /)\n--\n\nTake the oldest frame's payload, if one has arrived."},
    {"pump", link_pump, METH_NOARGS,
     "pump($self, /)\n--\n\nCheck the link, and tell whether every frame has left."},
    {"address", link_address, METH_NOARGS,
     "address($self, /)\n--\n\nGive the address of the link, for tests of links/link.h."},
    {"time", link_time, METH_VARARGS,
     "time($self, moves, payload, patience, /)\n--\n\n"
     "Make the moves of links/timing.h, and write their times into them."},
    {"close", link_close, METH_NOARGS, "close($self, /)\n--\n\nRelease the link."},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot link_slots[] = {
    {Py_tp_doc, "A queue of frames to and from one peer."},
    {Py_tp_methods, link_methods},
    {Py_tp_dealloc, link_dealloc},
    {0, NULL},
};

PyType_Spec jaccl_py_link_spec = {
    .name = "jaccl._native.Link",
    .basicsize = sizeof(struct link_object),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = link_slots,
};
