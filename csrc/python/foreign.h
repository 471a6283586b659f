// Arguments that are not NumPy arrays. Each is seen through a NumPy view of its own memory, so
// the rest of the binding knows only NumPy. All three return a new reference, or raise.
#ifndef JACCL_PYTHON_FOREIGN_H
#define JACCL_PYTHON_FOREIGN_H

#include "python/module.h"

#include <stdbool.h>

// Whose array a result is to be.
enum jaccl_py_library {
    JACCL_PY_NUMPY,
};

// With `as_output`, refuses whatever the view could not write to.
PyObject *jaccl_py_foreign_view(struct jaccl_py_state *state, PyObject *object, bool as_output,
                                enum jaccl_py_library *library);

// The NumPy dtype that stands for any library's.
PyObject *jaccl_py_foreign_dtype(struct jaccl_py_state *state, PyObject *object,
                                 enum jaccl_py_library *library);

// A finished result, as that library's array.
PyObject *jaccl_py_foreign_wrap(struct jaccl_py_state *state, PyObject *array,
                                enum jaccl_py_library library);

#endif
