#include "python/foreign.h"

#include "python/array.h"

PyObject *jaccl_py_foreign_view(struct jaccl_py_state *Py_UNUSED(state), PyObject *object,
                                bool as_output, enum jaccl_py_library *library) {
    *library = JACCL_PY_NUMPY;
    PyObject *scalar = jaccl_py_array_from_scalar(object);
    if (scalar != NULL && as_output) {
        Py_DECREF(scalar);
        return jaccl_py_raise_wrong_type("out must be an array, not a scalar (%U)", object);
    }
    if (scalar != NULL || PyErr_Occurred()) {
        return scalar;
    }
    if (PyObject_CheckBuffer(object)) {
        return jaccl_py_array_from_buffer(object);
    }
    return jaccl_py_raise_wrong_type(
        "expected an array or a number, not %U; convert it with numpy.asarray", object);
}

PyObject *jaccl_py_foreign_dtype(struct jaccl_py_state *Py_UNUSED(state), PyObject *object,
                                 enum jaccl_py_library *library) {
    *library = JACCL_PY_NUMPY;
    return jaccl_py_dtype_from(object);
}

PyObject *jaccl_py_foreign_wrap(struct jaccl_py_state *Py_UNUSED(state), PyObject *array,
                                enum jaccl_py_library Py_UNUSED(library)) {
    return Py_NewRef(array);
}
