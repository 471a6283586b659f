#include "bindings/python/array.h"

#define NPY_NO_DEPRECATED_API NPY_1_25_API_VERSION
#define NPY_TARGET_VERSION NPY_1_25_API_VERSION
#include <numpy/arrayobject.h>
#include <stdlib.h>

enum {
    REMEMBERED_DTYPES = 256,
    // NumPy tries this many candidates for a common byte, and then assumes that there is one.
    SHARING_EFFORT = 10000,
};

int jaccl_py_array_init(struct jaccl_py_state *state) {
    if (PyArray_ImportNumPyAPI() < 0) {
        return -1;
    }
    state->objects[JACCL_PY_DTYPE_CODES] = PyDict_New();
    return state->objects[JACCL_PY_DTYPE_CODES] == NULL ? -1 : 0;
}

bool jaccl_py_array_check(PyObject *object) {
    return PyArray_Check(object);
}

// Gives JACCL_DTYPE_COUNT for any other dtype.
static enum jaccl_dtype built_in_code(const PyArray_Descr *dtype) {
    switch (dtype->type_num) {
    case NPY_BOOL:
        return JACCL_BOOL;
    case NPY_BYTE:
        return JACCL_INT8;
    case NPY_SHORT:
        return JACCL_INT16;
    case NPY_INT:
        return JACCL_INT32;
    case NPY_LONG:
    case NPY_LONGLONG:
        return JACCL_INT64;
    case NPY_UBYTE:
        return JACCL_UINT8;
    case NPY_USHORT:
        return JACCL_UINT16;
    case NPY_UINT:
        return JACCL_UINT32;
    case NPY_ULONG:
    case NPY_ULONGLONG:
        return JACCL_UINT64;
    case NPY_HALF:
        return JACCL_FLOAT16;
    case NPY_FLOAT:
        return JACCL_FLOAT32;
    case NPY_DOUBLE:
        return JACCL_FLOAT64;
    case NPY_CFLOAT:
        return JACCL_COMPLEX64;
    case NPY_CDOUBLE:
        return JACCL_COMPLEX128;
    default:
        return JACCL_DTYPE_COUNT;
    }
}

static_assert(sizeof(long) == sizeof(int64_t), "only 64-bit systems are supported");

static PyObject *learn_code(PyObject *codes, PyObject *dtype) {
    PyObject *dtypes = PyImport_ImportModule("jaccl._arrays.dtypes");
    PyObject *code = dtypes == NULL ? NULL : PyObject_CallMethod(dtypes, "code_of", "(O)", dtype);
    Py_XDECREF(dtypes);
    if (PyDict_Size(codes) >= REMEMBERED_DTYPES) {
        PyDict_Clear(codes);
    }
    if (code != NULL && PyDict_SetItem(codes, dtype, code) < 0) {
        Py_CLEAR(code);
    }
    return code;
}

int jaccl_py_dtype_code(struct jaccl_py_state *state, PyObject *dtype, uint32_t *code) {
    *code = built_in_code((PyArray_Descr *)dtype);
    if (*code != JACCL_DTYPE_COUNT) {
        return 0;
    }
    PyObject *codes = state->objects[JACCL_PY_DTYPE_CODES];
    PyObject *number = Py_XNewRef(PyDict_GetItemWithError(codes, dtype));
    if (number == NULL && !PyErr_Occurred()) {
        number = learn_code(codes, dtype);
    }
    if (number == NULL) {
        return -1;
    }
    *code = (uint32_t)PyLong_AsUnsignedLongMask(number);
    Py_DECREF(number);
    return 0;
}

static int require_unmasked(PyObject *object) {
    PyObject *module = PyImport_ImportModule("numpy.ma");
    PyObject *answer = module ? PyObject_CallMethod(module, "isMaskedArray", "(O)", object) : NULL;
    int result = answer == Py_False ? 0 : -1;
    if (answer != NULL && result < 0) {
        PyErr_SetString(PyExc_TypeError, "a masked array would lose its mask: give its filled(), "
                                         "or its data and its mask in two calls");
    }
    Py_XDECREF(answer);
    Py_XDECREF(module);
    return result;
}

int jaccl_py_array_describe(struct jaccl_py_state *state, PyObject *object,
                            struct jaccl_py_array *array) {
    if (!PyArray_CheckExact(object) && require_unmasked(object) < 0) {
        return -1;
    }
    PyArrayObject *numpy = (PyArrayObject *)object;
    array->object = object;
    array->dtype = (PyObject *)PyArray_DESCR(numpy);
    array->data = PyArray_BYTES(numpy);
    array->lengths = PyArray_DIMS(numpy);
    array->dimensions = PyArray_NDIM(numpy);
    array->plain = PyArray_IS_C_CONTIGUOUS(numpy) && PyArray_ISNOTSWAPPED(numpy);
    array->item_bytes = (size_t)PyArray_ITEMSIZE(numpy);
    array->bytes = array->item_bytes;
    for (int axis = 0; axis < array->dimensions; axis++) {
        array->bytes *= (size_t)array->lengths[axis];
    }
    int result = jaccl_py_dtype_code(state, array->dtype, &array->code);
    // The placeholders for bfloat16, float8 and pickles have one field, but it fills them.
    array->record =
        array->code >= JACCL_DTYPE_COUNT && PyArray_ITEMSIZE(numpy) > 1 && PyArray_HASFIELDS(numpy);
    return result;
}

// Gives the length of the result's axis 0, or -1 if x cannot be divided or the result is too long.
static Py_ssize_t result_rows(PyArrayObject *x, struct jaccl_py_block_counts blocks) {
    Py_ssize_t rows = PyArray_NDIM(x) == 0 ? -1 : PyArray_DIM(x, 0);
    if (rows >= 0 && blocks.in_x != 0) {
        rows = rows % blocks.in_x == 0 ? rows / blocks.in_x : -1;
    }
    if (rows >= 0 && blocks.in_result != 0 &&
        __builtin_mul_overflow(rows, blocks.in_result, &rows)) {
        return -1;
    }
    return rows;
}

static bool is_simple_out(PyObject *out, PyArrayObject *x, Py_ssize_t rows) {
    PyArrayObject *output = (PyArrayObject *)out;
    bool simple = PyArray_CheckExact(out) && PyArray_DESCR(output) == PyArray_DESCR(x) &&
                  PyArray_CHKFLAGS(output, NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_WRITEABLE) &&
                  PyArray_NDIM(output) == PyArray_NDIM(x);
    for (int axis = 0; simple && axis < PyArray_NDIM(x); axis++) {
        simple = PyArray_DIM(output, axis) == (axis == 0 ? rows : PyArray_DIM(x, axis));
    }
    return simple;
}

bool jaccl_py_arrays_are_simple(PyObject *x, PyObject *out, struct jaccl_py_block_counts blocks,
                                struct jaccl_arguments *call) {
    PyArrayObject *input = (PyArrayObject *)x;
    if (!PyArray_CheckExact(x) || !PyArray_IS_C_CONTIGUOUS(input) || !PyArray_ISNOTSWAPPED(input)) {
        return false;
    }
    bool divided = blocks.in_x != 0 || blocks.in_result != 0;
    Py_ssize_t rows = result_rows(input, blocks);
    if ((divided && rows < 0) || (out != NULL && !is_simple_out(out, input, rows))) {
        return false;
    }
    size_t bytes = (size_t)PyArray_ITEMSIZE(input);
    for (int axis = 0; axis < PyArray_NDIM(input); axis++) {
        bytes *= (size_t)PyArray_DIM(input, axis);
    }
    call->dtype = built_in_code(PyArray_DESCR(input));
    call->block_bytes = blocks.in_x != 0 ? bytes / blocks.in_x : bytes;
    call->input = PyArray_DATA(input);
    call->output = out != NULL ? PyArray_DATA((PyArrayObject *)out) : NULL;
    uintptr_t x_start = (uintptr_t)call->input;
    uintptr_t out_start = (uintptr_t)call->output;
    size_t out_bytes = call->block_bytes * (blocks.in_result != 0 ? blocks.in_result : 1);
    bool apart = out == NULL || out_start >= x_start + bytes || x_start >= out_start + out_bytes;
    return call->dtype != JACCL_DTYPE_COUNT && (apart || (x_start == out_start && !divided));
}

PyObject *jaccl_py_array_new_result(PyObject *x, struct jaccl_py_block_counts blocks, void **data) {
    PyArrayObject *like = (PyArrayObject *)x;
    Py_ssize_t lengths[JACCL_PY_MAX_DIMENSIONS];
    lengths[0] = result_rows(like, blocks);
    for (int axis = 1; axis < PyArray_NDIM(like); axis++) {
        lengths[axis] = PyArray_DIM(like, axis);
    }
    PyObject *array =
        jaccl_py_array_new((PyObject *)PyArray_DESCR(like), PyArray_NDIM(like), lengths, false);
    *data = array != NULL ? PyArray_DATA((PyArrayObject *)array) : NULL;
    return array;
}

// Whether a step along `axis` clears all that the axes with shorter steps span. Slicing and
// transposing keep this true.
static bool steps_clear(PyArrayObject *numpy, int axis) {
    Py_ssize_t step = labs(PyArray_STRIDE(numpy, axis));
    Py_ssize_t span = PyArray_ITEMSIZE(numpy);
    for (int other = 0; other < PyArray_NDIM(numpy); other++) {
        Py_ssize_t other_step = labs(PyArray_STRIDE(numpy, other));
        if (other != axis && other_step <= step) {
            span += other_step * (PyArray_DIM(numpy, other) - 1);
        }
    }
    return step >= span;
}

int jaccl_py_array_require_writable(const struct jaccl_py_array *array) {
    PyArrayObject *numpy = (PyArrayObject *)array->object;
    if (!PyArray_ISWRITEABLE(numpy)) {
        PyErr_SetString(PyExc_ValueError, "out is read-only");
        return -1;
    }
    for (int axis = 0; !array->plain && array->bytes > 0 && axis < array->dimensions; axis++) {
        if (array->lengths[axis] > 1 && !steps_clear(numpy, axis)) {
            PyErr_SetString(PyExc_ValueError,
                            "out's elements may share memory, as in a broadcast view or a window");
            return -1;
        }
    }
    return 0;
}

PyObject *jaccl_py_array_new(PyObject *dtype, int dimensions, const Py_ssize_t *lengths,
                             bool plain) {
    PyArray_Descr *descriptor = (PyArray_Descr *)dtype;
    if (plain && !PyArray_ISNBO(descriptor->byteorder)) {
        descriptor = PyArray_DescrNewByteorder(descriptor, NPY_NATIVE);
    } else {
        Py_INCREF(dtype);
    }
    if (descriptor == NULL) {
        return NULL;
    }
    return PyArray_NewFromDescr(&PyArray_Type, descriptor, dimensions, lengths, NULL, NULL, 0,
                                NULL);
}

int jaccl_py_array_copy(PyObject *target, PyObject *source) {
    return PyArray_CopyInto((PyArrayObject *)target, (PyArrayObject *)source);
}

struct jaccl_py_range jaccl_py_array_range(PyObject *array) {
    PyArrayObject *numpy = (PyArrayObject *)array;
    uintptr_t first = (uintptr_t)PyArray_BYTES(numpy);
    struct jaccl_py_range range = {first, first + (size_t)PyArray_ITEMSIZE(numpy)};
    for (int axis = 0; axis < PyArray_NDIM(numpy); axis++) {
        if (PyArray_DIM(numpy, axis) == 0) {
            return (struct jaccl_py_range){0, 0};
        }
        intptr_t reach = PyArray_STRIDE(numpy, axis) * (PyArray_DIM(numpy, axis) - 1);
        *(reach < 0 ? &range.start : &range.end) += (uintptr_t)reach;
    }
    return range;
}

PyObject *jaccl_py_array_owner(PyObject *array) {
    return PyArray_BASE((PyArrayObject *)array);
}

int jaccl_py_arrays_share(PyObject *first, PyObject *second) {
    PyObject *numpy = PyImport_ImportModule("numpy");
    if (numpy == NULL) {
        return -1;
    }
    PyObject *answer =
        PyObject_CallMethod(numpy, "may_share_memory", "OOi", first, second, SHARING_EFFORT);
    int result = answer == NULL ? -1 : PyObject_IsTrue(answer);
    Py_XDECREF(answer);
    Py_DECREF(numpy);
    return result;
}

PyObject *jaccl_py_array_over(const struct jaccl_py_memory *memory, PyObject *dtype,
                              PyObject *owner) {
    // NumPy would allocate for a null pointer, which is what an empty array may have.
    static char nothing;
    void *data = memory->data != NULL ? memory->data : &nothing;
    PyArrayObject *view = (PyArrayObject *)PyArray_NewFromDescr(
        &PyArray_Type, (PyArray_Descr *)Py_NewRef(dtype), memory->dimensions, memory->lengths,
        memory->strides, data, memory->writable ? NPY_ARRAY_WRITEABLE : 0, NULL);
    if (view != NULL && memory->data == NULL && PyArray_SIZE(view) > 0) {
        PyErr_SetString(PyExc_ValueError, "the array has elements, but no memory");
        Py_CLEAR(view);
    }
    if (view != NULL && PyArray_SetBaseObject(view, Py_NewRef(owner)) < 0) {
        Py_CLEAR(view);
    }
    return (PyObject *)view;
}

PyObject *jaccl_py_array_dtype(PyObject *array) {
    return (PyObject *)PyArray_DESCR((PyArrayObject *)array);
}

PyObject *jaccl_py_array_from_scalar(PyObject *object) {
    if (PyLong_Check(object) && !PyBool_Check(object)) {
        int overflow = 0;
        (void)PyLong_AsLongLongAndOverflow(object, &overflow);
        if (overflow != 0) {
            PyErr_SetString(PyExc_ValueError, "a Python integer must fit in int64");
            return NULL;
        }
        return PyArray_FromAny(object, PyArray_DescrFromType(NPY_INT64), 0, 0, 0, NULL);
    }
    if (PyBool_Check(object) || PyFloat_Check(object) || PyComplex_Check(object) ||
        PyArray_IsScalar(object, Generic)) {
        return PyArray_FromAny(object, NULL, 0, 0, 0, NULL);
    }
    return NULL;
}

PyObject *jaccl_py_array_from_buffer(PyObject *object) {
    // Through a memoryview, since NumPy would take bytes for one string.
    PyObject *view = PyMemoryView_FromObject(object);
    PyObject *array = view == NULL ? NULL : PyArray_FromAny(view, NULL, 0, 0, 0, NULL);
    Py_XDECREF(view);
    return array;
}

PyObject *jaccl_py_dtype_from(PyObject *object) {
    PyArray_Descr *dtype = NULL;
    if (PyArray_DescrConverter2(object, &dtype) != NPY_SUCCEED) {
        return NULL;
    }
    if (dtype == NULL) {
        PyErr_SetString(PyExc_TypeError, "dtype must not be None");
    } else if (PyDataType_ELSIZE(dtype) == 0 || PyDataType_HASSUBARRAY(dtype)) {
        PyErr_Format(PyExc_TypeError,
                     "no array has the dtype %R: it needs a size, and no shape of its own", dtype);
        Py_CLEAR(dtype);
    }
    return (PyObject *)dtype;
}

static int read_lengths(PyObject *tuple, struct jaccl_py_shape *shape) {
    Py_ssize_t dimensions = PyTuple_Size(tuple);
    bool valid = dimensions <= JACCL_PY_MAX_DIMENSIONS;
    shape->dimensions = (int)dimensions;
    for (Py_ssize_t axis = 0; valid && axis < dimensions; axis++) {
        shape->lengths[axis] = PyNumber_AsSsize_t(PyTuple_GetItem(tuple, axis), PyExc_ValueError);
        valid = shape->lengths[axis] >= 0;
    }
    if (!valid && !PyErr_Occurred()) {
        PyErr_Format(PyExc_ValueError, "%R is not the shape of an array", tuple);
    }
    return valid ? 0 : -1;
}

int jaccl_py_shape_from(PyObject *object, struct jaccl_py_shape *shape) {
    bool several = PySequence_Check(object);
    if (!several && !PyIndex_Check(object)) {
        jaccl_py_raise_wrong_type("shape must be an integer or a sequence of them, not %U", object);
        return -1;
    }
    PyObject *tuple = several ? PySequence_Tuple(object) : PyTuple_Pack(1, object);
    int result = tuple == NULL ? -1 : read_lengths(tuple, shape);
    Py_XDECREF(tuple);
    return result;
}

PyObject *jaccl_py_shape_to_tuple(int dimensions, const Py_ssize_t *lengths) {
    PyObject *tuple = PyTuple_New(dimensions);
    for (int axis = 0; tuple != NULL && axis < dimensions; axis++) {
        PyObject *length = PyLong_FromSsize_t(lengths[axis]);
        if (length == NULL || PyTuple_SetItem(tuple, axis, length) < 0) {
            Py_CLEAR(tuple);
        }
    }
    return tuple;
}
