#include "bindings/python/world.h"

#include <string.h>

#include "api/connect.h"
#include "base/platform.h"
#include "bindings/python/operations.h"

static struct jaccl_py_group *as_group(PyObject *self) {
    return (struct jaccl_py_group *)self;
}

// Further arguments are for the subclass.
static PyObject *group_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *first = PyTuple_Size(arguments) > 0 ? PyTuple_GetItem(arguments, 0) : Py_None;
    if (!jaccl_py_world_check(first)) {
        PyErr_SetString(PyExc_TypeError, "groups come from jaccl.init, jaccl.init_with and split");
        return NULL;
    }
    struct jaccl_py_world *owner = (struct jaccl_py_world *)first;
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self == NULL) {
        return NULL;
    }
    as_group(self)->owner = (struct jaccl_py_world *)Py_NewRef(first);
    as_group(self)->size = 1; // This divides lengths, even if the group is never formed.
    struct jaccl_error error;
    as_group(self)->group = jaccl_group_create(owner->world, &error);
    if (as_group(self)->group == NULL) {
        Py_DECREF(self);
        return jaccl_py_raise_error(&error);
    }
    return self;
}

PyObject *jaccl_py_group_form(PyObject *self, PyObject *arguments) {
    uint32_t numbers[JACCL_MAX_RANKS];
    struct jaccl_membership membership = {.numbers = numbers};
    unsigned long long name = 0;
    unsigned topology = 0;
    const char *packed_numbers = NULL;
    Py_ssize_t size = 0;
    Py_ssize_t order_size = 0;
    Py_ssize_t parents_size = 0;
    Py_ssize_t numbers_bytes = 0;
    if (!PyArg_ParseTuple(arguments, "KIIy#y#y#y#", &name, &topology, &membership.wires,
                          &membership.members, &size, &membership.order, &order_size,
                          &membership.parents, &parents_size, &packed_numbers, &numbers_bytes)) {
        return NULL;
    }
    if (size > JACCL_MAX_RANKS || order_size != size || parents_size != size ||
        (size_t)numbers_bytes != (size_t)size * sizeof *numbers) {
        return PyErr_Format(PyExc_ValueError, "%R does not describe a group", arguments);
    }
    memcpy(numbers, packed_numbers, (size_t)numbers_bytes);
    membership.name = name;
    membership.topology = (enum jaccl_topology)topology;
    membership.size = (unsigned)size;
    struct jaccl_error error;
    if (!jaccl_group_form(as_group(self)->group, &membership, &error)) {
        return jaccl_py_raise_error(&error);
    }
    as_group(self)->rank = jaccl_group_rank(as_group(self)->group);
    as_group(self)->size = membership.size;
    Py_RETURN_NONE;
}

PyObject *jaccl_py_group_rank(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    return PyLong_FromUnsignedLong(as_group(self)->rank);
}

PyObject *jaccl_py_group_size(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    return PyLong_FromUnsignedLong(as_group(self)->size);
}

PyObject *jaccl_py_group_close(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    jaccl_group_close(as_group(self)->group);
    Py_RETURN_NONE;
}

PyObject *jaccl_py_find_default_with(PyObject *module, PyObject *arguments) {
    struct jaccl_py_state *state = PyModule_GetState(module);
    PyObject *given[3];
    if (!PyArg_ParseTuple(arguments, "OO!O", &given[0], &PyList_Type, &given[1], &given[2])) {
        return NULL;
    }
    for (unsigned index = 0; index < sizeof given / sizeof given[0]; index++) {
        PyObject *old = state->objects[JACCL_PY_GET_KEEPER + index];
        state->objects[JACCL_PY_GET_KEEPER + index] = Py_NewRef(given[index]);
        Py_XDECREF(old);
    }
    Py_RETURN_NONE;
}

static bool is_group(const struct jaccl_py_state *state, PyObject *object) {
    return PyType_IsSubtype(Py_TYPE(object), (PyTypeObject *)state->objects[JACCL_PY_GROUP_TYPE]);
}

// Gives what the keeper of this thread's default group holds just now, which may be None.
static PyObject *kept_group(const struct jaccl_py_state *state) {
    PyObject *keepers = state->objects[JACCL_PY_KEEPERS];
    if (keepers == NULL) {
        PyErr_SetString(PyExc_ValueError, "there is no default group");
        return NULL;
    }
    PyObject *keeper = Py_XNewRef(PyList_GetItem(keepers, Py_SIZE(keepers) - 1));
    PyObject *get_keeper = state->objects[JACCL_PY_GET_KEEPER];
    if (keeper != NULL && get_keeper != Py_None) {
        PyObject *last = keeper;
        keeper = PyObject_CallFunctionObjArgs(get_keeper, last, NULL);
        Py_DECREF(last);
    }
    PyObject *name = state->objects[JACCL_PY_KEYWORDS + JACCL_PY_GROUP];
    PyObject *group = keeper == NULL ? NULL : PyObject_GetAttr(keeper, name);
    Py_XDECREF(keeper);
    return group;
}

PyObject *jaccl_py_group_or_default(const struct jaccl_py_state *state, PyObject *given) {
    PyObject *group = given != NULL ? Py_NewRef(given) : kept_group(state);
    if (group != NULL && given == NULL) {
        if (is_group(state, group) && !jaccl_group_is_closed(as_group(group)->group)) {
            return group;
        }
        Py_DECREF(group);
        group = PyObject_CallNoArgs(state->objects[JACCL_PY_INIT]);
    }
    if (group != NULL && !is_group(state, group)) {
        jaccl_py_raise_wrong_type("group must be a jaccl.Group, not %U", group);
        Py_CLEAR(group);
    }
    return group;
}

static PyObject *get_timeout(PyObject *self, void *Py_UNUSED(closure)) {
    uint64_t ns = jaccl_group_timeout_ns(as_group(self)->group);
    return PyFloat_FromDouble(ns == JACCL_FOREVER ? Py_HUGE_VAL
                                                  : (double)ns / (double)JACCL_SECOND);
}

static int set_timeout(PyObject *self, PyObject *value, void *Py_UNUSED(closure)) {
    double seconds = 0;
    if (jaccl_py_timeout_from(value != NULL ? value : Py_None, false, &seconds) < 0) {
        return -1;
    }
    jaccl_group_set_timeout_ns(as_group(self)->group, jaccl_py_seconds_to_ns(seconds));
    return 0;
}

static PyObject *get_closed(PyObject *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(jaccl_group_is_closed(as_group(self)->group));
}

static PyObject *get_number(PyObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromUnsignedLong(jaccl_group_number(as_group(self)->group));
}

static PyObject *get_calls(PyObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromUnsignedLongLong(jaccl_group_calls(as_group(self)->group));
}

static void release_handle(PyObject *capsule) {
    jaccl_group_release(PyCapsule_GetPointer(capsule, JACCL_GROUP_CAPSULE));
}

// The capsule holds a reference of its own, so another binding's group may outlive this object.
static PyObject *get_handle(PyObject *self, void *Py_UNUSED(closure)) {
    PyObject *capsule = PyCapsule_New(as_group(self)->group, JACCL_GROUP_CAPSULE, release_handle);
    if (capsule != NULL) {
        jaccl_group_retain(as_group(self)->group);
    }
    return capsule;
}

static void group_dealloc(PyObject *self) {
    struct jaccl_py_group *object = as_group(self);
    if (object->group != NULL) {
        jaccl_group_release(object->group);
    }
    Py_DECREF((PyObject *)object->owner);
    jaccl_py_free(self);
}

static PyGetSetDef group_attributes[] = {
    {"timeout", get_timeout, set_timeout,
     "Seconds that a live peer may keep a call waiting without progress. Writable.", NULL},
    {"closed", get_closed, NULL, "Whether this group, or its world, has been closed.", NULL},
    {"_number", get_number, NULL, NULL, NULL},
    {"_handle", get_handle, NULL, NULL, NULL},
    {"_calls", get_calls, NULL, NULL, NULL},
    {NULL, NULL, NULL, NULL, NULL},
};

static PyType_Slot group_slots[] = {
    {Py_tp_doc, "The operations of a group."},
    {Py_tp_new, group_new},
    {Py_tp_methods, jaccl_py_group_methods},
    {Py_tp_getset, group_attributes},
    {Py_tp_dealloc, group_dealloc},
    {0, NULL},
};

PyType_Spec jaccl_py_group_spec = {
    .name = "jaccl._native.Group",
    .basicsize = sizeof(struct jaccl_py_group),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_BASETYPE,
    .slots = group_slots,
};
