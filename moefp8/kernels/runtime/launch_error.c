// How a kernel's launcher raises a CUDA error. From version 4.9 on, the CuTe DSL's static runtime has
// this function. In 4.8 only its large shared library does, which a cached kernel must not need.

typedef void (*Raise)(const char *kind, const char **parts, int count);

const char *cudaGetErrorName(int code);
const char *cudaGetErrorString(int code);

void CuteDSLRT_TVMFFISetRaisedCudaError(Raise raise, int code) {
    const char *parts[] = {cudaGetErrorName(code), ": ", cudaGetErrorString(code)};
    raise("RuntimeError", parts, 3);
}
