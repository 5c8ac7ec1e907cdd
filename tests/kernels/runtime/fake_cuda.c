// As much of the CUDA runtime as a launcher calls. A launch is noted, and returns `status`.
#include <stdint.h>

enum { CLUSTER = 4, DEPENDENT_LAUNCH = 6 };  // of cudaLaunchAttributeID

typedef struct {
    int32_t id, padding;
    uint32_t value[16];
} Attribute;

typedef struct {
    uint32_t grid[3], block[3];
    uint64_t shared, stream;
    Attribute *attributes;
    uint32_t count;
} Config;

int64_t status, blocks, threads, shared, stream, cluster, dependent;

int cudaLaunchKernelExC(const Config *config) {
    blocks = config->grid[0], threads = config->block[0];
    shared = config->shared, stream = config->stream;
    for (Attribute *a = config->attributes; a < config->attributes + config->count; a++) {
        if (a->id == CLUSTER) cluster = a->value[0];
        if (a->id == DEPENDENT_LAUNCH) dependent = a->value[0];
    }
    return status;
}

const char *cudaGetErrorName(int code) { return code == 701 ? "cudaErrorLaunchOutOfResources" : ""; }
const char *cudaGetErrorString(int code) { return "too many resources"; }

// Each function of the driver that a launcher asks for has its result first.
static int succeed(int *result) { return *result = 0; }

int cudaGetDriverEntryPointByVersion(char *name, void **found, int version, long flags, int *missing) {
    if (missing) *missing = 0;
    return *found = succeed, 0;
}

int cudaDriverGetVersion(int *version) { return *version = 13000, 0; }
int cudaGetDeviceCount(int *count) { return *count = 1, 0; }
int cudaGetDevice(int *device) { return *device = 0; }
int cudaDeviceGetAttribute(int *limit) { return *limit = 227 * 1024, 0; }
int cudaLibraryLoadData(void **library) { return *library = &status, 0; }
int cudaLibraryGetKernel(void **kernel) { return *kernel = &status, 0; }
int cudaLibraryUnload(void) { return 0; }
int cudaFuncSetAttribute(void) { return 0; }
int cudaKernelSetAttributeForDevice(void) { return 0; }
