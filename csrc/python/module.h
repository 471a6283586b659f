// What the files of the extension share: the module's state, and errors.
#ifndef JACCL_PYTHON_MODULE_H
#define JACCL_PYTHON_MODULE_H

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "base/failure.h"

// Casts any of CPython's method shapes for a PyMethodDef.
#define JACCL_PY_METHOD(function) ((PyCFunction)(void (*)(void))(function))

// The Python objects that the module keeps.
enum jaccl_py_object {
    JACCL_PY_LINK_TYPE,
    JACCL_PY_OBJECT_COUNT,
};

struct jaccl_py_state {
    PyObject *objects[JACCL_PY_OBJECT_COUNT];
};

// Raises the exception that stands for `failure`, and returns NULL.
PyObject *jaccl_py_raise(const struct jaccl_failure *failure);

#endif
